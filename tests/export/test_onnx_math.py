"""Activations, elementwise maths, reductions and products against eager Paddle."""

import math

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from onnx_parity import BATCH, IMAGE, IMAGE_NHWC, cases, check
from paddle import nn
from versions import case_after_paddle_3_0


def whole(x, dtype="int64"):
    return (x * 4).cast(dtype)


@pytest.mark.parametrize(
    "layer",
    [
        nn.CELU(0.7), nn.ELU(0.6), nn.GELU(), nn.GELU(True), nn.GLU(1), nn.Hardshrink(0.8),
        nn.Hardsigmoid(), nn.Hardswish(), nn.Hardtanh(-0.5, 2), nn.LeakyReLU(0.3), nn.LogSigmoid(),
        nn.LogSoftmax(1), nn.Maxout(2), nn.Mish(), nn.PReLU(), nn.PReLU(4), nn.ReLU(), nn.ReLU6(),
        nn.RReLU(0.1, 0.5), nn.SELU(1.2, 1.5), nn.Sigmoid(), nn.Silu(), nn.Softmax(2),
        nn.Softmax2D(), nn.Softplus(2, 1.5), nn.Softshrink(0.7), nn.Softsign(), nn.Swish(),
        nn.Tanh(), nn.Tanhshrink(), nn.ThresholdedReLU(0.5, -2.0), nn.Dropout(0.3),
        nn.Dropout(0.3, mode="downscale_in_infer"), nn.Dropout2D(), nn.AlphaDropout(),
    ],
    ids=lambda layer: type(layer).__name__,
)  # fmt: skip
def test_activation(layer):
    check(layer, IMAGE)


@cases({"prelu": nn.PReLU(4, data_format="NHWC"), "maxout": nn.Maxout(2, axis=-1)})
def test_activation_with_channels_last(case):
    check(case, IMAGE_NHWC)


@pytest.mark.parametrize(
    "name",
    [
        "abs", "acos", "acosh", "asin", "asinh", "atan", "atanh", "ceil", "cos", "cosh", "erf",
        "exp", "expm1", "floor", "log", "log10", "log1p", "log2", "neg", "reciprocal", "rsqrt",
        "sign", "sin", "sinh", "sqrt", "square", "stanh", "tan", "trunc",
    ],
)  # fmt: skip
def test_unary_function(name):
    check(getattr(paddle, name), IMAGE, tolerance=1e-4)


