"""Plain ops between a tensor and one value for each of its channels, in each place's quickest way.

Broadcasting is free on a device, and costs several passes' time on the CPU. The results are equal.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import paddle
from paddle import Tensor, _C_ops

from .._paddle import places
from .._paddle.compiling import is_tracing
from .spec import LARGEST

_IS_PADDLE_3_0 = paddle.__version__.startswith("3.0")

GradientMask = Callable[[Tensor], Tensor]
"""Keeps a tensor's elements at some places, and makes the others zero."""


def _mended_round(x: Tensor) -> Tensor:
    """Ties to even, from a ``paddle.round`` that sends them away from zero, as 3.0's does."""
    nearest = x.round()
    return paddle.where((nearest - x).abs() == 0.5, (x * 0.5).round() * 2, nearest)


round_to_even = _mended_round if _IS_PADDLE_3_0 else paddle.round


def _channel_shape(rank: int, axis: int | None) -> list[int]:
    return [] if axis is None else [-1 if dim == axis % rank else 1 for dim in range(rank)]


def along(values: Tensor, x: Tensor, axis: int | None) -> Tensor:
    """Shape one value per channel so that it broadcasts against ``x``."""
    return values.reshape(_channel_shape(x.ndim, axis))


def gradient_mask_of(mask: Tensor) -> GradientMask:
    return lambda x: paddle.where(mask, x, paddle.zeros_like(x))


def finite_part(x: Tensor) -> Tensor:
    """``x`` with zero for NaN and for magnitudes that count as infinite."""
    if is_tracing():
        return gradient_mask_of(x.abs() < LARGEST)(x)
    bound = LARGEST * (1 - 2.0**-24)
    return _C_ops.clip_grad(x, x, -bound, bound)  # One op for the comparisons and the choice.


class Elementwise:
    """For tensors of the shape of ``x``, outside autograd. Arguments named ``own`` are used up."""

    def __init__(self, x: Tensor, axis: int | None) -> None:
        self._channel_shape = _channel_shape(x.ndim, axis)

    def spread(self, values: Tensor) -> Tensor:
        return values.reshape(self._channel_shape)

    def divide(self, x: Tensor, divisors: Tensor) -> Tensor:
        return x / self.spread(divisors)

    def multiply(self, own: Tensor, factors: Tensor) -> Tensor:
        return own * self.spread(factors)

    def round(self, own: Tensor) -> Tensor:
        return round_to_even(own)

    def clamp(self, x: Tensor, low: Tensor, high: Tensor) -> Tensor:
        y = paddle.minimum(paddle.maximum(x, self.spread(low)), self.spread(high))
        return paddle.where(x.isnan(), x, y) if _IS_PADDLE_3_0 else y  # Its maximum drops NaN.

    def gradient_mask(self, x: Tensor, low: Tensor | None, high: Tensor | None) -> GradientMask:
        """Where ``x`` is between the ends or on them. NaN is nowhere."""
        if low is None or high is None:
            return gradient_mask_of(
                x <= self.spread(high) if low is None else x >= self.spread(low)
            )
        return gradient_mask_of((x >= self.spread(low)) & (x <= self.spread(high)))

    def kept(self, x: Tensor) -> Tensor:
        """``x`` for a gradient mask, safe from what the user does to it later."""
        return x


class _OnCpu(Elementwise):
    def __init__(self, x: Tensor, axis: int | None) -> None:
        super().__init__(x, axis)
        self._shape = x.shape

    def spread(self, values: Tensor) -> Tensor:
        return _C_ops.expand(super().spread(values), self._shape)

    def multiply(self, own: Tensor, factors: Tensor) -> Tensor:
        return _C_ops.multiply_(own, self.spread(factors))

    def round(self, own: Tensor) -> Tensor:
        return round_to_even(own) if _IS_PADDLE_3_0 else own.round_()


class _OnCpuPerTensor(_OnCpu):
    """These ops take a tensor as a number, for which a device would make the host wait."""

    def multiply(self, own: Tensor, factors: Tensor) -> Tensor:
        return _C_ops.scale_(own, factors, 0.0, True)

    def clamp(self, x: Tensor, low: Tensor, high: Tensor) -> Tensor:
        return _C_ops.clip(x, low, high)

    def gradient_mask(self, x: Tensor, low: Tensor | None, high: Tensor | None) -> GradientMask:
        if not _clip_keeps_ends():
            return super().gradient_mask(x, low, high)
        ends = -math.inf if low is None else low, math.inf if high is None else high
        return lambda other: _C_ops.clip_grad(x, other, *ends)

    def kept(self, x: Tensor) -> Tensor:
        return x.clone()


@functools.cache
def _clip_keeps_ends() -> bool:
    """Whether the ends of Paddle's clip get a gradient. In 3.0 they do not."""
    one = paddle.to_tensor([1.0], "float32", paddle.CPUPlace())
    return bool(_C_ops.clip_grad(one, one, 1.0, 1.0).item())


def elementwise_for(x: Tensor, axis: int | None) -> Elementwise:
    if is_tracing() or not places.is_on_cpu(x):
        return Elementwise(x, axis)
    return _OnCpuPerTensor(x, axis) if axis is None else _OnCpu(x, axis)
