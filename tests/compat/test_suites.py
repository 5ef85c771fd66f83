"""One line moves a suite's own quantization code over."""

import sys

import paddle
import pytest
from helpers import assert_same, batch_norm, conv, images, relative_error, report, state_of
from paddle import nn
from paddle.static import InputSpec

from paddle_qat import ImperativeQuantAware, slim

SPEC = [InputSpec([None, 4, 8, 8])]


@pytest.fixture(autouse=True)
def uninstalled(monkeypatch):
    monkeypatch.setattr(slim._config, "installed", {})
    yield
    for name in [name for name in sys.modules if name.startswith("paddleslim")]:
        del sys.modules[name]


def network():
    return nn.Sequential(conv(), batch_norm(), nn.Hardswish(), conv(), nn.ReLU(), conv())


class TakesADict(nn.Layer):
    def __init__(self):
        super().__init__()
        self.body = network()

    def forward(self, inputs):
        return self.body(inputs["image"]) / inputs["scale_factor"].mean()


def test_a_suite_trains_with_pact_and_exports_without(tmp_path):
    slim.install(target="onnxruntime", input_shapes=[[1, 4, 8, 8]])
    import paddleslim
    from paddleslim.dygraph.quant import QAT

    assert paddleslim.QAT is paddleslim.dygraph.quant.QAT is slim.QAT
    assert paddleslim.PTQ is slim.PTQ
    trained, x = QAT(config={"activation_preprocess_type": "PACT"}).quantize(network()), images(16)
    trained(x)
    quanter = QAT(config={"activation_preprocess_type": None})
    rebuilt = quanter.quantize(network()).eval()
    assert rebuilt.set_state_dict(trained.state_dict())[0] == []
    assert_same(rebuilt(x), trained.eval()(x))
    result = quanter.save_quantized_model(
        paddle.jit.to_static(rebuilt, SPEC, full_graph=True), tmp_path / "m"
    )
    assert (len(result.integer_layers), sum(result.conversions.values())) == (3, 2)


@pytest.mark.parametrize(
    "quantize",
    [
        lambda m: slim.QAT(
            {"target": "OnnxRuntime", "input_shapes": [["None", 4, "8", 8]]}
        ).quantize(m),
        lambda m: slim.QAT({"target": "onnxruntime", "input_shapes": [-1, 4, 8, 8]}).quantize(m),
        lambda m: slim.QAT().quantize(m, example_inputs=images(), target="onnxruntime"),
        lambda m: ImperativeQuantAware().quantize(m, example_inputs=images(), target="onnxruntime"),
    ],
)
def test_each_way_to_name_a_target(quantize):
    model = quantize(network())
    assert report(model, "target") == "onnxruntime"
    assert [row["op"] for row in report(model, "ops")] == ["hardswish", "relu"]


@pytest.mark.parametrize("wrap", [lambda shapes: shapes, lambda shapes: [shapes]])
def test_shapes_for_a_dict(wrap):
    slim.install(
        target="onnxruntime", input_shapes=wrap({"image": [1, 4, 8, 8], "scale_factor": [1, 2]})
    )
    assert len(report(slim.QAT().quantize(TakesADict()), "folds")) == 1
    assert report(slim.QAT({"target": None}).quantize(TakesADict()), "target") is None


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"target": "gpu"}, "target must be one of"),
        ({"input_shape": [1]}, "Did you mean 'input_shapes'"),
        ({"input_shapes": [[1, 3, None, None]]}, "Only the batch size may be open"),
        ({"input_shapes": "1,3,8,8"}, "a shape for each argument"),
    ],
)
def test_a_bad_default_installs_nothing(config, words):
    with pytest.raises((TypeError, ValueError), match=words):
        slim.install(**config)
    assert "paddleslim" not in sys.modules
    assert slim.QAT().config["target"] is None


def test_a_target_without_shapes_says_how_to_give_them():
    with pytest.raises(ValueError, match="input_shapes in the config"):
        slim.QAT({"target": "onnxruntime"}).quantize(network())


@pytest.mark.parametrize("kind", ["KLQuantizer", "HistQuantizer", "AbsmaxQuantizer"])
def test_ptq(kind, tmp_path):
    slim.install(target="onnxruntime")
    original, ptq = network().eval(), slim.PTQ(activation_quantizer=kind)
    model, x = ptq.quantize(original, fuse=True), images(16)
    with pytest.raises(ValueError, match="nothing to calibrate on"):
        ptq.save_quantized_model(model, tmp_path / "m", SPEC)
    for batch in (x[:8], x[8:]):
        assert_same(model(batch), original(batch))
    assert len(ptq.save_quantized_model(model, tmp_path / "m", SPEC).integer_layers) == 3
    assert 1e-4 < relative_error(paddle.jit.load(str(tmp_path / "m"))(x), original(x)) < 0.05
    assert list(state_of(model)) == list(state_of(original))