@cases(
    {
        "arithmetic": lambda x, y: (x + y, x - y, x * y, x / y, 2 - x, 2 / x, x.abs() ** y, x**3),
        "extremes": lambda x, y: (paddle.maximum(x, y), paddle.minimum(x, y)),
        "float division": lambda x, y: (x // y, x % y),
        "whole division": lambda x, y: (whole(x) // 3, whole(x) % 3, whole(x) // -3, whole(x) / 2),
        "scale": lambda x, y: (paddle.scale(x, 2.0, 3.0, False), whole(x) * 2 + 1, x + 1),
        "add_n": lambda x, y: paddle.add_n([x, x * y, x]),
        "round ties": case_after_paddle_3_0(
            "rounds ties away from zero",
            lambda x, y: (paddle.round(x.floor() + 0.5), paddle.round(x, 1)),
        ),
        "log2 of powers": lambda x, y: paddle.log2(2.0 ** whole(x, "float32")).floor(),
        "clip": lambda x, y: (x.clip(-1, 2), x.clip(min=0.5), x.clip(max=y.max())),
        "whole clip": lambda x, y: (whole(x).clip(0), whole(x, "int32").clip(-1, 3)),
        "compare": lambda x, y: (x < y, x <= 0, x > y, x >= y, whole(x) == 1, whole(x) != whole(y)),
        "logic": lambda x, y: (
            (x > 0) & (y > 0), (x > 0) | (y > 0), (x > 0) ^ (y > 0), ~(x > 0),
            paddle.logical_and(x > 0, y > 0), paddle.logical_not(x.floor()), whole(x) & whole(y),
        ),
        "special values": lambda x, y: [
            test(x.floor() / x.round()) for test in (paddle.isnan, paddle.isinf, paddle.isfinite)
        ],
        "where": lambda x, y: (paddle.where(x > y, x, y), paddle.where(x > 0, x, 0.0)),
        "masked_fill": lambda x, y: x.masked_fill(y > 0, -math.inf),
        "casts": lambda x, y: (x.cast("int32"), x.floor().cast("bool"), x.cast("float64")),
        "straight through": lambda x, y: x + (x.round() - x).detach() + paddle.assign(y).clone(),
        "hardshrink at the threshold": case_after_paddle_3_0(
            "keeps a value at the threshold", lambda x, y: F.hardshrink(x.round(), 1.0)
        ),
        "hardsigmoid": lambda x, y: F.hardsigmoid(x, 0.2, 0.4),
    }
)  # fmt: skip
def test_elementwise(case):
    check(case, IMAGE, [4, 1, IMAGE[3]])


@pytest.mark.parametrize("name", ["sum", "mean", "max", "min", "amax", "amin", "prod", "logsumexp"])
def test_reduction(name):
    reduce = getattr(paddle, name)
    options = [{}, {"axis": -1}, {"axis": [2, 3]}, {"axis": [0, 2], "keepdim": True}]
    check(lambda x: [reduce(x / 2, **option) for option in options], IMAGE, tolerance=1e-4)


@cases(
    {
        "counts": lambda x: ((x > 0).sum(1), whole(x, "int32").sum(), x.sum(2, "float64")),
        "all and any": lambda x: ((x > -2).all(1), (x > 2).any([1, 2], True), (x > 9).any()),
        "variance": lambda x: (x.var(1), x.std([2, 3], unbiased=False, keepdim=True)),
        "norms": lambda x: [x.norm(p, axis=1) for p in (0, 1, 2, 3, math.inf, -math.inf)],
        "frobenius": lambda x: x.norm("fro", axis=[2, 3], keepdim=True),
        "normalize": lambda x: F.normalize(x, axis=2),
        "argmax": lambda x: (x.argmax(), x.argmax(1, True), x.argmin(-1, dtype="int32")),
        "argmax ties": lambda x: x.sign().argmax(2),
        "topk": lambda x: (x.topk(3), x.topk(2, axis=1, largest=False)),
        "sort": lambda x: (x.sort(2), x.argsort(-1, descending=True)),
        "cumsum": lambda x: (x.cumsum(2), whole(x).cumsum(-1), x[:, :, 0, 0].cumsum()),
    }
)
def test_statistics(case):
    check(case, IMAGE, tolerance=1e-4)


@cases(
    {
        "matmul": lambda x, y: (
            paddle.matmul(x, y, transpose_y=True), paddle.matmul(x, y, transpose_x=True),
            x @ y[0, 0], paddle.matmul(x, y[0, :, 0], transpose_x=True),
        ),
        "gemm": lambda x, y: paddle.matmul(x[0], y[0], transpose_x=True) + y[0, 0],
        "bmm": lambda x, y: paddle.bmm(x, y.transpose([0, 2, 1])),
        "addmm": lambda x, y: paddle.addmm(x[0].T @ x[0], x[0].T, y[0], beta=0.5, alpha=2.0),
        "dot": lambda x, y: (paddle.dot(x[0], y[0]), paddle.mv(x[0], y[0, 0])),
        "einsum": lambda x, y: paddle.einsum("bik,bjk->bij", x, y),
    }
)  # fmt: skip
def test_product(case):
    check(case, [BATCH, (3, 5), 4], [BATCH, (3, 5), 4])


def test_embedding_zeroes_the_padding_id_whatever_its_row_holds():
    table = paddle.to_tensor(np.arange(1, 21, dtype="float32").reshape(5, 4))
    check(lambda x: F.embedding(whole(x) % 5, table, padding_idx=2), [BATCH, (6, 9)])
