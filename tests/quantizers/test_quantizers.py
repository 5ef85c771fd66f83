import math

import numpy as np
import paddle
import pytest
from helpers import assert_close, assert_same, assert_state, no_warnings, state_of, tensor
from hypothesis import given
from hypothesis import strategies as st

from paddle_qat.quantizers import Fixed, IntGrid, Learned, MinMax, MovingAverage, Quantizer
from paddle_qat.quantizers._learned import Lsq


def tensorflow_grid(bits, narrow=False):
    return IntGrid(bits, symmetric=False, narrow=narrow, rounding="half_up")


def top_of(quantizer):
    quantizer.eval()
    return quantizer(tensor([1e9])).item()


@pytest.mark.parametrize(
    ("grid", "ends", "x", "y", "gradient"),
    [
        (tensorflow_grid(8), (-0.1, 63.65), [-1, 0.1, 0.13, 64], [0, 0, 0.25, 63.75], [0, 1, 1, 0]),
        (
            tensorflow_grid(3, True),
            (-0.4, 2.6),
            [-1, 0.2, 0.3, 3],
            [-0.5, 0, 0.5, 2.5],
            [0, 1, 1, 0],
        ),
        (tensorflow_grid(8), (0, 0), [-1, 2], [0, 0], [0, 0]),
        (tensorflow_grid(2), (0, 3), [0, 0.5, 1.5, 3], [0, 1, 2, 3], [1, 1, 1, 1]),
        (IntGrid(2, symmetric=False), (0, 3), [0.5, 1.5, 2.5], [0, 2, 2], [1, 1, 1]),
        (IntGrid(3), (-2, 1.5), [-3, 0.3, 0.8, 2], [-2, 0.5, 1, 1.5], [0, 1, 1, 0]),
        (IntGrid(1), (-2, 2), [-3, -0.1, 0, 0.1], [-2, -2, 2, 2], [0, 1, 1, 1]),
    ],
)
def test_known_answers(kernel, grid, ends, x, y, gradient):
    x = tensor(x, True)
    result = Quantizer(grid, Fixed(*ends))(x)
    result.sum().backward()
    assert_close(result.numpy(), y)
    assert_same(x.grad, gradient)


def test_moving_average_is_debiased(kernel):
    quantizer = Quantizer(tensorflow_grid(8), MovingAverage(0.999))
    quantizer(tensor([2]))
    assert top_of(quantizer) == pytest.approx(2)
    quantizer.train()
    quantizer(tensor([4]))
    assert top_of(quantizer) == pytest.approx(3.0005, abs=1e-5)


@pytest.mark.parametrize(("narrow", "ends"), [(True, [-3, 3]), (False, [-3 * 128 / 127, 3])])
def test_a_symmetric_range_covers_the_batch(kernel, narrow, ends):
    quantizer = Quantizer(IntGrid(8, narrow=narrow), MovingAverage())
    quantizer(tensor([-1, 3]))
    assert_close(quantizer.eval()(tensor([-99, 99])).numpy(), ends)


def test_lsq_known_answer(kernel):
    x = np.float32([-3, 0.3, 0.8, 2])
    quantizer = Quantizer(IntGrid(3), Lsq())
    quantizer(tensor([x]))
    step = quantizer.range.step
    assert step.item() == pytest.approx(2 * np.abs(x).mean() / math.sqrt(3))
    step.set_value(np.float32([[0.5]]))
    for index, unscaled in enumerate([-4, 0.4, 0.4, 3]):
        y = quantizer(tensor([x]))
        assert_close(y.numpy(), [[-2, 0.5, 1, 1.5]])
        (gradient,) = paddle.grad(y[0, index], step)
        assert gradient.item() == pytest.approx(unscaled / math.sqrt(4 * 3), abs=1e-4)


@given(
    bits=st.integers(1, 16),
    symmetric=st.booleans(),
    narrow=st.booleans(),
    rounding=st.sampled_from(["half_even", "half_up"]),
    magnitude=st.sampled_from([1e-20, 1e-3, 1.0, 1e20]),
    source=st.sampled_from([MovingAverage, Learned]),
)
def test_properties(bits, symmetric, narrow, rounding, magnitude, source):
    x = np.sort(np.random.default_rng(bits).standard_normal(500)) * magnitude
    quantizer = Quantizer(IntGrid(bits, symmetric, narrow, rounding), source())
    y = quantizer(tensor(x)).numpy()
    assert np.isfinite(y).all()
    assert (np.diff(y) >= 0).all()
    assert 2 <= len(np.unique(y)) <= 2**bits
    assert_same(quantizer.eval()(tensor(y)).numpy(), y)


