import numpy as np
import paddle
import pytest
from helpers import (
    assert_close,
    assert_state,
    batch_norm,
    conv,
    images,
    mlp,
    no_warnings,
    relative_error,
    state_of,
    structure_of,
    tensor,
)
from paddle import nn

import paddle_qat
from paddle_qat.preprocess import PACT
from paddle_qat.quantizers import Fixed, IntGrid, MovingAverage, Quantizer
from paddle_qat.quantizers._histogram import Histogram


def ends_of(quantizer):
    return quantizer.eval()(tensor([-1e9, 1e9])).numpy()


@pytest.mark.parametrize("recipe", ["default", "paddle", "tensorflow"])
@pytest.mark.parametrize("bits", [8, 6])
def test_only_ranges_change(kernel, recipe, bits):
    model, x = nn.Sequential(conv(), batch_norm(), nn.Dropout(), nn.ReLU(), conv()), images(16)
    float_state, expected = state_of(model), model.eval()(x).numpy()
    paddle_qat.quantize(model.train(), x, recipe=recipe, weight_bits=bits, activation_bits=bits)
    model[4].eval()
    before = structure_of(model)
    assert paddle_qat.calibrate(model, [x[:8], x[8:]]) is model
    assert structure_of(model) == before
    assert all((state_of(model)[key] == value).all() for key, value in float_state.items())
    assert all(p.grad is None for p in model.parameters())
    with no_warnings():
        assert 1e-3 < relative_error(model.eval()(x).numpy(), expected) < 6 / 2**bits


class TwoInputs(nn.Layer):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(3, 3)

    def forward(self, left, right, negate=False):
        assert negate is False
        return self.fc(left + right)


ONES = np.ones((2, 3), "float32")
LABELS = np.zeros(2, "int64")


@pytest.mark.parametrize(
    ("build", "batches"),
    [
        (lambda: nn.Linear(3, 3), lambda: [tensor(ONES * 3), tensor(ONES)]),
        (lambda: nn.Linear(3, 3), lambda: (ONES.astype("float64") * n for n in (1, 3))),
        (lambda: nn.Linear(3, 3), lambda: ONES * 3),
        (lambda: nn.Linear(3, 3), lambda: [(ONES * 3, LABELS)]),
        (
            lambda: nn.Sequential(nn.Linear(3, 3)),
            lambda: paddle.io.DataLoader(
                paddle.io.TensorDataset([tensor(ONES * 3), paddle.to_tensor(LABELS)])
            ),
        ),
        (TwoInputs, lambda: [(ONES, ONES * 2)]),
        (TwoInputs, lambda: [[ONES, ONES * 2, LABELS]]),
        (TwoInputs, lambda: [{"right": ONES, "left": ONES * 2, "label": LABELS}]),
    ],
)
def test_forms_of_batches(build, batches):
    model = paddle_qat.calibrate(paddle_qat.quantize(build()), batches(), method="minmax")
    layer = next(layer for layer in model.sublayers(True) if isinstance(layer, nn.Linear))
    assert_close(ends_of(layer.input_site.quantizer), [0, 3])


def squared_error(quantizer, x):
    return float((quantizer.eval()(x) - x).square().mean())


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("symmetric", [True, False])
def test_mse_is_as_good_as_a_brute_force_search(bits, symmetric):
    grid = IntGrid(bits, symmetric)
    x = tensor(np.random.standard_t(4, 20000) + np.random.exponential(1, 20000))
    batches = x.sort().reshape([10, -1])  # The histogram has to widen on the way.
    quantizer = paddle_qat.calibrate(
        Quantizer(grid, MovingAverage()), list(batches)[::-1][3:] + list(batches)[7:]
    )
    best = min(
        squared_error(Quantizer(grid, Fixed(x.min().item() * low, x.max().item() * high)), x)
        for low in np.geomspace(0.01, 1, 14)
        for high in np.geomspace(0.03, 1, 14)
    )
    assert squared_error(quantizer, x) < best * 1.05


def test_percentile_matches_numpy():
    x = np.random.randn(8, 5000) * np.geomspace(0.1, 10, 8)[:, None]
    quantizer = Quantizer(IntGrid(16, symmetric=False), MovingAverage())
    paddle_qat.calibrate(quantizer, list(x), method="percentile", percentile=99)
    assert_close(ends_of(quantizer), np.percentile(x, [1, 99]), rtol=5e-3)


def test_a_histogram_keeps_the_extremes_and_moments_of_each_channel_in_bounded_memory():
    x = (np.random.standard_t(5, (3, 70000)) * [[1e-3], [1], [50]]).astype("float32")
    x[1, 7] = np.nan
    histogram, other = Histogram(3), Histogram(3)
    histogram.count(x[:, :30000], stride=7)
    other.count(x[:, 30000:])
    histogram.merge(other)
    assert histogram.counts.size < 2000
    assert_close([histogram.low, histogram.high], [np.nanmin(x, 1), np.nanmax(x, 1)])
    squares = (histogram.counts * histogram.values() ** 2).sum((1, 2)) / x.shape[1]
    assert_close(squares[1:], np.nanmean(x**2, 1)[1:], rtol=0.06)


def test_values_that_are_not_finite_are_ignored():
    layer = paddle_qat.quantize(nn.Linear(3, 3))
    paddle_qat.calibrate(layer, [tensor([[np.nan, np.inf, 2]]), paddle.zeros([0, 3])])
    assert_close(ends_of(layer.input_site.quantizer), [0, 2])


def test_zeros_give_no_range_and_say_so():
    with pytest.warns(UserWarning, match="no range for the input of '0'"):
        paddle_qat.calibrate(paddle_qat.quantize(mlp()), [paddle.zeros([2, 6])])


def test_plugins_learn_from_calibration():
    layer = paddle_qat.quantize(nn.Linear(3, 3), act_preprocess_layer=PACT(None)).eval()
    paddle_qat.calibrate(layer, [ONES * 7])
    assert layer.input_site.preprocess.alpha.item() == 7
    assert not layer.input_site.preprocess.training


def interrupted():
    yield paddle.randn([2, 6])
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("batches", "error", "words"),
    [
        (list, ValueError, "batches is empty"),
        (lambda: iter(()), ValueError, "generator is spent"),
        (lambda: None, TypeError, "list, generator or DataLoader"),
        (lambda: paddle.io.TensorDataset([paddle.rand([2, 6])]), TypeError, "DataLoader"),
        (lambda: [paddle.randn([2, 6]), paddle.randn([2, 5])], ValueError, r"batch 1.*\[2, 5\]"),
        (interrupted, KeyboardInterrupt, None),
    ],
)
def test_a_failure_leaves_the_model_as_it_was(batches, error, words):
    model = paddle_qat.quantize(mlp(), weight_bits=4, act_preprocess_layer=PACT(None))
    before = structure_of(model), state_of(model)
    with pytest.raises(error, match=words):
        paddle_qat.calibrate(model, batches())
    assert structure_of(model) == before[0]
    assert_state(model, before[1])


def test_a_float_model_is_refused():
    with pytest.raises(ValueError, match=r"quantize\(model\) first"):
        paddle_qat.calibrate(mlp(), [paddle.randn([2, 6])])
