"""The kernel in plain Paddle ops. It can be traced, and on a device never waits for the host."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import paddle
from paddle import Tensor

from .._paddle import autograd
from .._paddle.compiling import is_tracing
from .._paddle.precision import without_auto_cast
from .elementwise import (
    Elementwise,
    GradientMask,
    along,
    elementwise_for,
    finite_part,
    gradient_mask_of,
    round_to_even,  # noqa: F401
)
from .reductions import reduce
from .spec import EDGE_TOLERANCE, LARGEST, Learning, QParams, Rounding

NAME = "plain Paddle ops"

concatenate = paddle.concat
exp = paddle.exp
floor = paddle.floor
maximum = paddle.maximum
minimum = paddle.minimum
stack = paddle.stack

_CONSTANTS: dict[tuple[float, int, str], Tensor] = {}
_MOST_CONSTANTS = 1024


def constant(value: float) -> Tensor:
    return paddle.full([1], value, "float32")


def full_like(x: Tensor, value: float) -> Tensor:
    """In eager mode a row of float32 is made once, so nobody may write to it."""
    shape = x.shape
    if is_tracing() or len(shape) != 1 or shape[0] > 4096 or x.element_size() != 4:
        return paddle.full_like(x, value)
    key = value, shape[0], str(x.place)
    if key not in _CONSTANTS:
        if len(_CONSTANTS) == _MOST_CONSTANTS:
            _CONSTANTS.clear()
        _CONSTANTS[key] = paddle.full_like(x, value, "float32")
    return _CONSTANTS[key]


def at_least(x: Tensor, bound: float) -> Tensor:
    return paddle.clip(x, min=bound)


def divide(x: Tensor, divisor: float) -> Tensor:
    # ``x / number`` multiplies by the reciprocal, which differs in the last place.
    return x / full_like(x, divisor)


def where(condition: Tensor, chosen: Tensor | float, other: Tensor | float) -> Tensor:
    if isinstance(chosen, (int, float)):
        chosen = full_like(other, chosen)
    if isinstance(other, (int, float)):
        other = full_like(chosen, other)
    if condition.shape == chosen.shape == other.shape:  # Paddle's own checks take longer than it.
        return paddle._C_ops.where(condition, chosen, other)
    return paddle.where(condition, chosen, other)


def detached(x: Tensor) -> Tensor:
    """In a traced program ``x.detach()`` shares memory that Paddle then feels free to overwrite."""
    if not is_tracing():
        return x.detach()
    copy = paddle.assign(x)
    copy.stop_gradient = True
    return copy


def read(state: Tensor) -> Tensor:
    if not is_tracing():
        return state.detach()
    # Paddle merges equal reads even across a write between them, so read what was written.
    block = paddle.pir.get_current_insertion_point().block()
    writes = [
        op
        for op in state.all_used_ops()
        if op.name() == "pd_op.assign_out_" and op.get_parent_block() == block
    ]
    return detached(max(writes, key=lambda op: op.id()).operand_source(0) if writes else state)


def write(state: Tensor, rows: Sequence[Tensor] | Tensor) -> None:
    with paddle.no_grad():
        stacked = paddle.stack(list(rows)) if isinstance(rows, Sequence) else rows
        paddle.assign(detached(stacked.reshape(state.shape)), state)


def columns(states: list[Tensor]) -> Tensor:
    """Side by side, without the checks that ``paddle.concat`` makes of each."""
    return paddle._C_ops.concat(states, 1)


def write_columns(states: Sequence[Tensor], values: Tensor) -> None:
    """Each state gets its column of ``values``."""
    with paddle.no_grad():
        for state, column in zip(states, values.T.reshape([-1, 1]).split(len(states))):
            paddle._C_ops.assign_out_(column, state)


def as_tensor(values: Tensor) -> Tensor:
    return values


def extremes(x: Tensor, axis: int | None) -> tuple[Tensor, Tensor]:
    """The smallest range that holds zero and every finite element."""
    finite = finite_part(detached(x))
    return reduce(finite, axis, "min").clip(max=0.0), reduce(finite, axis, "max").clip(min=0.0)


def mean_magnitude(x: Tensor, axis: int | None) -> Tensor:
    magnitudes = finite_part(detached(x)).abs().astype("float64")
    return reduce(magnitudes, axis, "mean").astype("float32")


class _Slopes(NamedTuple):
    """How the elements move with each row of a parameter, in units of that row's rate."""

    parts: Callable[[Tensor], list[Tensor]]
    """For each row, a tensor times the elements' slopes."""
    parameter: Tensor
    rate: Tensor | float
    axis: int | None

    def gradient(self, gradient: Tensor) -> Tensor:
        sums = [reduce(part, self.axis, "sum") for part in self.parts(gradient)]
        rows = (sums[0] if len(sums) == 1 else paddle.stack(sums)) * self.rate
        return rows.reshape(self.parameter.shape).astype(self.parameter.dtype)

    def zeros_with_gradient(self, x: Tensor) -> Tensor:
        rows = self.parts(paddle.ones_like(x))
        moves = (self.parameter - detached(self.parameter)).reshape([len(rows), -1]) * self.rate
        return sum(row * along(moves[index], x, self.axis) for index, row in enumerate(rows))


def straight_through(y: Tensor, x: Tensor, passes: Tensor | None = None) -> Tensor:
    """The values of ``y`` with the gradient of ``x``, everywhere or where ``passes``."""
    return with_gradients(y, x, None if passes is None else gradient_mask_of(passes), None)


