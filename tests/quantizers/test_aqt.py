"""AQT's grids, ranges and modes."""

import ml_dtypes
import numpy as np
import paddle
import pytest
from helpers import assert_close, assert_same, conv, relative_error, tensor
from hypothesis import given
from hypothesis import strategies as st
from paddle import nn

import paddle_qat
from paddle_qat.quantizers import (
    AqtGrid,
    Fixed,
    FloatGrid,
    GetBounds,
    IntGrid,
    Learned,
    MinMax,
    MovingAverage,
    Quantizer,
)

X = [-9, -2.5, -0.5, 0, 0.5, 2.5, 9]
BATCH = [-2, 0, 1, 5]


@pytest.mark.parametrize(
    ("grid", "bound", "x", "y"),
    [
        (AqtGrid(4, "symmetric"), 7, X, [-7, -2, 0, 0, 1, 3, 7]),
        (AqtGrid(1, "symmetric"), 7, X, [0] * 7),
        (AqtGrid(3, "half_shift"), 4, X, [-3.5, -2.5, -0.5, 0.5, 0.5, 2.5, 3.5]),
        (AqtGrid(1, "half_shift"), 4, X, [-2, -2, -2, 2, 2, 2, 2]),
        (AqtGrid(3, "positive"), 4, X, [0, 0, 0, 0, 0.5, 2.5, 3.5]),
        (AqtGrid(2, "positive"), 1, [0.5], [0.25]),
        (FloatGrid(-2, 2, 2), 1, [0.2, 0.24, 1.125, 1.375, -2.7, 100], [0, 0.25, 1, 1.5, -2.5, 7]),
        (FloatGrid(-2, 2, 2), 1, [np.nan, np.inf, -np.inf], [np.nan, np.inf, -np.inf]),
        (FloatGrid(-2, 2, 2, scaled=True), 20, [3, 9, 20], [0, 8, 20]),
    ],
)
def test_known_answers(grid, bound, x, y):
    assert_close(Quantizer(grid, Fixed(-bound, bound))(tensor(x)).numpy(), y)


@pytest.mark.parametrize(
    ("grid", "gradient"),
    [
        (AqtGrid(4), [0, 1, 1, 1, 0]),
        (AqtGrid(4, "half_shift"), [0, 1, 1, 0, 0]),
        (AqtGrid(4, "positive"), [0, 0, 1, 0, 0]),
        (FloatGrid(-2, 2, 2), [0, 1, 1, 1, 0]),
    ],
)
def test_gradients_are_those_of_the_clip(grid, gradient):
    x = tensor([-8, -3, 0.1, 7, 7.5], True)
    Quantizer(grid, Fixed(-7, 7))(x).sum().backward()
    assert_same(x.grad, gradient)


@given(
    bits=st.integers(1, 8),
    kind=st.sampled_from(["symmetric", "half_shift", "positive"]),
    bound=st.floats(0.01, 100),
)
def test_integer_grid_properties(bits, kind, bound):
    quantizer = Quantizer(AqtGrid(bits, kind), Fixed(-bound, bound))
    y = quantizer(tensor(np.linspace(-1.5, 1.5, 4000) * bound)).numpy()
    assert (np.diff(y) >= 0).all()
    assert len(np.unique(y)) == 2**bits - (kind == "symmetric")
    # The positive grid truncates, so a level that comes back one ulp low drops a step.
    nudge = 1e-5 * bound if kind == "positive" else 0
    assert_same(quantizer(tensor(y + nudge)).numpy(), y)


@given(exp_min=st.integers(-20, 5), span=st.integers(0, 6), sig_bits=st.integers(0, 4))
def test_float_grid_properties(exp_min, span, sig_bits):
    quantizer = Quantizer(FloatGrid(exp_min, exp_min + span, sig_bits))
    y = quantizer(tensor(2 ** np.linspace(exp_min - 2, exp_min + span + 2, 3000))).numpy()
    assert (np.diff(y) >= 0).all()
    assert len(np.unique(y)) == (span + 1) * 2**sig_bits + 1
    assert_same(quantizer(tensor(-y)).numpy(), -y)


