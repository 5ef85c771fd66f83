"""Plain ops that reduce a tensor to one value for each channel."""

from __future__ import annotations

import math

import paddle
from paddle import Tensor

from .._paddle.compiling import is_tracing


def reduce(x: Tensor, axis: int | None, operation: str) -> Tensor:
    """The ``"min"``, ``"max"``, ``"sum"`` or ``"mean"`` over all axes but ``axis``."""
    apply = getattr(paddle, operation)
    if is_tracing():  # The sizes may be unknown.
        # The extra axis keeps the list of reduced axes from being empty, which would mean "all".
        axes = [dim for dim in range(x.ndim + 1) if axis is None or dim != axis % x.ndim]
        return apply(x.unsqueeze(-1), axes).reshape([-1])
    if axis is None:
        return apply(x).reshape([1])
    # The CPU takes several times as long over several axes as over one of a matrix.
    shape = x.shape
    axis %= len(shape)
    outer, channels = math.prod(shape[:axis]), shape[axis]
    if outer == 1 or axis < len(shape) - 1:
        x = apply(x.reshape([outer * channels, -1]), 1)
    return x if outer == 1 else apply(x.reshape([outer, channels]), 0)
