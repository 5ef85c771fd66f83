import json
from pathlib import Path

import numpy as np
import paddle
import pytest
from helpers import (
    Gain,
    assert_close,
    assert_same,
    assert_state,
    batch_norm,
    conv,
    images,
    mlp,
    no_warnings,
    state_of,
)
from paddle import nn
from paddle.quantization import ImperativeQuantAware as BuiltIn

import paddle_qat
from paddle_qat import ImperativeQuantAware, Rule, load_state_dict
from paddle_qat._runtime.records import FORMAT_VERSION
from paddle_qat.preprocess import PACT
from paddle_qat.quantizers import DSQ, AqtGrid, FloatGrid, GetBounds, MinMax, Quantizer

STORED = Path(__file__).parents[1] / "checkpoints"


def cnn():
    return nn.Sequential(conv(), batch_norm(), nn.ReLU(), nn.Flatten(), nn.Linear(256, 3))


class SlimPact(nn.Layer):
    """What PaddleSlim puts in the built-in's slots."""

    def __init__(self):
        super().__init__()
        self.alpha = self.create_parameter([1], default_initializer=nn.initializer.Constant(1.2))

    def forward(self, x):
        return x - nn.functional.relu(x - self.alpha) + nn.functional.relu(-self.alpha - x)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weight_quantize_type": "channel_wise_abs_max", "weight_bits": 4, "onnx_format": True},
        {"weight_preprocess_layer": Gain, "act_quantize_layer": Gain},
    ],
    ids=str,
)
def test_the_built_ins_checkpoint(options, tmp_path):
    theirs, x = BuiltIn(**options).quantize(cnn()), images()
    for name, parameter in theirs.named_parameters():
        if name.endswith("gain"):
            parameter.set_value(parameter * 1.5)
    for step in range(3):
        theirs(images() * step)
    paddle.save(theirs.state_dict(), str(tmp_path / "theirs.pdparams"))
    ours = ImperativeQuantAware(**options).quantize(cnn())
    with no_warnings():
        result = load_state_dict(ours, tmp_path / "theirs.pdparams")
    assert result.missing == []
    assert result.ignored and all(
        key.endswith(("_scale", "_state", "_accum")) for key in result.ignored
    )
    assert_close(ours.eval()(x).numpy(), theirs.eval()(x).numpy(), atol=1e-5)
    assert_close(ours.train()(x).numpy(), theirs.train()(x).numpy(), atol=1e-5)


def test_paddleslims_checkpoint_with_and_without_pact():
    options = {"weight_quantize_type": "channel_wise_abs_max"}
    theirs, x = BuiltIn(act_preprocess_layer=SlimPact, **options).quantize(cnn()), images()
    theirs(x)
    ours = paddle_qat.slim.QAT({"activation_preprocess_type": "PACT"}).quantize(cnn())
    with no_warnings():
        load_state_dict(ours, theirs.state_dict())
    assert_close(ours.eval()(x).numpy(), theirs.eval()(x).numpy(), atol=1e-5)
    with pytest.warns(UserWarning, match=r"Ignored: 0\._layer\._act_preprocess\.alpha"):
        load_state_dict(paddle_qat.slim.QAT().quantize(cnn()), theirs.state_dict())


def test_a_float_checkpoint_loads_quietly():
    source, x = cnn().eval(), images()
    model = paddle_qat.quantize(cnn(), x, weight_bits=4, quant_delay=5).eval()
    with no_warnings():
        result = load_state_dict(model, state_of(source))
    assert result.ignored == []
    with paddle_qat.disabled(model):
        assert_same(model(x).numpy(), source(x).numpy())


def test_ours_loads_whole_and_into_a_float_model():
    x = images()
    source, model = (paddle_qat.quantize(cnn(), x, activation_bits=4) for _ in range(2))
    source(x)
    with no_warnings():
        assert vars(load_state_dict(model, source.state_dict())) == {"ignored": [], "missing": []}
    assert_state(model, state_of(source))
    with pytest.warns(UserWarning, match="Ignored: 0.weight_site"):
        load_state_dict(cnn(), source.state_dict())