@pytest.mark.parametrize(
    ("grid", "dtype", "bits"),
    [
        (FloatGrid.e4m3(), ml_dtypes.float8_e4m3fn, 8),
        (FloatGrid.e5m2(), ml_dtypes.float8_e5m2, 8),
        (FloatGrid.e2m1(), ml_dtypes.float4_e2m1fn, 4),
    ],
)
def test_hardware_formats_match_ml_dtypes(grid, dtype, bits):
    halves = np.arange(2**16, dtype="uint16").view("float16").astype("float32")
    halves = halves[np.isfinite(halves)]
    x = np.concatenate(
        [halves, np.nextafter(halves, np.float32(0)), np.nextafter(halves, np.float32(1e9))]
    )
    largest = float(ml_dtypes.finfo(dtype).max)
    assert_same(
        Quantizer(grid)(tensor(x)).numpy(),
        x.clip(-largest, largest).astype(dtype).astype("float32"),
    )
    assert grid.bits == bits


def test_a_scaled_hardware_format_uses_its_whole_range():
    x = np.float32([-0.01, 1e-6, 0.003])
    expected = (x * 44800).astype(ml_dtypes.float8_e4m3fn).astype("float32") / 44800
    assert_close(Quantizer(FloatGrid.e4m3(scaled=True), MinMax())(tensor(x)).numpy(), expected, 0)


def bounded(**options):
    return Quantizer(
        AqtGrid(8), GetBounds(stddev_coeff=3, absdev_coeff=2, mix_coeff=0.5, **options)
    )


def bound_of(quantizer):
    return quantizer.range.bound.numpy()[0]


NEW_CODE = {"use_old_code": False, "fixed_bound": 1, "mean_of_max_coeff": 2, "cams_coeff": 0.5}


@pytest.mark.parametrize(
    ("options", "bound"),
    [
        ({}, 6.10792),
        ({"exclude_zeros": True}, 7.41008),
        ({"ema_coeff": 0.1}, 1.49904),
        ({"use_cams": True}, 8.64853),
        ({"use_mean_of_max": True}, 5),
        (NEW_CODE | {"cams_stddev_coeff": 4}, 1 + 10 + 3 * 7.5**0.5 + 4 + 0.5 * (1 + 4 * 6.5**0.5)),
    ],
)
def test_get_bounds_known_answers(options, bound):
    quantizer = bounded(**options)
    quantizer(tensor(BATCH))
    assert_close(quantizer.eval()(tensor([99])).numpy(), [bound])


@pytest.mark.parametrize(
    ("options", "bounds"),
    [
        ({"update_start": 1, "update_every": 2}, [-1, 1.5, 1.5, 2.5, 2.5]),
        ({"update_start": 1, "update_every": 2, "reset_stats": True}, [-1, 1.5, 1.5, 3.5, 3.5]),
        ({"update_start": 2, "update_every": -1, "initial_bound": 9}, [9, 9, 2, 2, 2]),
        ({"update_start": -1}, [-1] * 5),
    ],
)
def test_the_update_schedule(options, bounds):
    quantizer, seen = bounded(use_mean_of_max=True, **options), []
    for step in range(1, 6):
        y = quantizer(tensor([step, 0.123]))
        seen.append(bound_of(quantizer).item())
        assert (y[1].item() == np.float32(0.123)) == (seen[-1] == -1)
    assert_close(seen, bounds)


def test_a_manual_update_works_in_eval_mode():
    quantizer = bounded(update_start=-1)
    quantizer(tensor(BATCH))
    quantizer.eval().range.update_bounds()
    assert_close(bound_of(quantizer), [6.10792])


def test_an_empty_channel_keeps_its_statistics(kernel):
    quantizer = Quantizer(IntGrid(8), GetBounds(use_mean_of_max=True, exclude_zeros=True), True)
    for batch in ([[2, 4]], [[4, 0]], [[6, 7]]):
        quantizer(tensor(batch))
    assert_close(bound_of(quantizer), [4, 5])


def test_calibrate_updates_get_bounds():
    assert_close(
        bound_of(paddle_qat.calibrate(bounded(update_start=-1), [tensor(BATCH)])), [6.10792]
    )


def symmetric(x, bound, bits=4):
    gain = (2 ** (bits - 1) - 1) / (bound + np.float32(2**-23))
    return np.floor(np.clip(x, -bound, bound) * gain + 0.5) / gain


@pytest.mark.parametrize(
    ("options", "axes"), [({"per_token": True}, 2), ({"per_channel": True, "axis": 0}, (1, 2))]
)
@pytest.mark.parametrize("grid", [AqtGrid(4), IntGrid(4, narrow=True)])
def test_dynamic_ranges(kernel, grid, options, axes):
    quantizer = Quantizer(grid, MinMax(0.9), **options)
    for shape in ((2, 3, 5), (4, 1, 5)):
        x = np.random.randn(*shape).astype("float32")
        x[0, 0] = 0
        assert_close(
            quantizer(tensor(x)).numpy(), symmetric(x, 0.9 * np.abs(x).max(axes, keepdims=True))
        )