@pytest.mark.parametrize("source", [MinMax, MovingAverage, Learned])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_each_channel_has_its_own_range(kernel, source, axis):
    x = np.moveaxis(np.random.randn(6, 7, 3) * [1e-3, 1, 1e3], -1, axis)
    y = Quantizer(IntGrid(8), source(), per_channel=True, axis=axis)(tensor(x)).numpy()
    for given_slice, result in zip(np.moveaxis(x, axis, 0), np.moveaxis(y, axis, 0)):
        assert 0 < np.abs(result - given_slice).max() < 0.02 * np.abs(given_slice).max()


def test_another_number_of_channels_is_refused(kernel):
    quantizer = Quantizer(IntGrid(8), MovingAverage(), per_channel=True)
    quantizer(paddle.randn([3, 4]))
    with pytest.raises(ValueError, match=r"3 channels on axis 0.*\[5, 4\]"):
        quantizer(paddle.randn([5, 4]))


@pytest.mark.parametrize("source", [MovingAverage, Learned, Lsq])
@pytest.mark.parametrize("bad", [[np.nan] * 2, [np.inf, -np.inf], [0, 0], []], ids=str)
@pytest.mark.parametrize("comes_first", [True, False])
def test_bad_batches_never_poison_a_range(kernel, source, bad, comes_first):
    good = paddle.randn([2, 50])
    clean, quantizer = Quantizer(IntGrid(4), source()), Quantizer(IntGrid(4), source())
    expected = clean(good).numpy()
    if not comes_first:
        quantizer(good)
    for _ in range(3):
        assert_same(np.isnan(quantizer(tensor([bad])).numpy()), np.isnan([bad]))
    if comes_first:
        quantizer(good)
    assert_same(quantizer.eval()(good).numpy(), expected)


@pytest.mark.parametrize("source", [MovingAverage, Learned, Lsq])
def test_evaluation_without_a_range_warns_once_and_stays_float(kernel, source):
    quantizer, x = Quantizer(IntGrid(4), source()).eval(), paddle.randn([2, 9])
    before = state_of(quantizer)
    with pytest.warns(UserWarning, match="calibrate"):
        assert_same(quantizer(x).numpy(), x)
    with no_warnings():
        quantizer(x)
    assert_state(quantizer, before)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_other_dtypes_keep_float32_state(kernel, dtype):
    x = paddle.randn([40]).astype(dtype)
    quantizer = Quantizer(IntGrid(4), Learned()).to(dtype=dtype)
    expected = Quantizer(IntGrid(4), Learned())(x.astype("float32")).astype(dtype)
    y = quantizer(x)
    assert y.dtype == x.dtype
    assert_same(y.astype("float32").numpy(), expected.astype("float32").numpy())
    assert {value.dtype for value in quantizer.state_dict().values()} == {paddle.float32}


@pytest.mark.parametrize(
    ("build", "error", "words"),
    [
        (lambda: IntGrid(0), ValueError, "bits.*1 to 16"),
        (lambda: IntGrid(4, rounding="up"), ValueError, "half_even.*half_up"),
        (lambda: Fixed(1, -1), ValueError, "high"),
        (lambda: Fixed(0, math.nan), ValueError, "high"),
        (lambda: MovingAverage(1.5), ValueError, "momentum.*0 to 1"),
        (lambda: Quantizer(8, MinMax()), TypeError, r"IntGrid\(8\)"),
        (lambda: Quantizer(IntGrid(8), MinMax), TypeError, r"MinMax\(\)"),
        (lambda: Quantizer(IntGrid(8), MinMax(), axis=1), ValueError, "per_channel"),
        (lambda: Quantizer(IntGrid(8), MinMax())(paddle.arange(3)), TypeError, "floating-point"),
    ],
)
def test_bad_options_are_named(build, error, words):
    with pytest.raises(error, match=words):
        build()