def trained(quantize):
    model = quantize(mlp())
    model(paddle.randn([2, 6]))
    return model.state_dict()


@pytest.mark.parametrize(
    ("state", "words"),
    [
        (
            lambda: nn.Sequential(nn.Linear(6, 9)).state_dict(),
            r"0.weight has shape \[6, 9\], not \[6, 8\]",
        ),
        (lambda: trained(lambda m: paddle_qat.quantize(m, activation_bits=12)), "12 bits, not 8"),
        (lambda: trained(lambda m: paddle_qat.quantize(m, recipe="tensorflow")), "another grid"),
        (lambda: trained(BuiltIn().quantize), "another grid or range.*ImperativeQuantAware"),
        (lambda: {"module.0.weight": np.zeros(1)}, "No key of the checkpoint"),
        (lambda: {"0.input_site.format": np.float32([2, 8])}, "format version 2.*Upgrade"),
    ],
)
def test_a_mismatch_changes_nothing(state, words):
    model = paddle_qat.quantize(mlp())
    before = state_of(model)
    with pytest.raises(ValueError, match=words):
        load_state_dict(model, state())
    assert_state(model, before)


def test_another_granularity_of_the_built_in_is_refused():
    state = trained(BuiltIn(weight_quantize_type="channel_wise_abs_max").quantize)
    with pytest.raises(ValueError, match="8 scales, not 1"):
        load_state_dict(ImperativeQuantAware().quantize(mlp()), state)


def test_set_state_dict_does_not_falsify_the_record():
    model = paddle_qat.quantize(mlp())
    model.set_state_dict(trained(lambda m: paddle_qat.quantize(m, activation_bits=12)))
    assert model.state_dict()["0.input_site.format"][1] == 8


def test_bad_files_and_states(tmp_path):
    (tmp_path / "cut").write_bytes(b"\x80\x04\x95")
    with pytest.raises(ValueError, match="cut is truncated"):
        load_state_dict(mlp(), tmp_path / "cut")
    with pytest.raises(FileNotFoundError, match="absent"):
        load_state_dict(mlp(), tmp_path / "absent")
    with pytest.raises(TypeError, match="'epoch' is a int"):
        load_state_dict(mlp(), {"epoch": 3})


def every_kind_of_state():
    layers = [nn.Linear(3, 3) for _ in range(5)]
    model = nn.Sequential(layers[0], nn.BatchNorm1D(3), nn.ReLU(), *layers[1:])
    rules = [
        Rule("3", weight_bits=4, activation_bits=4, act_preprocess_layer=PACT(None)),
        Rule("4", weight_bits=1, act_quantize_layer=DSQ),
        Rule("5", act_quantize_layer=Quantizer(AqtGrid(6), GetBounds())),
        Rule("6", weight_quantize_layer=Quantizer(FloatGrid.e4m3(True), MinMax())),
    ]
    paddle_qat.quantize(model, paddle.ones([2, 3]), rules=rules, quant_delay=1)
    window = paddle_qat.slim.QAT(
        {
            "activation_quantize_type": "range_abs_max",
            "window_size": 2,
            "weight_quantize_type": "lsq_weight",
        }
    )
    return nn.Sequential(model, window.quantize(nn.Linear(3, 3)))


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_checkpoint_of_each_version_opens_whole(version):
    stored = json.loads((STORED / f"format_{version}.json").read_text())
    model = every_kind_of_state()
    result = load_state_dict(
        model, {key: np.array(value) for key, value in stored["state"].items()}
    )
    assert (result.ignored, result.missing) == ([], [])
    assert_close(
        model.eval()(paddle.to_tensor(stored["input"])).numpy(), stored["output"], atol=1e-5
    )
