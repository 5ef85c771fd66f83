import copy
import sys

import numpy as np
import paddle
import pytest
from helpers import Gain, Net, assert_close, decoder, images, mlp, report, skipped, tensor, train
from paddle import nn
from paddle.quantization import ImperativeQuantAware as BuiltIn
from paddle.static import InputSpec

from paddle_qat.slim import QAT

SPEC = [InputSpec([None, 6])]


def test_the_defaults_are_the_built_in_with_per_channel_weights():
    theirs, x = decoder(), images(2, 1)
    ours = QAT().quantize(theirs, inplace=False)
    assert type(theirs[3]) is nn.Linear
    BuiltIn(["Conv2D", "Linear"], "channel_wise_abs_max").quantize(theirs)
    assert_close(ours(x).numpy(), theirs(x).numpy(), atol=1e-5)
    assert skipped(ours) == {"0": "not in quantizable_layer_type"}


def test_values_as_yaml_gives_them():
    config = {
        "weight_preprocess_type": "None",
        "activation_preprocess_type": "pact",
        "weight_bits": "4",
        "fuse_conv_bn": "False",
    }
    model = QAT(config).quantize(mlp())
    assert [(s["bits"], s["preprocess"]) for s in report(model, "sites")[:2]] == [
        (4, None),
        (8, "PACT"),
    ]
    alpha = model[0].input_site.preprocess.alpha
    assert (alpha.item(), alpha.optimize_attr["learning_rate"]) == (100, 1000)


def test_explicit_classes_override_the_config():
    model = QAT({"activation_preprocess_type": "PACT"}, act_preprocess=Gain).quantize(mlp())
    assert type(model[0].input_site.preprocess) is Gain


def test_an_unknown_key_warns_and_a_bad_value_fails():
    with pytest.warns(UserWarning, match="'weight_bit' is unknown.*Did you mean 'weight_bits'"):
        QAT({"weight_bit": 4})
    for key in ("activation_preprocess_type", "dtype", "weight_quantize_type"):
        with pytest.raises(ValueError, match=key):
            QAT({key: "other"})


def test_range_abs_max_is_the_largest_of_a_window(kernel):
    layer = QAT({"activation_quantize_type": "range_abs_max", "window_size": 2}).quantize(
        nn.Linear(1, 1)
    )
    bounds = []
    for value in (5, -1, 0, 2, np.nan, 1):
        layer.train()(tensor([[value]]))
        bounds.append(layer.eval().input_site(tensor([99])).item())
    assert_close(bounds, [5, 5, 5, 2, 2, 2])


@pytest.mark.parametrize("part", ["whole", "sub-model", "wrapper", "to_static"])
def test_as_real_callers_use_it(tmp_path, part):
    x, labels = paddle.randn([8, 6]), paddle.randint(0, 3, [8])
    trained, model = (Net(lambda m, x: m.student(x), student=mlp()) for _ in range(2))
    trained.quanter = QAT(config={"activation_preprocess_type": "PACT"})
    trained.quanter.quantize(trained)
    train(copy.deepcopy(trained), x, labels, 1)
    train(trained, x, labels, 3)

    quanter, spec = QAT(), SPEC
    quanter.quantize(model)
    model.set_state_dict(trained.state_dict())
    expected = trained.eval()(x).numpy()
    if part == "to_static":
        model, spec = paddle.jit.to_static(model, input_spec=SPEC), None
    saved = {"sub-model": model.student, "wrapper": nn.Sequential(model, nn.Identity())}.get(
        part, model
    )
    quanter.save_quantized_model(model=saved, path=str(tmp_path / "inference"), input_spec=spec)
    assert_close(paddle.jit.load(str(tmp_path / "inference"))(x).numpy(), expected, atol=1e-5)
    assert (tmp_path / "inference.onnx").exists()


@pytest.mark.parametrize("cause", ["no extra", "no converter"])
def test_saving_says_what_it_left_out(tmp_path, monkeypatch, cause):
    model = QAT().quantize(nn.Sequential(mlp(), Net(lambda m, x: paddle.i0(x))))
    model(paddle.randn([2, 6]))
    if cause == "no extra":
        monkeypatch.setitem(sys.modules, "onnx", None)
    words = "pip install onnx" if cause == "no extra" else "i0"
    with pytest.warns(UserWarning, match=f"(?s)model.onnx was left out.*{words}"):
        QAT().save_quantized_model(model, tmp_path / "model", SPEC)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["model.json", "model.pdiparams"]