def with_gradients(
    y: Tensor, x: Tensor, gradient_mask: GradientMask | None, slopes: _Slopes | None = None
) -> Tensor:
    sources = autograd.requiring_grad(x, slopes and slopes.parameter)
    if not sources:
        return y
    if is_tracing() or not autograd.is_as_assumed():
        carrier = x.clip(-LARGEST, LARGEST)  # Infinity minus itself would be NaN.
        carrier = carrier if gradient_mask is None else gradient_mask(carrier)
        y = y + (carrier - detached(carrier))
        return y if slopes is None else y + slopes.zeros_with_gradient(x)
    if gradient_mask is None and slopes is None:
        return autograd.with_gradient_of(y, x)
    input_learns = sources[0] is x

    def backward(gradient: Tensor) -> list[Tensor]:
        gradient = gradient.detach()
        passed = (
            [gradient if gradient_mask is None else gradient_mask(gradient)] if input_learns else []
        )
        return passed if slopes is None else [*passed, slopes.gradient(gradient)]

    return autograd.with_gradients(y, x, sources, functools.partial(without_auto_cast, backward))


def _level(
    ops: Elementwise, steps: Tensor, qparams: QParams, rounding: Rounding, offset: Tensor | None
) -> Tensor:
    level = ops.clamp(steps, qparams.low, qparams.high)
    level = level if offset is None else level - ops.spread(offset)
    level = (level + 0.5).floor() if rounding.half_up else ops.round(level)
    return level if offset is None else level + ops.spread(offset)


def quantize(
    x: Tensor,
    qparams: QParams,
    axis: int | None,
    rounding: Rounding,
    learning: Learning | None = None,
) -> Tensor:
    # Without a range, endless limits and a tiny power of two as the scale change no value.
    is_ranged, ops = qparams.scale > full_like(qparams.scale, 0.0), elementwise_for(x, axis)
    stand_ins = qparams.scale + 2.0**-60, -math.inf, math.inf
    scale, low, high = used = QParams(
        *(where(is_ranged, *pair) for pair in zip(qparams, stand_ins))
    )
    offset = qparams.low - qparams.low.floor() if rounding.half_steps else None
    steps = ops.divide(detached(x), scale)
    y = ops.multiply(_level(ops, steps, used, rounding, offset), scale)
    learning = learning if learning and autograd.requiring_grad(learning.parameter) else None
    if learning is None and (rounding.margin is None or not autograd.requiring_grad(x)):
        return straight_through(y, x)

    margin = rounding.margin or 0.0
    edges = low.scale(EDGE_TOLERANCE, -margin), high.scale(EDGE_TOLERANCE, margin)
    if learning is None:
        return with_gradients(y, x, ops.gradient_mask(steps, *edges), None)
    inside, has_two_ends = ops.gradient_mask(steps, *edges), learning.parameter.shape[0] == 2

    def parts(gradient: Tensor) -> list[Tensor]:
        # Only ``steps`` is kept until backward: the user may have changed ``x`` or ``y`` by then.
        error = finite_part(_level(ops, steps, used, rounding, offset) - inside(steps)) * gradient
        if not has_two_ends:
            return [error]
        low_share = qparams.low / (qparams.low - qparams.high)
        below = error - ops.gradient_mask(steps, edges[0], None)(error)
        low_end = below + ops.multiply(inside(error), low_share)
        return [low_end, error - low_end]

    slopes = _Slopes(parts, learning.parameter, qparams.scale * learning.rate, axis)
    return with_gradients(y, x, None if rounding.margin is None else inside, slopes)


def largest(x: Tensor, axis: int | None) -> Tensor:
    return reduce(finite_part(x).abs_(), axis, "max")


def typical_magnitude(x: Tensor) -> Tensor:
    """The sum of the squares over that of the magnitudes."""
    magnitudes = finite_part(detached(x)).abs()
    ratio = (magnitudes.square().sum() / magnitudes.sum()).reshape([1])
    return where(ratio < LARGEST, ratio, 0.0)


def quantize_to_largest(x: Tensor, bound: Tensor, axis: int | None, last: float) -> Tensor:
    """``quantize`` to ``-last..last`` over ``bound``, in eager mode and fewer ops.

    The bound holds all of ``x``, and every element gets its gradient.
    """
    value, ops = x.detach(), elementwise_for(x, axis)
    scale = divide(bound, last)
    # Without a range there are only zeros and what is not finite, and this scale keeps those.
    scales = ops.spread(where(scale > full_like(scale, 0.0), scale, 2.0**127))
    level = ops.round((value / scales).clip_(-last, last))
    return straight_through(paddle._C_ops.multiply_(level, scales), x)


def clip(x: Tensor, bound: Tensor, parameter: Tensor, two_sided: bool) -> Tensor:
    """Clip to ``[-bound, bound]`` or ``[0, bound]``; ``parameter`` gets the bound's gradient."""
    value, ops, zero = detached(x), elementwise_for(x, None), full_like(bound, 0.0)
    y = ops.clamp(value, -bound if two_sided else zero, bound)
    if not autograd.requiring_grad(x, parameter):
        return y
    within = bound * (1 - 2.0**-24)  # The next float32 below.
    value = ops.kept(value)
    inside = ops.gradient_mask(value, -within if two_sided else zero, within)
    above = ops.gradient_mask(value, bound, None)
    below = ops.gradient_mask(value, None, -bound) if two_sided else None

    def parts(gradient: Tensor) -> list[Tensor]:
        return [above(gradient) if below is None else above(gradient) - below(gradient)]

    slopes = None if parameter.stop_gradient else _Slopes(parts, parameter, 1.0, None)
    return with_gradients(y, x, inside, slopes)
