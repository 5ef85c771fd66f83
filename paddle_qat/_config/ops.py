"""The one table of ops: what kind each is, and its names in Paddle, in autograd and in ONNX.

What a runtime does with an op is not here, but in its target.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Literal

Kind = Literal[
    "keep",  # What comes out lies on the grid of what went in.
    "split",  # The same, with several results.
    "relu",  # A clip, which an integer kernel does by saturating.
    "activation",
    "add",
    "multiply",
    "divide",
    "concat",
    "pool",
    "matmul",
    "convolution",
    "resample",
    "softmax",
]


@dataclass(frozen=True)
class Op:
    name: str
    kind: Kind
    functions: tuple[str, ...]
    """The functions of ``paddle._C_ops`` that compute it. Every spelling ends in one of these..."""
    operator: str | None
    """...or in this operator of Tensor, named without its underscores."""
    grad_nodes: tuple[str, ...]
    """How it shows in the autograd graph, where it was not seen being called."""
    onnx: tuple[str, ...]
    layers: tuple[str, ...]
    """Layers that stand for it: of ``paddle_qat.wrappers``, or of ``paddle.nn.quant``."""
    flat_outside: tuple[float, float] | None = None
    """Inputs beyond these all give the same output, so a range need not cover them."""
    is_probability: bool = False


def _op(
    name: str,
    kind: Kind,
    functions: str = "",
    grad_nodes: str = "",
    onnx: str = "",
    layers: str = "",
    operator: str | None = None,
    **facts: Any,
) -> Op:
    nodes, types, classes = (tuple(names.split()) for names in (grad_nodes, onnx, layers))
    return Op(name, kind, tuple(functions.split()), operator, nodes, types, classes, **facts)


# From here on, a sigmoid is within half an 8-bit step of 0 or 1.
_FLAT = math.log(2 * 255) + 0.1
SIGMOID_GRID = _FLAT / 127, -128, 127
"""The step and the limits of the input of a sigmoid that gains lie in front of."""
_TABLE = (
    _op("copy", "keep", "", "Assign Dropout", "Identity"),
    _op(
        "reshape",
        "keep",
        "",
        "Flatten Reshape Squeeze Unsqueeze ViewShape",
        "Flatten Reshape Squeeze Unsqueeze",
    ),
    _op(
        "rearrange",
        "keep",
        "",
        "ChannelShuffle Flip PixelShuffle PixelUnshuffle Transpose",
        "DepthToSpace SpaceToDepth Transpose",
    ),
    _op("repeat", "keep", "", "Expand Tile", "Expand Tile"),
    _op("slice", "keep", "", "Slice StridedSlice", "Gather Slice"),
    _op("max_pool", "keep", "", "MaxPool2dWithIndex MaxPool3dWithIndex", "MaxPool"),
    _op("nearest", "keep", "", "NearestInterp"),
    _op("split", "split", "", "Split SplitWithNum Unbind Unstack", "Split"),
    _op("relu", "relu", "relu", "Relu", "Relu"),
    _op("relu6", "relu", "relu6", "Relu6"),
    _op("clip", "relu", "clip hardtanh", "Clip Hardtanh", "Clip"),
    _op(
        "hardsigmoid",
        "activation",
        "hardsigmoid",
        "Hardsigmoid",
        "HardSigmoid",
        is_probability=True,
    ),
    _op(
        "hardswish",
        "activation",
        "hardswish",
        "Hardswish",
        "HardSwish",
        flat_outside=(-3.0, math.inf),
    ),
    _op(
        "sigmoid",
        "activation",
        "sigmoid",
        "Sigmoid",
        "Sigmoid",
        flat_outside=(-_FLAT, _FLAT),
        is_probability=True,
    ),
    _op("swish", "activation", "swish silu", "Silu Swish", flat_outside=(-_FLAT, math.inf)),
    _op("leaky_relu", "activation", "leaky_relu", "LeakyRelu", "LeakyRelu"),
    *(
        _op(name, "activation", name, name.capitalize())
        for name in ("celu", "elu", "gelu", "mish", "prelu", "selu", "softplus", "tanh")
    ),
    _op("scale", "activation", "scale", "Scale"),
    _op("add", "add", "add", "Add AddN", "Add", "QuantizedAdd add", "add"),
    _op("subtract", "add", "subtract", "Subtract", "Sub", "subtract", "sub"),
    _op("multiply", "multiply", "multiply", "Multiply", "Mul", "QuantizedMultiply multiply", "mul"),
    # It has no grad node here, since only its layer gets a site: a divisor on a grid can be zero.
    _op("divide", "divide", "divide", "", "Div", "divide", "truediv"),
    _op("concat", "concat", "concat", "Concat", "Concat", "QuantizedConcat concat"),
    _op("avg_pool", "pool", "pool2d pool3d", "Pool2d Pool3d", "AveragePool GlobalAveragePool"),
    _op("mean", "pool", "mean", "Mean", "ReduceMean"),
    _op(
        "matmul",
        "matmul",
        "matmul bmm",
        "Matmul Bmm",
        "Gemm MatMul",
        "QuantizedMatmul matmul",
        "matmul",
    ),
    _op("conv2d", "convolution", "conv2d depthwise_conv2d", "", "Conv ConvTranspose"),
    _op("interpolate", "resample", "linear_interp bilinear_interp bicubic_interp trilinear_interp"),
    _op("softmax", "softmax", "softmax", "", "Softmax"),
)

OPS = {op.name: op for op in _TABLE}
BY_GRAD_NODE = {name: op for op in _TABLE for name in op.grad_nodes}

FLATTENING_GRAD_NODES = ("Hardsigmoid", "LogSoftmax", "Sigmoid", "Softmax", "Tanh")
"""The ops that are all but flat where a model is sure."""

KEEPS_GRID = ("keep", "split")
WITH_OPERANDS = ("add", "multiply", "concat", "matmul")
"""The kinds that take several tensors on grids. Each has a layer in ``paddle_qat.wrappers``."""


def onnx_types(*kinds: str) -> frozenset[str]:
    return frozenset(name for op in _TABLE if op.kind in kinds for name in op.onnx)