def test_groups_run_along_the_inputs_of_a_channel(kernel):
    spec = Quantizer(IntGrid(4, narrow=True), MinMax(), group_size=4)
    layer = paddle_qat.quantize(nn.Linear(12, 5), weight_quantize_layer=spec)
    groups = layer.weight.numpy().reshape(3, 4, 5)
    y = layer.weight_site(layer.weight)
    y.backward(layer.weight.detach())
    assert_close(y.numpy(), symmetric(groups, np.abs(groups).max(1, keepdims=True)).reshape(12, 5))
    assert_same(layer.weight.grad, layer.weight.numpy())


def test_aqt_mode_folds_the_input_scales_into_the_weight():
    layer, x = (
        nn.Linear(6, 4),
        np.random.randn(9, 6).astype("float32") * np.float32([1, 2, 50, 1, 0.1, 3]),
    )
    paddle_qat.quantize(
        layer,
        weight_quantize_layer=Quantizer(AqtGrid(4), MinMax(), True, mode="aqt"),
        act_quantize_layer=Quantizer(AqtGrid(4), GetBounds(use_mean_of_max=True), True),
    )
    gain = 7 / np.abs(x).max(0)
    folded = layer.weight.numpy() / gain[:, None]
    weight_gain = 7 / np.abs(folded).max(0)
    product = np.floor(x * gain + 0.5) @ np.floor(folded * weight_gain + 0.5)
    assert_close(layer(tensor(x)).numpy(), product / weight_gain, atol=1e-4)


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: AqtGrid(4, "shifted"), "kind.*half_shift"),
        (lambda: FloatGrid(3, 2, 2), "exp_max.*from exp_min=3"),
        (lambda: FloatGrid(-2, 2, 24), "sig_bits"),
        (lambda: FloatGrid(-2, 2, 2, largest=6.5), "largest"),
        (lambda: GetBounds(update_every=0), "update_every"),
        (lambda: Quantizer(AqtGrid(4), Learned()), "needs an IntGrid"),
        (lambda: Quantizer(IntGrid(4), MovingAverage(), per_token=True), "MinMax"),
    ],
)
def test_bad_options_are_named(build, words):
    with pytest.raises(ValueError, match=words):
        build()


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        (Quantizer(IntGrid(4), MinMax(), group_size=5), "weight of '0' has group_size=5.*36"),
        (Quantizer(IntGrid(4), MinMax(), mode="aqt"), "for Linear, not for the weight of '0'"),
        (lambda: Quantizer(FloatGrid(3, 2, 2)), r"(?s)exp_max.*weight of '0'"),
    ],
)
def test_what_does_not_fit_a_layer_is_refused_with_its_name(spec, words):
    with pytest.raises(ValueError, match=words):
        paddle_qat.quantize(nn.Sequential(conv()), weight_quantize_layer=spec)


BFLOAT16 = FloatGrid(-126, 127, 7)


def to_bfloat16(x):
    return np.asarray(x, "float32").astype(ml_dtypes.bfloat16).astype("float32")


def test_reduced_softmax_matches_numpy():
    x, cast = np.random.randn(3, 9).astype("float32"), to_bfloat16
    powers = cast(np.exp(cast(cast(x) - cast(x).max(0))))
    total = cast(cast(powers[0] + powers[1]) + powers[2])
    softmax = paddle_qat.reduce_precision(nn.Softmax(0), BFLOAT16, BFLOAT16)
    assert_same(softmax(tensor(x)).numpy(), cast(powers * cast(1 / total)))


@pytest.mark.parametrize(
    "build", [lambda: nn.LayerNorm([5, 8]), lambda: nn.MultiHeadAttention(8, 2)]
)
def test_reduced_layers_are_near_float_and_train(build):
    layer, x = build(), tensor(np.random.randn(2, 5, 8), True)
    expected = layer(x).numpy()
    y = paddle_qat.reduce_precision(layer, BFLOAT16, FloatGrid(-30, 30, 10))(x)
    assert 1e-4 < relative_error(y.numpy(), expected) < 2e-2
    y.backward(paddle.randn(y.shape))
    assert x.grad.abs().min() > 0
    with paddle_qat.disabled(layer):
        assert_close(layer(x).numpy(), expected)
