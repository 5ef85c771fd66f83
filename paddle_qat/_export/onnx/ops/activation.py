"""Activation functions."""

from __future__ import annotations

from ...walk import require
from ..graph import (
    Graph,
    Tensor,
    channels_last,
)
from ..registry import converts

_PLAIN = {
    "hardswish": "HardSwish",
    "relu": "Relu",
    "sigmoid": "Sigmoid",
    "softsign": "Softsign",
    "tanh": "Tanh",
}


@converts(*_PLAIN)
def plain(g: Graph, x: Tensor) -> Tensor:
    return g.emit(_PLAIN[g.op], x)


@converts("relu6")
def relu6(g: Graph, x: Tensor) -> Tensor:
    return g.emit("Clip", x, 0, 6)


@converts("hardtanh")
def hardtanh(g: Graph, x: Tensor, *, t_min: float, t_max: float) -> Tensor:
    return g.emit("Clip", x, t_min, t_max)


@converts("leaky_relu")
def leaky_relu(g: Graph, x: Tensor, *, negative_slope: float) -> Tensor:
    return g.emit("LeakyRelu", x, alpha=negative_slope)


@converts("rrelu")
def rrelu(g: Graph, x: Tensor, *, lower: float, upper: float, is_test: bool) -> Tensor:
    require(is_test, "it is random in training mode")
    return g.emit("LeakyRelu", x, alpha=(lower + upper) / 2)


@converts("prelu")
def prelu(g: Graph, x: Tensor, slope: Tensor, *, data_format: str, mode: str) -> Tensor:
    require(mode in ("all", "channel"), f"mode {mode!r}")
    if x.rank == 0:
        slope = g.scalar(slope, x.dtype)
    elif mode == "channel" and not channels_last(data_format):
        slope = g.emit("Reshape", slope, [-1] + [1] * (x.rank - 2))
    return g.emit("PRelu", x, slope)


@converts("elu")
def elu(g: Graph, x: Tensor, *, alpha: float) -> Tensor:
    return g.emit("Elu", x, alpha=alpha)


@converts("celu")
def celu(g: Graph, x: Tensor, *, alpha: float) -> Tensor:
    require(alpha > 0, f"alpha {alpha}")
    return g.emit("Celu", x, alpha=alpha)


@converts("selu")
def selu(g: Graph, x: Tensor, *, scale: float, alpha: float) -> Tensor:
    return g.emit("Selu", x, alpha=alpha, gamma=scale)


@converts("gelu")
def gelu(g: Graph, x: Tensor, *, approximate: bool) -> Tensor:
    return g.emit("Gelu", x, approximate="tanh" if approximate else "none")


@converts("silu", "swish")
def silu(g: Graph, x: Tensor) -> Tensor:
    return g.emit("Mul", x, g.emit("Sigmoid", x))


@converts("hardsigmoid")
def hardsigmoid(g: Graph, x: Tensor, *, slope: float, offset: float) -> Tensor:
    return g.emit("HardSigmoid", x, alpha=slope, beta=offset)


@converts("softplus")
def softplus(g: Graph, x: Tensor, *, beta: float, threshold: float) -> Tensor:
    scaled = x if beta == 1 else g.emit("Mul", x, beta)
    smooth = g.emit("Softplus", scaled)
    if beta != 1:
        smooth = g.emit("Div", smooth, beta)
    return g.emit("Where", g.emit("Greater", scaled, threshold), x, smooth)


@converts("mish")
def mish(g: Graph, x: Tensor, *, lambda_: float) -> Tensor:
    return g.emit("Mul", x, g.emit("Tanh", softplus(g, x, beta=1, threshold=lambda_)))


@converts("logsigmoid")
def logsigmoid(g: Graph, x: Tensor) -> Tensor:
    return g.emit("Neg", g.emit("Softplus", g.emit("Neg", x)))


@converts("hardshrink")
def hardshrink(g: Graph, x: Tensor, *, threshold: float) -> Tensor:
    # Shrink would zero the threshold itself, which Paddle keeps.
    return g.emit("Where", g.emit("Less", g.emit("Abs", x), threshold), 0, x)


@converts("softshrink")
def softshrink(g: Graph, x: Tensor, *, threshold: float) -> Tensor:
    return g.emit("Shrink", x, lambd=threshold, bias=threshold)


@converts("tanh_shrink")
def tanh_shrink(g: Graph, x: Tensor) -> Tensor:
    return g.emit("Sub", x, g.emit("Tanh", x))


@converts("stanh")
def stanh(g: Graph, x: Tensor, *, scale_a: float, scale_b: float) -> Tensor:
    return g.emit("Mul", g.emit("Tanh", g.emit("Mul", x, scale_a)), scale_b)


@converts("thresholded_relu")
def thresholded_relu(g: Graph, x: Tensor, *, threshold: float, value: float) -> Tensor:
    return g.emit("Where", g.emit("Greater", x, threshold), x, value)


@converts("softmax", "log_softmax")
def softmax(g: Graph, x: Tensor, *, axis: int) -> Tensor:
    require(x.rank, "a 0-D input")
    return g.emit("Softmax" if g.op == "softmax" else "LogSoftmax", x, axis=axis)


@converts("maxout")
def maxout(g: Graph, x: Tensor, *, groups: int, axis: int) -> Tensor:
    axis %= x.rank
    sizes = g.sizes(x)
    grouped = g.emit("Reshape", x, [*sizes[:axis], -1, groups, *sizes[axis + 1 :]])
    return g.emit("ReduceMax", grouped, [axis + 1], keepdims=0)


@converts("dropout", ignoring=["seed", "fix_seed"])
def dropout(
    g: Graph, x: Tensor, seed: Tensor | None, rate: Tensor, *, is_test: bool, mode: str
) -> Tensor:
    require(is_test, "it is random in training mode; pass training=self.training")
    if mode == "upscale_in_train":
        return x
    if rate.data is not None:
        return g.emit("Mul", x, 1 - rate.data.item())
    return g.emit("Mul", x, g.emit("Sub", 1, g.scalar(rate, x.dtype)))
