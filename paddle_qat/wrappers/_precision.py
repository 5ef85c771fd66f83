"""Softmax and LayerNorm with every intermediate in a small float format."""

from __future__ import annotations

import math
from typing import Any

import paddle
from paddle import Tensor, nn

from .._checks import check_model, shown
from .._kernels import plain
from .._paddle.compiling import entry_point
from .._paddle.layers import has_own_forward
from .._paddle.structure import first_argument
from .._runtime.passes import Switch
from ..quantizers import FloatGrid
from ._attention import QuantizedMultiHeadAttention, is_stock_attention
from ._base import Wrapper


class Precision(Switch):
    def __init__(self, grid: FloatGrid, sum_grid: FloatGrid | None) -> None:
        self._grid, self._sum_grid = grid, sum_grid

    def _cast(self, x: Tensor) -> Tensor:
        y, inside = self._grid.quantize(plain.detached(x), paddle.ones([]))
        return plain.straight_through(y, x, inside)

    def _sum(self, x: Tensor) -> Tensor:
        """Over the last axis, one term after the other, as an accumulator would."""
        exact = x.sum(-1, keepdim=True)
        if self._sum_grid is None:
            return self._cast(exact)
        if x.shape[-1] < 0:
            raise ValueError("A running sum needs an axis of fixed size: fix it in input_spec.")
        total = paddle.zeros_like(exact)
        for term in plain.detached(x).split(x.shape[-1], axis=-1):
            total = self._sum_grid.cast(total + term)
        return self._cast(plain.straight_through(total, exact))

    def softmax(self, x: Tensor, axis: int) -> Tensor:
        cast, axis = self._cast, axis % x.ndim
        values = cast(x.astype("float32").moveaxis(axis, -1))
        powers = cast(cast(values - plain.detached(values).max(-1, keepdim=True)).exp())
        return cast(powers * cast(1 / self._sum(powers))).moveaxis(-1, axis).astype(x.dtype)

    def layer_norm(self, x: Tensor, norm: nn.LayerNorm) -> Tensor:
        cast, shape = self._cast, norm._normalized_shape
        values = cast(x.astype("float32").flatten(x.ndim - len(shape)))
        count = math.prod(shape)
        centred = cast(values - cast(self._sum(values) / count))
        variance = cast(self._sum(cast(centred.square())) / count)
        # A format that rounds epsilon to zero must not divide by it.
        floor = 2.0**self._grid.exp_min
        y = cast(centred * cast(cast((variance + norm._epsilon).clip(min=floor)).rsqrt()))
        if norm.weight is not None:
            y = cast(y * cast(norm.weight.astype("float32").flatten()))
        if norm.bias is not None:
            y = cast(y + cast(norm.bias.astype("float32").flatten()))
        return y.reshape([0] * (x.ndim - len(shape)) + list(shape)).astype(x.dtype)


class _Reduced(Wrapper):
    _precision: Precision

    @entry_point
    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        if not self._precision.enabled:
            return self._float_forward({}, args, kwargs)
        x = first_argument(args, kwargs)
        if isinstance(self, nn.LayerNorm):
            return self._precision.layer_norm(x, self)
        return self._precision.softmax(x, self._axis)


def reduce_precision(
    model: nn.Layer, grid: FloatGrid, sum_grid: FloatGrid | None = None
) -> nn.Layer:
    """Cast every intermediate of each LayerNorm and softmax in ``model`` to ``grid``.

    That covers ``nn.LayerNorm``, ``nn.Softmax`` and the softmax in ``nn.MultiHeadAttention``. To
    choose some of them, pass a sublayer. The model is changed in place and returned.

    Args:
        grid: An unscaled float format.
        sum_grid: The format of running sums, which are then made term by term. By default they
            are made in float32.

    Examples:
        >>> model = paddle.nn.Sequential(paddle.nn.LayerNorm(4), paddle.nn.Softmax())
        >>> model = reduce_precision(model, FloatGrid.e5m2())
    """
    check_model(model)
    for name, given in (("grid", grid), ("sum_grid", grid if sum_grid is None else sum_grid)):
        if not isinstance(given, FloatGrid) or given.scaled:
            raise TypeError(f"{name} must be an unscaled FloatGrid, got {given!r}.")
    chosen = []
    for name, layer in model.named_sublayers(include_self=True):
        for stock in (nn.LayerNorm, nn.Softmax, nn.MultiHeadAttention):
            if isinstance(layer, stock) and has_own_forward(layer, stock):
                raise ValueError(
                    f"{shown(name)} has a forward of its own, which this would replace. "
                    "Pass the other layers one by one."
                )
            chosen += [layer] if isinstance(layer, stock) else []
    if not chosen:
        raise ValueError(f"This {type(model).__name__} has no LayerNorm, Softmax or attention.")
    for layer in chosen:
        wrapper = QuantizedMultiHeadAttention if is_stock_attention(layer) else _Reduced
        wrapper._wrap(layer)._precision = Precision(grid, sum_grid)
    return model
