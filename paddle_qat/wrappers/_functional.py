"""Functional ops as layers, so that their operands and result can hold quantizers.

They compute in float until the model that holds them is quantized.
"""

from __future__ import annotations

from collections.abc import Sequence

import paddle
from paddle import Tensor, nn


class QuantizedAdd(nn.Layer):
    """``x + y``."""

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y


class QuantizedMultiply(nn.Layer):
    """``x * y``."""

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return x * y


class QuantizedConcat(nn.Layer):
    """``paddle.concat(x, axis)``, with the axis given here or in the call."""

    def __init__(self, axis: int = 0) -> None:
        super().__init__()
        self.axis = axis

    def forward(self, x: Sequence[Tensor], axis: int | None = None) -> Tensor:
        return paddle.concat(x, self.axis if axis is None else axis)


class QuantizedMatmul(nn.Layer):
    """``paddle.matmul`` of two activations."""

    def forward(
        self, x: Tensor, y: Tensor, transpose_x: bool = False, transpose_y: bool = False
    ) -> Tensor:
        return paddle.matmul(x, y, transpose_x, transpose_y)


_OPS = {
    "add": (QuantizedAdd, nn.quant.add, nn.quant.subtract),
    "multiply": (QuantizedMultiply, nn.quant.multiply),
    # Only its result is quantized: a divisor on a grid can be zero.
    "divide": (nn.quant.divide,),
    "concat": (QuantizedConcat, nn.quant.concat),
    "matmul": (QuantizedMatmul, nn.quant.matmul),
}


def functional_op(layer: nn.Layer) -> str | None:
    return next((op for op, classes in _OPS.items() if isinstance(layer, classes)), None)
