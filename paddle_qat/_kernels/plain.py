"""The kernel in plain Paddle ops. It can be traced, and on a device never waits for the host."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import paddle
from paddle import Tensor
from paddle.autograd import PyLayer

from .._compiling import is_tracing
from .spec import EDGE_TOLERANCE, LARGEST, Lattice, Learning, Rounding

NAME = "plain Paddle ops"

_IS_PADDLE_3_0 = paddle.__version__.startswith("3.0")

concatenate = paddle.concat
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


def _mended_round(x: Tensor) -> Tensor:
    """Ties to even, from a ``paddle.round`` that sends them away from zero, as 3.0's does."""
    nearest = x.round()
    return paddle.where((nearest - x).abs() == 0.5, (x * 0.5).round() * 2, nearest)


round_to_even = _mended_round if _IS_PADDLE_3_0 else paddle.round


def _clamp(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    y = paddle.minimum(paddle.maximum(x, low), high)
    return paddle.where(x.isnan(), x, y) if _IS_PADDLE_3_0 else y  # Its maximum drops NaN.


def where(condition: Tensor, chosen: Tensor | float, other: Tensor | float) -> Tensor:
    if isinstance(chosen, (int, float)):
        chosen = paddle.full_like(other, chosen)
    if isinstance(other, (int, float)):
        other = paddle.full_like(chosen, other)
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


def write(state: Tensor, rows: Sequence[Tensor]) -> None:
    with paddle.no_grad():
        paddle.assign(detached(paddle.stack(list(rows)).reshape(state.shape)), state)


def along(values: Tensor, x: Tensor, axis: int | None) -> Tensor:
    """Shape one value per channel so that it broadcasts against ``x``."""
    if axis is None:
        return values.reshape([])
    return values.reshape([-1 if dim == axis % x.ndim else 1 for dim in range(x.ndim)])


def other_axes(x: Tensor, axis: int | None) -> list[int]:
    """The axes that one range spans, once ``x`` has an extra last one."""
    return [dim for dim in range(x.ndim + 1) if axis is None or dim != axis % x.ndim]


def _finite_part(x: Tensor) -> Tensor:
    return where(x.abs() < LARGEST, x, 0.0)


def _reduced(x: Tensor, axis: int | None, reduce: Callable[[Tensor, Any], Tensor]) -> Tensor:
    """A reduction that leaves out what is not finite."""
    # The extra axis keeps the list of reduced axes from being empty, which would mean "all".
    axes, x = other_axes(x, axis), detached(x).unsqueeze(-1)
    # On the CPU, looking at the result is free, and NaN shows in it.
    if not (is_tracing() or _IS_PADDLE_3_0) and x.place.is_cpu_place():
        result = reduce(x, axes)
        if (abs(result.numpy()) < LARGEST / max(x.size, 1)).all():
            return result
    return reduce(_finite_part(x), axes)


def extremes(x: Tensor, axis: int | None) -> tuple[Tensor, Tensor]:
    """The smallest range that holds zero and every finite element."""
    ends = _reduced(x, axis, lambda x, axes: paddle.stack([x.min(axes), x.max(axes)]))
    low, high = ends.reshape([2, -1]).unbind()
    return low.clip(max=0.0), high.clip(min=0.0)


def mean_magnitude(x: Tensor, axis: int | None) -> Tensor:
    return (
        _reduced(x, axis, lambda x, axes: x.abs().astype("float64").mean(axes))
        .reshape([-1])
        .astype("float32")
    )


class _WithGradient(PyLayer):
    """In eager mode this costs no pass forward, where an expression would cost several."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, parameter: Tensor | None, job: Callable[[], Any]) -> Tensor:
        # A result that is among the arguments would count as an in-place op.
        y, ctx.passes, ctx.slopes = job()
        ctx.input_learns = not x.stop_gradient
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        passed = None
        if ctx.input_learns:
            passed = gradient if ctx.passes is None else where(ctx.passes, gradient, 0.0)
        return passed if ctx.slopes is None else (passed, ctx.slopes.gradient(gradient))


class _Slopes(NamedTuple):
    """How each element moves with each row of a parameter."""

    rows: Callable[[], list[Tensor]]
    learning: Learning
    axis: int | None

    def gradient(self, gradient: Tensor) -> Tensor:
        axes = other_axes(gradient, self.axis)
        sums = [(gradient * row).unsqueeze(-1).sum(axes).reshape([-1]) for row in self.rows()]
        parameter = self.learning.parameter
        return (
            (paddle.stack(sums) * self.learning.rate)
            .reshape(parameter.shape)
            .astype(parameter.dtype)
        )

    def zeros_with_gradient(self, x: Tensor) -> Tensor:
        parameter = self.learning.parameter
        rows = self.rows()
        moves = (parameter - detached(parameter)).reshape([len(rows), -1]) * self.learning.rate
        return sum(row * along(moves[index], x, self.axis) for index, row in enumerate(rows))


def _needs_gradient(x: Tensor, parameter: Tensor | None = None) -> bool:
    learns = parameter is not None and not parameter.stop_gradient
    return paddle.is_grad_enabled() and (learns or not x.stop_gradient)


def straight_through(
    y: Tensor, x: Tensor, passes: Tensor | None = None, slopes: _Slopes | None = None
) -> Tensor:
    """The values of ``y`` with the gradient of ``x``, everywhere or where ``passes``."""
    parameter = None if slopes is None else slopes.learning.parameter
    if not _needs_gradient(x, parameter):
        return y
    if not is_tracing():
        return _WithGradient.apply(x, parameter, lambda: (y, passes, slopes))
    carrier = x.clip(-LARGEST, LARGEST)  # Infinity minus itself would be NaN.
    carrier = carrier if passes is None else where(passes, carrier, 0.0)
    y = y + (carrier - detached(carrier))
    return y if slopes is None else y + slopes.zeros_with_gradient(x)


def quantize(
    x: Tensor,
    lattice: Lattice,
    axis: int | None,
    rounding: Rounding,
    learning: Learning | None = None,
) -> Tensor:
    # Without a range, endless limits and a tiny power of two as the scale change no value.
    unranged = lattice.scale == 0
    stand_ins = zip((2.0**-60, -math.inf, math.inf), lattice)
    scale, low, high = (along(where(unranged, new, old), x, axis) for new, old in stand_ins)
    value = detached(x)
    steps = value / scale
    level = _clamp(steps, low, high)
    if rounding.half_steps:
        offset = along(lattice.low - lattice.low.floor(), x, axis)
        level = level - offset
    level = (level + 0.5).floor() if rounding.half_up else round_to_even(level)
    y = (level + offset if rounding.half_steps else level) * scale
    if not _needs_gradient(x, learning and learning.parameter):
        return y
    if rounding.margin is None and learning is None:
        return straight_through(y, x)

    margin = rounding.margin or 0.0
    below, above = steps < low * EDGE_TOLERANCE - margin, steps > high * EDGE_TOLERANCE + margin
    inside = ~(below | above)
    passes = None if rounding.margin is None else inside
    if learning is None:
        return straight_through(y, x, passes)

    def rows() -> list[Tensor]:
        error = y - where(inside, value, 0.0)
        error = where(error == error, error, 0.0)
        if learning.parameter.shape[0] == 1:
            return [error]
        low_share = along(lattice.low / (lattice.low - lattice.high), x, axis)
        low_end = error * (below.astype("float32") + inside.astype("float32") * low_share)
        return [low_end, error - low_end]

    return straight_through(y, x, passes, _Slopes(rows, learning, axis))


def clip(x: Tensor, bound: Tensor, parameter: Tensor, two_sided: bool) -> Tensor:
    """Clip to ``[-bound, bound]`` or ``[0, bound]``; ``parameter`` gets the bound's gradient."""
    value, top = detached(x), bound.reshape([])
    y = _clamp(value, -top if two_sided else paddle.zeros_like(top), top)
    if not _needs_gradient(x, parameter):
        return y
    above, below = value >= top, value <= -top if two_sided else value < 0

    def rows() -> list[Tensor]:
        return [above.astype("float32") - below.astype("float32") * two_sided]

    slopes = None if parameter.stop_gradient else _Slopes(rows, Learning(parameter, 1.0), None)
    return straight_through(y, x, ~(above | below), slopes)


def as_tensor(values: Tensor) -> Tensor:
    return values
