"""Scales and shifts beside a layer are folded into it, and go on training."""

import copy

import numpy as np
import onnx
import paddle
import pytest
from helpers import (
    Net,
    batch_norm,
    calibrate_plainly,
    conv,
    images,
    no_warnings,
    relative_error,
    report,
    skipped,
)
from paddle import nn
from paddle.nn import functional as F
from paddle.static import InputSpec
from target_models import SPEC, Affine, aimed, assert_file_is_model, runtime_ops, session_of

import paddle_qat

CHANNELS = (1, 4, 1, 1)


def pointwise(**options):
    return nn.Conv2D(4, 4, 1, **options)


def behind_relu(*layers):
    return nn.Sequential(conv(), nn.ReLU(), *layers)


FOLDS = {
    "after": lambda: nn.Sequential(conv(), Affine(), nn.ReLU(), conv()),
    "after, negative": lambda: nn.Sequential(conv(), Affine(-0.7), nn.ReLU(), conv()),
    "after, no bias": lambda: nn.Sequential(conv(bias_attr=False), Affine(), conv()),
    "after, per channel": lambda: nn.Sequential(conv(), Affine(shape=CHANNELS), conv()),
    "after a BatchNorm": lambda: nn.Sequential(conv(), batch_norm(), Affine(-2), conv()),
    "before": lambda: behind_relu(Affine(), pointwise()),
    "before, per channel": lambda: behind_relu(Affine(shape=CHANNELS), pointwise()),
    "before groups": lambda: behind_relu(Affine(-1, shape=CHANNELS), pointwise(groups=2)),
    "before padding": lambda: behind_relu(Affine(0.7, -0.3), conv()),
    "before padding, outside the range": lambda: behind_relu(Affine(0.7, 2.0), conv()),
    "before padding, negative": lambda: behind_relu(Affine(-0.7, 0.3), conv(groups=4)),
    "before reflection": lambda: behind_relu(Affine(), conv(padding_mode="reflect")),
    "on both sides": lambda: behind_relu(Affine(), conv(), batch_norm(), Affine(), conv()),
    "on the input": lambda: nn.Sequential(Net(lambda m, x: (x - 0.45) / 0.22), conv()),
}


@pytest.mark.parametrize("fold", FOLDS)
@pytest.mark.parametrize("recipe", ["default", "tensorflow"])
def test_the_file_has_no_op_for_a_folded_affine(fold, recipe, tmp_path):
    with no_warnings():
        model = aimed(FOLDS[fold](), recipe=recipe)
    x = images()
    with paddle_qat.disabled(model):
        exact = model(x)
    assert relative_error(model(x), exact) < 0.05
    assert all(row["folded_into"] for row in report(model, "ops") if row["op"] != "relu")
    assert not assert_file_is_model(model, tmp_path / "m.onnx").float_layers
    assert not {"Add", "Mul", "QLinearAdd", "QLinearMul"} & set(runtime_ops(tmp_path / "m.onnx"))


@pytest.mark.parametrize("fold", ["before padding", "on both sides", "before, per channel"])
def test_paddles_format_has_the_folds_too(fold, tmp_path):
    model, x = aimed(FOLDS[fold]()), images()
    paddle_qat.export(model, tmp_path / "m", SPEC)
    gaps = (paddle.jit.load(str(tmp_path / "m"))(x) - model(x)).abs().numpy()
    assert np.mean(gaps < 1e-4) > 0.95


@pytest.mark.parametrize("fold", ["after", "before padding", "before, per channel"])
def test_its_parameters_keep_their_keys_and_get_the_float_gradient(fold, tmp_path):
    plain, x = FOLDS[fold](), images(16)
    model = aimed(copy.deepcopy(plain), x).train()
    plain.set_state_dict({key: model.state_dict()[key] for key in plain.state_dict()})
    for each in (plain, model):
        each(x).square().mean().backward()
    for key, parameter in plain.named_parameters():
        assert relative_error(model.state_dict()[key].grad, parameter.grad) < 0.1, key
    optimizer = paddle.optimizer.SGD(0.02, parameters=model.parameters())
    optimizer.step()
    assert_file_is_model(model, tmp_path / "m.onnx")


def test_a_shift_for_each_channel_does_not_pass_zero_padding(tmp_path):
    model = aimed(behind_relu(Affine(shape=CHANNELS), conv()))
    assert "for each channel" in skipped(model)["2.multiply_0"]
    assert_file_is_model(model, tmp_path / "m.onnx")


def test_a_gain_of_zero(tmp_path):
    model = aimed(behind_relu(Affine(), conv(), Affine(shape=CHANNELS), conv()))
    model[4].gain.set_value(np.float32([0, 1, -1, 1e-12]).reshape(CHANNELS))
    assert_file_is_model(model, tmp_path / "m.onnx")


def test_a_layer_that_is_called_with_two_affines(tmp_path):
    model = aimed(Net(lambda m, x: m.conv(F.relu(m.conv(x) * 2 + 1)) * -0.5, conv=conv()))
    assert_file_is_model(model, tmp_path / "m.onnx")


def test_a_statistic_of_the_data_is_no_constant(tmp_path):
    def function(m, x):
        y = m.first(x)
        return m.last(y / y.detach().abs().max())

    model = aimed(Net(function, first=conv(), last=conv()))
    assert not any(row["folded_into"] for row in report(model, "ops"))
    assert_file_is_model(model, tmp_path / "m.onnx")


class OverItsWidth(Net):
    def forward(self, x):
        return self.last(self.first(x) / x.shape[3])


def test_a_constant_that_follows_an_open_size_is_folded_only_where_that_is_fixed(tmp_path):
    model = aimed(OverItsWidth(None, first=conv(), last=conv()))
    paddle_qat.export(model, tmp_path / "m.onnx", [InputSpec([1, 4, 8, None])], inputs=images(1))
    wide = paddle.randn([1, 4, 8, 11])
    (found,) = session_of(tmp_path / "m.onnx").run(None, {"x": wide.numpy()})
    assert relative_error(found, model(wide)) < 0.02
    assert_file_is_model(model, tmp_path / "m.onnx")
    assert "Div" not in {node.op_type for node in onnx.load(tmp_path / "m.onnx").graph.node}


def test_an_open_size_that_a_trace_cannot_read_is_refused(tmp_path):
    model = aimed(Net(lambda m, x: m.last(m.first(x) / x.shape[3]), first=conv(), last=conv()))
    with pytest.raises(RuntimeError, match="reads a size that input_spec leaves open"):
        paddle_qat.export(model, tmp_path / "m.onnx", [InputSpec([1, 4, 8, None])])


def test_adapting_weights_minds_a_scale_for_each_input_channel():
    def error(calibrate):
        paddle.seed(0)
        affine = Affine(shape=CHANNELS)
        affine.gain.set_value(np.float32([0.1, 1, 3, -0.5]).reshape(CHANNELS))
        model, x = behind_relu(affine, nn.Conv2D(4, 16, 3)), images(64).cumsum(-1)
        exact = model(x)
        rules = [paddle_qat.Rule("3", weight_bits=4)]
        paddle_qat.quantize(model, x[:1], target="onnxruntime", rules=rules)
        return relative_error(calibrate(model, [x]).eval()(x), exact)

    assert error(paddle_qat.calibrate) < 0.8 * error(calibrate_plainly)
