"""Ranges that a pass on plain ops fits and updates all at once."""

import copy

import numpy as np
import op_counts
import paddle
import pytest
from helpers import (
    Net,
    assert_close,
    assert_same,
    batch_norm,
    calibrate_plainly,
    conv,
    images,
    state_of,
)
from paddle import nn
from paddle.distributed.fleet.utils import recompute
from target_models import Gated
from versions import after_paddle_3_0

import paddle_qat
from paddle_qat import _kernels
from paddle_qat._paddle import places
from paddle_qat.quantizers import IntGrid, Learned, Quantizer


@pytest.fixture(params=[True, False], ids=["CPU", "device"])
def on_plain_ops(request, monkeypatch):
    monkeypatch.setattr(_kernels, "_cpu_backend", lambda: _kernels.plain)
    monkeypatch.setattr(places, "is_on_cpu", lambda x: request.param)


@pytest.mark.parametrize(
    ("case", "most"),
    [
        ("8-bit activation", 12),
        ("the same after calibrate", 16),
        ("the same in Paddle's recipe", 4),
        ("4-bit activation", 22),
        ("8-bit weight", 9),
        ("4-bit weight", 16),
        ("activation in evaluation", 5),
    ],
)
@after_paddle_3_0("needs more ops, to round ties to even")
def test_the_ops_that_a_device_launches(as_on_a_device, case, most):
    each_site, each_pass = op_counts.count(*op_counts.CASES[case])
    assert 3 <= each_site <= most
    assert each_pass <= (125 if "calibrate" in case else 60)


def chain(**settings):
    layers = [layer for _ in range(4) for layer in (conv(), batch_norm(), nn.Hardtanh(-3, 3))]
    return paddle_qat.quantize(nn.Sequential(*layers), **settings)


def alone(model, x):
    """``forward`` skips the model's hooks, so each quantizer does all its own work."""
    return model.forward(x)


SYMMETRIC = Quantizer(IntGrid(4), Learned())
PER_TENSOR = Quantizer(IntGrid(4, narrow=True), Learned(), gradient="identity")


@pytest.mark.parametrize(
    "settings",
    [
        {"weight_bits": 4, "activation_bits": 4},
        {"act_quantize_layer": SYMMETRIC, "weight_quantize_layer": PER_TENSOR},
        {"recipe": "paddle"},
    ],
)
def test_training_is_that_of_each_quantizer_alone(on_plain_ops, settings):
    model = chain(**settings)
    for _ in range(10):
        model(images())
    for name, parameter in model.named_parameters():
        if name.endswith("stretch"):
            parameter.set_value(paddle.randn(parameter.shape) / 20)
    twin, x = copy.deepcopy(model), images() * 1.5
    outputs = model(x), alone(twin, x)
    assert_close(*outputs, atol=1e-5)
    for y in outputs:
        y.square().mean().backward()
    for (name, own), other in zip(model.named_parameters(), twin.parameters()):
        if not own.stop_gradient:
            assert_close(own.grad, other.grad, atol=1e-4, rtol=1e-3)
            assert own.grad.numpy().any() or name.endswith("bias")
    for own, other in zip(state_of(model).values(), state_of(twin).values()):
        assert_close(own, other)


@pytest.mark.parametrize("settings", [{}, {"activation_bits": 4}, {"recipe": "tensorflow"}])
@pytest.mark.parametrize("target", [None, "onnxruntime"])
def test_evaluation_is_the_same_to_the_bit(settings, target, monkeypatch):
    x = images()
    model = paddle_qat.quantize(Gated(), x, target=target, **settings)
    calibrate_plainly(model, [x]).eval()
    expected = model(x * 2)
    monkeypatch.setattr(_kernels, "_cpu_backend", lambda: _kernels.plain)
    monkeypatch.setattr(places, "is_on_cpu", lambda x: False)
    assert_same(model(x * 2), expected)


@pytest.mark.parametrize("on_cpu", [False, True])
@pytest.mark.parametrize("is_calibrated", [False, True])
@pytest.mark.parametrize("target", [None, "tensorrt"])
def test_training_gives_the_fused_kernels_numbers(is_calibrated, target, on_cpu, monkeypatch):
    batches = [images() * factor for factor in (1, 1.5, 3, 0.7)]
    model = chain(example_inputs=batches[0], target=target)
    monkeypatch.setattr("paddle_qat.quantizers._ranges._BATCHES_TO_SETTLE", 2)
    if is_calibrated:
        paddle_qat.calibrate(model, batches[:1])
    other = copy.deepcopy(model)
    expected = [model(x) for x in batches]
    monkeypatch.setattr(_kernels, "_cpu_backend", lambda: _kernels.plain)
    monkeypatch.setattr(places, "is_on_cpu", lambda x: on_cpu)
    for x, y in zip(batches, expected):  # A last bit of a range may move a few values by a level.
        assert np.median(np.abs((other(x) - y).numpy())) < 1e-4
    for own, wanted in zip(state_of(other).values(), state_of(model).values()):
        assert_close(own, wanted, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("recipe", ["default", "paddle"])
@pytest.mark.parametrize("factor", [0, np.nan, np.inf, 1e6])
def test_an_odd_batch_moves_a_range_as_it_would_alone(on_plain_ops, recipe, factor):
    model = chain(recipe=recipe)
    for _ in range(3):
        model(images())
    twin, x = copy.deepcopy(model), images() * factor
    model(x), alone(twin, x)
    assert_close(
        model[0].input_site.quantizer.range.state, twin[0].input_site.quantizer.range.state
    )


@pytest.mark.parametrize("how", ["twice", "recomputed"])
def test_each_call_of_a_layer_counts_once(on_plain_ops, how):
    def forward(m, x):
        y = m.body(x)
        return m.last(m.last(y)) if how == "twice" else recompute(m.last, y)

    model = Net(forward, body=nn.Sequential(conv(), conv(), conv()), last=conv())
    paddle_qat.quantize(model)
    for _ in range(3):
        model(images()).sum().backward()
    batches_seen = model.last.input_site.quantizer.range.state[3].item()
    assert batches_seen == (6 if how == "twice" else 3)


def test_a_loaded_range_is_used_at_once(on_plain_ops):
    model, x = chain(), images()
    blank = state_of(model)
    model(x)
    other = copy.deepcopy(model)
    other(x * 9)
    paddle_qat.load_state_dict(model, state_of(other))
    assert_same(model.eval()(x), other.eval()(x))
    paddle_qat.load_state_dict(model, blank)
    with pytest.warns(UserWarning, match="has no range"):
        assert np.isfinite(model(x).numpy()).all()
