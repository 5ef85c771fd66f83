"""Plain ops for a tensor whose grid was fitted ahead, and is known to have a range.

On a device each op is a launch, so these spend as few as they can.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Union

import paddle
from paddle import Tensor, _C_ops

from .._paddle import autograd, places
from .._paddle.precision import without_auto_cast
from . import plain
from .elementwise import GradientMask, elementwise_for, finite_part, gradient_mask_of, round_to_even
from .reductions import reduce
from .spec import EDGE_TOLERANCE, SMALLEST_UNIT

Limit = Union[Tensor, float]


class Fitted(NamedTuple):
    """Quantization parameters. The limits of a symmetric one are numbers."""

    scale: Tensor
    low: Limit
    high: Limit
    first_edge: Limit
    last_edge: Limit
    """Values between the edges get a gradient."""
    slopes: Tensor | None = None
    """For two learned ends: their gradients, by the sums of all, the low and the inner errors."""


def edges(low: Limit, high: Limit, margin: float) -> tuple[Limit, Limit]:
    return low * EDGE_TOLERANCE - margin, high * EDGE_TOLERANCE + margin


def raw_extremes(x: Tensor) -> tuple[Tensor, Tensor]:
    finite = finite_part(x.detach())
    return finite.min(), finite.max()


def extremes_and_moments(x: Tensor) -> tuple[Tensor, ...]:
    """With the sums of the magnitudes and of the squares."""
    finite = finite_part(x.detach())
    low, high, magnitudes = finite.min(), finite.max(), finite.abs_()
    return low, high, magnitudes.sum(), magnitudes.square().sum()


def largest_magnitude(x: Tensor) -> Tensor:
    finite = finite_part(x.detach())
    if places.is_on_cpu(x):  # Its norms are slow.
        return finite.abs_().max()
    return _C_ops.p_norm(finite, float("inf"), -1, 0.0, False, True)


def quantize(x: Tensor, fitted: Fitted, margin: float | None) -> Tensor:
    ops, (scale, low, high, first, last, _) = elementwise_for(x, None), fitted
    gradient_mask: GradientMask | None
    steps = ops.divide(x.detach(), scale)
    needs_mask = margin is not None and autograd.requiring_grad(x)
    if isinstance(low, float):
        level = ops.round(steps.clip(low, high))
        gradient_mask = functools.partial(_between, steps, first, last)
    elif needs_mask and margin == 0.5 and not places.is_on_cpu(x):
        nearest = round_to_even(steps)
        level = ops.clamp(nearest, low, high)
        gradient_mask = gradient_mask_of(level == nearest)
    else:
        level = ops.round(ops.clamp(steps, low, high))
        gradient_mask = ops.gradient_mask(steps, first, last) if needs_mask else None
    return plain.with_gradients(
        ops.multiply(level, scale), x, gradient_mask if needs_mask else None
    )


def _between(steps: Tensor, first: Limit, last: Limit, x: Tensor) -> Tensor:
    return _C_ops.clip_grad(steps, x, first, last)


def quantize_to_average(x: Tensor, state: Sequence[Tensor], momentum: float, bits: int) -> Tensor:
    """By Paddle's own fused op, which first takes ``x`` into that average of largest magnitudes.

    ``state`` is room for the op's scale, the average's sum and its weight.
    """
    # Its other way of rounding, to even, has one level too many below zero.
    is_test, ties_away = False, 1
    y = _C_ops.fake_quantize_dequantize_moving_average_abs_max(
        x.detach(), *state, momentum, bits, is_test, ties_away
    )[0]
    return plain.straight_through(y, x)


def summed_magnitudes(x: Tensor, axis: int | None) -> Tensor:
    """For each channel of a weight, and never zero."""
    finite = finite_part(x.detach())
    if places.is_on_cpu(x) or axis not in (0, x.ndim - 1):
        sums = reduce(finite.abs_(), axis, "sum")
    else:
        rows = finite.reshape([-1, x.shape[-1]] if axis else [x.shape[0], -1])
        sums = _C_ops.p_norm(rows, 1.0, int(not axis), 0.0, False, False)
    return sums.clip(min=SMALLEST_UNIT)


def quantize_symmetric_learned(
    x: Tensor, fitted: Fitted, axis: int | None, stretch: Tensor, rate: float, masks: bool
) -> Tensor:
    ops, (scale, low, high, first, last, _) = elementwise_for(x, axis), fitted
    steps = ops.divide(x.detach(), scale)
    inside = functools.partial(_between, steps, first, last)

    def stretch_gradient(gradient: Tensor) -> Tensor:
        error = finite_part(ops.round(steps.clip(low, high)) - inside(steps)) * gradient
        return reduce(error, axis, "sum") * (scale * rate)

    y = ops.multiply(ops.round(steps.clip(low, high)), scale)
    return _learning(y, x, stretch, lambda g: (inside(g) if masks else g, stretch_gradient(g)))


def quantize_learned(x: Tensor, fitted: Fitted, stretch: Tensor, masks: bool) -> Tensor:
    ops, (scale, low, high, first, last, slopes) = elementwise_for(x, None), fitted
    steps = ops.divide(x.detach(), scale)
    level = ops.round(ops.clamp(steps, low, high))
    is_not_low = steps >= ops.spread(first)
    is_inside = is_not_low & (steps <= ops.spread(last))
    slope = finite_part(level - gradient_mask_of(is_inside)(steps))

    def gradients(gradient: Tensor) -> tuple[Tensor, Tensor]:
        error, zeros = slope * gradient, paddle.zeros_like(gradient)
        parts = error, _C_ops.where(is_not_low, zeros, error), _C_ops.where(is_inside, error, zeros)
        sums = paddle.stack([part.sum() for part in parts])
        passed = _C_ops.where(is_inside, gradient, zeros) if masks else gradient
        return passed, _C_ops.matmul(slopes.reshape([2, 3]), sums, False, False)  # type: ignore[union-attr]

    return _learning(ops.multiply(level, scale), x, stretch, gradients)


def _learning(
    y: Tensor, x: Tensor, stretch: Tensor, gradients: Callable[[Tensor], tuple[Tensor, Tensor]]
) -> Tensor:
    sources = autograd.requiring_grad(x, stretch)
    if not sources:  # The first run of a recomputed block.
        return y
    input_learns = sources[0] is x

    def backward(gradient: Tensor) -> list[Tensor]:
        passed, rows = gradients(gradient.detach())
        return [*[passed][:input_learns], rows.reshape(stretch.shape).astype(stretch.dtype)]

    return autograd.with_gradients(y, x, sources, functools.partial(without_auto_cast, backward))
