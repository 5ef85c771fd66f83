"""One batch that is unlike the others does not spoil a range."""

import numpy as np
import paddle
import pytest
from helpers import assert_close, no_warnings, relative_error, report
from paddle import nn

import paddle_qat
from paddle_qat.preprocess import PACT
from paddle_qat.quantizers import DSQ
from paddle_qat.slim import QAT


def biased():
    return nn.Sequential(
        nn.Linear(16, 32, bias_attr=nn.initializer.Normal(0, 0.01)), nn.ReLU(), nn.Linear(32, 4)
    )


def error_of(model):
    x = paddle.randn([512, 16])
    with paddle_qat.disabled(model.eval()):
        exact = model(x)
    return relative_error(model(x), exact)


# With the error that each has on ordinary batches, and half as much again.
STARTS = {
    "learned": ({"activation_bits": 4}, 0.25),
    "PACT": ({"act_preprocess_layer": PACT(None)}, 0.05),
    "DSQ": ({"activation_bits": 4, "act_quantize_layer": DSQ}, 0.25),
    "moving average": ({}, 0.04),
}


@pytest.mark.parametrize(
    ("position", "size"), [(0, 0), (0, 1e-4), (0, 1e5), (1, 1e5), (3, 0), (11, 1e25)]
)
@pytest.mark.parametrize("start", STARTS)
def test_in_training(start, position, size, kernel):
    options, bound = STARTS[start]
    model = paddle_qat.quantize(biased(), **options)
    for step in range(40):
        model(paddle.randn([64, 16]) * (size if step == position else 1))
    assert error_of(model) < bound


@pytest.mark.parametrize("kind", ["moving_average_abs_max", "range_abs_max"])
def test_a_huge_batch_under_slim(kind, kernel):
    model = QAT({"activation_quantize_type": kind}).quantize(biased())
    for step in range(100):
        model(paddle.randn([64, 16]) * (1e29 if step == 20 else 1))
    assert error_of(model) < 0.1


def test_a_moving_average_follows_data_that_has_really_grown(kernel):
    model = paddle_qat.quantize(nn.Linear(2, 2))
    for end in [1.0] * 20 + [1e4] * 60:
        model(paddle.to_tensor([[0, end]]))
    assert_close(report(model, "sites")[1]["range"], [0, 1e4], rtol=0.01)


@pytest.mark.parametrize("batches", [1, 8])
@pytest.mark.parametrize("outlier", [1e5, -1e25])
def test_a_percentile_is_that_of_numpy_whatever_the_outlier(outlier, batches):
    x = np.random.randn(2048, 16).astype("float32")
    x[900, 0] = outlier
    model = paddle_qat.quantize(nn.Linear(16, 2))
    paddle_qat.calibrate(model, np.split(x, batches), method="percentile", percentile=99.9)
    assert_close(report(model, "sites")[1]["range"], np.percentile(x, [0.1, 99.9]), rtol=0.01)


@pytest.mark.parametrize("method", ["mse", "output"])
def test_calibration_leaves_out_a_huge_batch_and_says_so(method):
    model, batches = paddle_qat.quantize(biased()), [paddle.randn([64, 16]) for _ in range(5)]
    with no_warnings():
        paddle_qat.calibrate(model, [*batches, batches[0] * 20, batches[0] * 0], method=method)
    with pytest.warns(UserWarning, match="left out .number 0"):
        paddle_qat.calibrate(model, [batches[0] * 1e5, *batches], method=method)
    assert error_of(model) < 0.03
