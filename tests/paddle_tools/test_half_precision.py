"""Under AMP, ranges, scales and folds stay in float32."""

import copy

import numpy as np
import paddle
import pytest
from helpers import assert_same, batch_norm, conv, images, relative_error
from paddle import nn
from target_models import Gated

import paddle_qat
from paddle_qat.wrappers._operands import KernelMath

core = paddle.base.core


def folded():
    return nn.Sequential(conv(), batch_norm(), nn.ReLU(), conv(), batch_norm(), nn.ReLU(), conv())


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_fold_of_half_weights_has_the_levels_of_the_same_weights_in_float32(dtype):
    x = images()
    model = paddle_qat.calibrate(paddle_qat.quantize(folded(), x, recipe="paddle"), [x]).eval()
    half = paddle.amp.decorate(copy.deepcopy(model), level="O2", dtype=dtype)
    if half[0].weight.dtype == paddle.float32:  # It casts nothing without a GPU.
        half[0]._to_impl(dtype=dtype, floating_only=True)
    model[0].weight.set_value(half[0].weight.astype("float32"))
    levels = [KernelMath(each[0]).weights(each[0].weight_site).quantized for each in (half, model)]
    assert levels[0].dtype == paddle.float32
    assert_same(*levels)
    state = half.state_dict()
    assert {state[key].dtype for key in state if key.endswith("range.state")} == {paddle.float32}


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("build", "options"), [(folded, {"recipe": "tensorflow"}), (Gated, {"target": "onnxruntime"})]
)
def test_auto_cast_reaches_no_fold(as_on_a_device, build, options, training, monkeypatch):
    x = images()
    model = paddle_qat.calibrate(paddle_qat.quantize(build(), x, **options), [x])
    model.train() if training else model.eval()
    settings, levels = core._get_amp_attrs(), {}

    def note(owner, name):
        function = getattr(owner, name)

        def noting(*args, **kwargs):
            levels.setdefault(name, set()).add(settings._amp_level)
            return function(*args, **kwargs)

        monkeypatch.setattr(owner, name, noting)

    for owner, name in ((paddle.Tensor, "sqrt"), (paddle, "stack"), (KernelMath, "weights")):
        note(owner, name)
    note(nn.functional.conv, "_conv_nd")
    monkeypatch.setattr(settings, "_amp_dtype", "float16")
    monkeypatch.setattr(settings, "_amp_level", core.AmpLevel.O2)  # As auto_cast does on a GPU.
    model(x)
    assert levels.pop("_conv_nd") == {core.AmpLevel.O2}
    assert "weights" in levels
    assert set().union(*levels.values()) == {core.AmpLevel.O0}


def test_a_scaled_loss_scales_every_gradient(every_way):
    x = images()
    model = paddle_qat.quantize(folded(), x, weight_bits=4, activation_bits=4)
    paddle_qat.calibrate(model, [x])
    gradients = []
    for scale in (1.0, 2.0**15):
        own = copy.deepcopy(model)
        (own(x).square().mean() * scale).backward()
        found = [p.grad.numpy().ravel() for p in own.parameters() if not p.stop_gradient]
        gradients.append(np.concatenate(found) / scale)
    assert relative_error(*gradients) < 1e-6
