"""Both kernels against a NumPy reference that shares no code with them."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import paddle
import pytest
from helpers import assert_close, assert_same, tensor
from hypothesis import given
from hypothesis import strategies as st

from paddle_qat._kernels import Learning, QParams, Rounding, fused, plain
from paddle_qat._paddle import places

WAYS = [(fused, True), (plain, True), (plain, False)]


def reference(x, gradient, scale, low, high, axis, half_up, margin):
    """The output, the gradient of x, and those of the logarithms of the two ends."""
    shape = [1] * x.ndim
    if axis is not None:
        shape[axis] = -1
    scale, low, high = (part.reshape(shape) for part in (scale, low, high))
    steps = x / scale
    shift = low % 1
    unrounded = np.clip(steps, low, high) - shift
    y = ((np.floor(unrounded + 0.5) if half_up else np.round(unrounded)) + shift) * scale
    slack, reach = np.float32(1 + 2**-21), np.float32(margin or 0)  # A few ulp count as inside.
    below, above = steps < low * slack - reach, steps > high * slack + reach
    inside = ~below & ~above
    others = tuple(d for d in range(x.ndim) if axis is None or d != axis % x.ndim)
    ends = [
        (gradient * (y * outside + (y - x) * inside * abs(end) / (high - low))).sum(others)
        for end, outside in ((low, below), (high, above))
    ]
    return y, gradient * (inside | (margin is None)), np.reshape(ends, (2, -1))


def qparams_for(ops, *parts):
    return QParams(*(part if ops is fused else paddle.to_tensor(part) for part in parts))


@given(
    shape=st.lists(st.integers(1, 19), min_size=1, max_size=4),
    axis=st.sampled_from([None, 0, -1, 1]),
    bits=st.integers(1, 16),
    half_up=st.booleans(),
    half_steps=st.booleans(),
    margin=st.sampled_from([None, 0.0, 0.5]),
    rows=st.sampled_from([0, 1, 2]),
)
def test_forward_and_backward_match_numpy(shape, axis, bits, half_up, half_steps, margin, rows):
    axis = None if axis == 1 and len(shape) == 1 else axis
    rng = np.random.default_rng(bits)
    channels = 1 if axis is None else shape[axis]
    x, gradient = rng.standard_normal((2, *shape), dtype="float32")
    scale = (rng.uniform(1, 4, channels) / 2**bits).astype("float32")
    low = (-rng.integers(0, 2**bits - 1, channels) - half_steps / 2).astype("float32")
    high = low + np.float32(2**bits - 1)
    y, dx, ends = reference(x, gradient, scale, low, high, axis, half_up, margin)
    for ops, on_cpu in WAYS:
        given_x, parameter = tensor(x, True), tensor(np.zeros((max(rows, 1), channels)), True)
        with mock.patch.object(places, "is_on_cpu", return_value=on_cpu):
            result = ops.quantize(
                given_x,
                qparams_for(ops, scale, low, high),
                axis,
                Rounding(half_up, half_steps, margin),
                Learning(parameter, 3.0) if rows else None,
            )
        result.backward(tensor(gradient))
        assert_same(result.numpy(), y)
        assert_same(given_x.grad, dx)
        if rows:
            expected = ends if rows == 2 else ends.sum(axis=0, keepdims=True)
            assert_close(parameter.grad, 3 * expected, atol=2e-4 * x.size**0.5, rtol=1e-3)


@pytest.mark.parametrize("axis", [None, 0, 1, -1])
def test_statistics_ignore_what_is_not_finite(every_way, axis):
    x = np.random.randn(5, 37, 40).astype("float32") + 1
    clean = x.copy()
    for index, value in (((0, 1, 2), np.nan), ((1, 2, 3), np.inf), ((4, 36, 39), -np.inf)):
        x[index], clean[index] = value, 0
    others = tuple(d for d in range(3) if axis is None or d != axis % 3)
    low, high = every_way.extremes(tensor(x), axis)
    assert_same(low, np.minimum(clean.min(others), 0).reshape(-1))
    assert_same(high, np.maximum(clean.max(others), 0).reshape(-1))
    assert_close(every_way.mean_magnitude(tensor(x), axis), np.abs(clean).mean(others).reshape(-1))


def test_strided_inputs_and_gradients(every_way):
    values = np.random.randn(6, 8).astype("float32")
    weights = np.random.randn(8, 3).astype("float32")
    parts = [np.float32([value]) for value in (0.25, -4, 3)]
    x = tensor(values, True)
    view = x.T[:, ::2]
    y = every_way.quantize(view, qparams_for(every_way, *parts), None, Rounding(False, False, 0.0))
    (y.T * tensor(weights.T)).sum().backward()
    expected, gradient, _ = reference(values.T[:, ::2], weights, *parts, None, False, 0.0)
    assert_same(y.numpy(), expected)
    assert_same(x.grad.numpy().T[:, ::2], gradient)
    assert_same(view.numpy(), values.T[:, ::2])


def test_a_slice_is_read_from_its_own_offset(every_way):
    x = tensor(np.arange(12).reshape(3, 4))
    assert_same(every_way.extremes(x[1], None)[1], [7])


@pytest.mark.parametrize("margin", [None, 0.0])
def test_nan_stays_and_infinity_saturates(every_way, margin):
    qparams = qparams_for(every_way, *(np.float32([value]) for value in (0.5, -4, 3)))
    x, parameter = tensor([np.nan, np.inf, -np.inf, 0.3], True), tensor([[0]], True)
    y = every_way.quantize(
        x, qparams, None, Rounding(False, False, margin), Learning(parameter, 1.0)
    )
    assert_same(y.numpy(), [np.nan, 1.5, -2, 0.5])
    y.backward(paddle.ones([4]))
    assert_same(x.grad, [1, 1, 1, 1] if margin is None else [0, 0, 0, 1])
    assert_close(parameter.grad, [[1.5 - 2 + 0.2]])


def test_a_tiny_scale_is_still_a_range(every_way):
    qparams = qparams_for(every_way, *(np.float32([value]) for value in (2.0**-70, -4, 3)))
    y = every_way.quantize(tensor([1.25 * 2.0**-70, 1]), qparams, None, Rounding(False, False, 0.0))
    assert_same(y.numpy(), np.float32([1, 3]) * 2.0**-70)


@pytest.mark.parametrize("two_sided", [True, False])
def test_the_clip_on_and_around_its_ends(every_way, two_sided):
    inner = np.nextafter(np.float32(2), np.float32(0))
    x, alpha = tensor([-3, -2, -inner, 0, inner, 2, np.inf, np.nan], True), tensor([2], True)
    y = every_way.clip(x, every_way.read(alpha), alpha, two_sided)
    y.backward(tensor([1, 2, 4, 8, 16, 32, 64, 128]))
    assert_same(y.numpy(), np.clip(x.numpy(), -2 * two_sided, 2))
    assert_same(x.grad, [0, 0, 4 * two_sided, 8, 16, 0, 0, 0])
    assert_same(alpha.grad, [32 + 64 - 3 * two_sided])


@pytest.mark.parametrize(
    ("prelude", "expected"),
    [
        ("", "fused (numba)"),
        ("import sys; sys.modules['numba'] = None", "plain Paddle ops"),
        ("import os; os.environ['PADDLE_QAT_KERNEL'] = 'plain'", "plain Paddle ops"),
    ],
)
def test_the_kernel_follows_what_is_installed(prelude, expected):
    script = f"""{prelude}
import paddle, paddle_qat
model = paddle_qat.quantize(paddle.nn.Linear(3, 2), weight_bits=4)
model(paddle.rand([2, 3])).sum().backward()
print(paddle_qat.summary(model).to_dict()["kernel"])"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.strip() == expected, done.stderr


def test_numba_loads_late_and_caches_from_a_read_only_install(tmp_path):
    package = shutil.copytree(
        Path(fused.__file__).parents[1],
        tmp_path / "paddle_qat",
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    (package / "_kernels" / "__pycache__").touch()  # Unlike a mode, this stops root too.
    script = """
import sys, paddle, paddle_qat
model = paddle_qat.quantize(paddle.nn.Linear(3, 2), activation_bits=None)
assert "numba" not in sys.modules
model(paddle.rand([2, 3]))
print(sum(paddle_qat._kernels.loops.quantize.stats.cache_hits.values()))"""
    own = {key: value for key, value in os.environ.items() if key != "NUMBA_CACHE_DIR"}
    own |= {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path / "cache")}
    for hits in "01":
        command = [sys.executable, "-c", script]
        done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=own)
        assert done.stdout.strip() == hits, done.stderr
