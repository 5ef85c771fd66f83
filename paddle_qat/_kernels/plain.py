"""The kernel in plain Paddle ops. It can be traced, and never copies to the host."""

from __future__ import annotations

from collections.abc import Sequence

import paddle
from paddle import Tensor

from .spec import EDGE_TOLERANCE, LARGEST, Lattice, Learning, Rounding

NAME = "plain Paddle ops"

exp = paddle.exp
floor = paddle.floor
maximum = paddle.maximum
minimum = paddle.minimum
full_like = paddle.full_like


def constant(value: float) -> Tensor:
    return paddle.full([1], value, "float32")


def at_least(x: Tensor, bound: float) -> Tensor:
    return paddle.clip(x, min=bound)


def divide(x: Tensor, divisor: float) -> Tensor:
    # ``x / number`` multiplies by the reciprocal, which differs in the last place.
    return x / paddle.full_like(x, divisor)


def where(condition: Tensor, chosen: Tensor | float, other: Tensor | float) -> Tensor:
    if isinstance(chosen, int | float):
        chosen = paddle.full_like(other, chosen)
    if isinstance(other, int | float):
        other = paddle.full_like(chosen, other)
    return paddle.where(condition, chosen, other)


def read(state: Tensor) -> Tensor:
    return state.detach()


def write(state: Tensor, rows: Sequence[Tensor]) -> None:
    with paddle.no_grad():
        paddle.assign(paddle.stack(list(rows)).reshape(state.shape).detach(), state)


def along(values: Tensor, x: Tensor, axis: int | None) -> Tensor:
    """Shape one value per channel so that it broadcasts against ``x``."""
    if axis is None:
        return values.reshape([])
    return values.reshape([-1 if dim == axis % x.ndim else 1 for dim in range(x.ndim)])


def other_axes(x: Tensor, axis: int | None) -> list[int]:
    """The axes that one range spans, once ``x`` has an extra last one."""
    return [dim for dim in range(x.ndim + 1) if axis is None or dim != axis % x.ndim]


def _finite_part(x: Tensor) -> Tensor:
    # The extra axis keeps the list of reduced axes from being empty, which would mean "all".
    x = x.detach().unsqueeze(-1)
    return where(x.abs() < LARGEST, x, 0.0)


def extremes(x: Tensor, axis: int | None) -> tuple[Tensor, Tensor]:
    """The smallest range that holds zero and every finite element."""
    x, axes = _finite_part(x), other_axes(x, axis)
    return x.min(axes).reshape([-1]).clip(max=0.0), x.max(axes).reshape([-1]).clip(min=0.0)


def mean_magnitude(x: Tensor, axis: int | None) -> Tensor:
    x, axes = _finite_part(x), other_axes(x, axis)
    return x.abs().astype("float64").mean(axes).reshape([-1]).astype("float32")


def _zero_with_gradient(x: Tensor) -> Tensor:
    return x - x.detach()


def quantize(
    x: Tensor,
    lattice: Lattice,
    axis: int | None,
    rounding: Rounding,
    learning: Learning | None = None,
) -> Tensor:
    scale, low, high = (along(part, x, axis) for part in lattice)
    unranged = scale == 0
    value = x.detach()
    steps = value / where(unranged, 1.0, scale)
    level = paddle.minimum(paddle.maximum(steps, low), high)
    if rounding.half_steps:
        level = level - (low - low.floor())
    level = (level + 0.5).floor() if rounding.half_up else level.round()
    if rounding.half_steps:
        level = level + (low - low.floor())
    y = paddle.where(unranged.expand_as(value), value, level * scale)
    if (x.stop_gradient and learning is None) or not paddle.is_grad_enabled():
        return y

    if rounding.margin is None and learning is None:
        return straight_through(y, x)
    margin = rounding.margin or 0.0
    below = steps < where(unranged, -LARGEST, low * EDGE_TOLERANCE - margin)
    above = steps > where(unranged, LARGEST, high * EDGE_TOLERANCE + margin)
    outside = below | above
    result = straight_through(y, x, None if rounding.margin is None else ~outside)
    if learning is None:
        return result

    moves = _zero_with_gradient(learning.parameter) * learning.rate
    low_move, high_move = along(moves[0], x, axis), along(moves[-1], x, axis)
    low_share = -low / (high - low)
    error = where(outside | ~value.isfinite(), 0.0, y - value)
    clipped = where(unranged.expand_as(y), 0.0, y)
    return (
        result
        + (where(below, clipped, 0.0) + error * low_share) * low_move
        + (where(above, clipped, 0.0) + error * (1 - low_share)) * high_move
    )


def straight_through(y: Tensor, x: Tensor, passes: Tensor | None = None) -> Tensor:
    """The values of ``y`` with the gradient of ``x``, everywhere or where ``passes``."""
    if x.stop_gradient or not paddle.is_grad_enabled():
        return y
    carrier = x.clip(-LARGEST, LARGEST)  # Infinity minus itself would be NaN.
    return y + _zero_with_gradient(carrier if passes is None else where(passes, carrier, 0.0))


def clip(x: Tensor, bound: Tensor, parameter: Tensor, two_sided: bool) -> Tensor:
    """Clip to ``[-bound, bound]`` or ``[0, bound]``; ``parameter`` gets the bound's gradient."""
    top = (bound + _zero_with_gradient(parameter)).reshape([]).expand_as(x)
    y = paddle.where(x >= top, top, x)
    return paddle.where(x <= -top, -top, y) if two_sided else where(x < 0, 0.0, y)


def as_tensor(values: Tensor) -> Tensor:
    return values
