"""Functional ops as layers, so that their operands and result can hold quantizers.

They compute in float until the model that holds them is quantized.
"""

from __future__ import annotations

from collections.abc import Sequence

import paddle
from paddle import Tensor, nn

from .._config.ops import OPS


class QuantizedAdd(nn.Layer):
    """``x + y``.

    Examples:
        >>> layer = paddle_qat.quantize(QuantizedAdd())
        >>> x = paddle.ones([1, 1])
        >>> layer(x, x).round().tolist()
        [[2.0]]
    """

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y


class QuantizedMultiply(nn.Layer):
    """``x * y``.

    Examples:
        >>> layer = paddle_qat.quantize(QuantizedMultiply())
        >>> x = paddle.ones([1, 1])
        >>> layer(x, x).round().tolist()
        [[1.0]]
    """

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return x * y


class QuantizedConcat(nn.Layer):
    """``paddle.concat(x, axis)``, with the axis given here or in the call.

    Examples:
        >>> layer = paddle_qat.quantize(QuantizedConcat(axis=1))
        >>> x = paddle.ones([1, 1])
        >>> layer([x, x]).round().tolist()
        [[1.0, 1.0]]
    """

    def __init__(self, axis: int = 0) -> None:
        super().__init__()
        self.axis = axis

    def forward(self, x: Sequence[Tensor], axis: int | None = None) -> Tensor:
        return paddle.concat(x, self.axis if axis is None else axis)


class QuantizedMatmul(nn.Layer):
    """``paddle.matmul`` of two activations.

    Examples:
        >>> layer = paddle_qat.quantize(QuantizedMatmul())
        >>> x = paddle.ones([1, 1])
        >>> layer(x, x).round().tolist()
        [[1.0]]
    """

    def forward(
        self, x: Tensor, y: Tensor, transpose_x: bool = False, transpose_y: bool = False
    ) -> Tensor:
        return paddle.matmul(x, y, transpose_x, transpose_y)


_KINDS = {
    globals().get(name) or getattr(nn.quant, name): op.kind
    for op in OPS.values()
    for name in op.layers
}


def functional_op(layer: nn.Layer) -> str | None:
    """The kind of op that the layer stands for, if it does."""
    return next((kind for cls, kind in _KINDS.items() if isinstance(layer, cls)), None)
