"""The fused CPU kernel: numba loops that work on the tensors' own memory."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from numpy import float32, ndarray
from paddle import Tensor

from .._paddle import autograd
from . import loops, memory, ranges, threads, weights
from .host import *  # noqa: F403  (a backend has the range arithmetic too)
from .memory import state_address  # noqa: F401
from .spec import (
    LARGEST,
    STRAIGHT_THROUGH,
    ChannelGains,
    Clip,
    Learning,
    QParams,
    Rounding,
    WeightChange,
    learned_clip,
)

NAME = "fused (numba)"

_UNRANGED = np.zeros((3, 1), float32)
_SHORTEST_RUN = 32
"""A shorter run of one channel does not vectorise."""


def as_tensor(values: ndarray) -> Tensor:
    return paddle.to_tensor(values, place=paddle.CPUPlace())


def read(state: Tensor) -> ndarray:
    return state.numpy()


def write(state: Tensor, rows: Sequence[ndarray] | ndarray) -> None:
    if state.dtype == paddle.float32 and state.place.is_cpu_place():
        memory.view(state, (len(rows), len(rows[0])))[:] = rows
    else:
        state.set_value(paddle.to_tensor(np.reshape(rows, state.shape)).astype(state.dtype))


def write_columns(states: Sequence[Tensor], values: ndarray) -> None:
    """Each state gets its column of ``values``."""
    addresses = [memory.state_address(state, len(values)) for state in states]
    if None in addresses:
        for state, column in zip(states, values.T):
            write(state, column[:, None])
    else:
        ranges.write_columns(np.array(addresses, np.int64), np.ascontiguousarray(values, float32))


def fingerprint(x: Tensor) -> tuple[int, Any]:
    """Changes whenever the tensor does. Paddle's version counter misses optimizer steps."""
    x, width = memory.contiguous(x), x.element_size()
    size = math.prod(x.shape) * width
    if size % 4:
        return width, x.numpy().tobytes()
    return width, loops.fingerprint(x.data_ptr(), size // 4)


def wider(first: ndarray, second: ndarray) -> ndarray:
    return np.where(abs(first) > abs(second), first, second)


def _range_gradient(learning: Learning, sums: ndarray, qparams: ndarray) -> Tensor:
    (parameter, rate), has_one_rate = learning, isinstance(learning.rate, float)
    shape = parameter.shape[0], qparams.shape[1]
    gradient = memory.blank(shape)
    ranges.write_end_gradients(
        gradient.data_ptr(), shape[0], sums, qparams, rate if has_one_rate else 1.0
    )
    if not has_one_rate:
        memory.view(gradient, shape)[:] *= rate
    return _in_dtype_of(parameter, gradient)


def _in_dtype_of(parameter: Tensor, gradient: Tensor) -> Tensor:
    return gradient if parameter.element_size() == 4 else gradient.astype(parameter.dtype)


class Job:
    """The way of one float32 tensor through the kernel, behind ``clip`` if there is one."""

    _reaches_clip = True
    _gains = np.ones(1, float32)
    _per_input: ndarray | None = None

    def __init__(self, x: Tensor, axis: int | None, clip: Clip | None = None) -> None:
        self.x, self._data, self._shape, self.clip = x, memory.contiguous(x), x.shape, clip
        self._layout = memory.layout_of(self._shape, axis)

    def extremes(self) -> ndarray:
        clip = self.clip
        arguments = self._data.data_ptr(), clip is not None and clip.top is not None
        ends = threads.run(loops.extremes, self._layout, *arguments, merge=wider)
        if clip is not None:
            self._reaches_clip = ranges.clip_ends(
                ends, clip.bottom, clip.top or math.inf, clip.edge
            )
        return ends

    def extremes_within(self, low: float, high: float) -> ndarray:
        return self.extremes().clip(low, high)

    def extremes_with_pairs(self, distance: int) -> ndarray:
        """Those of each channel's elements, and of the sums of those that lie so far apart."""
        return weights.extremes_with_pairs(self._data.data_ptr(), distance, self._layout)

    def input(self) -> Tensor:
        return self._data.detach()

    def input_array(self) -> ndarray:
        values = self._data.numpy()
        return values if self.clip is None else self.clip.of(values)

    def mean_magnitude(self) -> ndarray:
        assert self.clip is None
        layout = self._layout
        sums = threads.run(loops.magnitude_sums, layout, self._data.data_ptr(), merge=np.add)
        return ranges.means(sums, layout[0] * layout[2])

    def typical_magnitude(self, low: float = -math.inf, high: float = math.inf) -> float:
        if self.clip is not None:
            low, high = max(low, self.clip.bottom), min(high, self.clip.top or math.inf)
        arguments = self._data.data_ptr(), low, high, self._gains
        sums = threads.run(loops.magnitude_moments, self._layout, *arguments, merge=np.add)
        first, second = sums.tolist()
        return second / first if 0 < second < first * LARGEST else 0.0

    def quantize(self, qparams: ndarray, rounding: Rounding, learning: Learning | None) -> Tensor:
        x, clip, margin = self.x, self.clip, rounding.margin
        is_usual = not (rounding.half_up or rounding.half_steps) and ranges.is_ranged(qparams)
        self._how = qparams, None if is_usual else rounding.half_up, margin, clip and clip.numbers
        self._version = x.inplace_version
        sources = autograd.requiring_grad(
            x, learning and learning.parameter, clip and clip.parameter
        )
        if not sources:
            return self.values()
        if sources[-1] is not x:
            return self._with_parameters(sources, learning)
        if margin is None and clip is None:
            return autograd.with_gradient_of(self.values(), x)
        y, blocked = self._values_and_mask()
        if blocked is None:
            return autograd.with_gradient_of(y, x)
        return autograd.with_gradients(y, x, sources, functools.partial(_mask_gradient, blocked))

    def hardswish(self, steps: int) -> Tensor:
        """``x`` times its hardsigmoid, which is rounded to so many steps."""
        x, y = self.x, memory.blank(self._shape)
        self._version = x.inplace_version
        threads.run(loops.hardswish, self._layout, self._address(), y.data_ptr(), steps)
        if not autograd.requiring_grad(x):
            return y
        backward = functools.partial(self._hardswish_gradient, steps)
        return autograd.with_gradients(y, x, [x], backward, curved_op="hardswish")

    def _hardswish_gradient(self, steps: int, gradient: Tensor) -> list[Tensor]:
        gradient, passed = _as_float32(gradient), memory.blank(self._shape)
        addresses = self._address(), gradient.data_ptr(), passed.data_ptr()
        threads.run(loops.hardswish_gradient, self._layout, *addresses, steps)
        return [passed]

    def _with_parameters(self, sources: list[Tensor], learning: Learning | None) -> Tensor:
        x, bound = self.x, self.clip and self.clip.parameter
        self._input_learns = sources[0] is x
        self._learning = None if learning is None or learning.parameter.stop_gradient else learning
        self._bound = bound if sources[-1] is bound else None
        if self._reaches_clip or self._learning is not None:
            return autograd.with_gradients(self.values(), x, sources, self._split_gradient)
        y, blocked = self._values_and_mask()  # The extremes say nothing of NaN.
        if blocked is not None:
            return autograd.with_gradients(y, x, sources, self._split_gradient)
        backward = functools.partial(_whole_gradient, self._input_learns, bound)
        return autograd.with_gradients(y, x, sources, backward)

    def _values_and_mask(self) -> tuple[Tensor, ndarray | None]:
        """The mask marks the elements that get no gradient, if there are any."""
        y, blocked = memory.blank(self._shape), np.empty(math.prod(self._layout), np.uint8)
        arguments = self._data.data_ptr(), y.data_ptr(), blocked, self._per_input, *self._how
        blocks_any = threads.run(loops.quantize, self._layout, *arguments, merge=operator.or_)
        return y, blocked if blocks_any else None

    def values(self) -> Tensor:
        """What ``quantize`` gave, without a gradient."""
        y = memory.blank(self._shape)
        arguments = self._address(), y.data_ptr(), None, self._per_input, *self._how
        threads.run(loops.quantize, self._layout, *arguments)
        return y

    def _address(self) -> int:
        data = self._data
        is_intact = data.inplace_version == self._version or data is not self.x
        if not (is_intact and data._is_initialized() and data.shape == self._shape):
            raise RuntimeError(
                f"A tensor of shape {list(self._shape)} was changed in place after it was "
                "quantized, and backward needs it. Use the op's out-of-place form, or a clone."
            )
        return data.data_ptr()

    def _split_gradient(self, gradient: Tensor) -> list[Tensor]:
        gradient, learning = _as_float32(gradient), self._learning
        margin = self._how[2]
        gradients = [memory.blank(self._shape)] if self._input_learns else []
        passed = gradients[0].data_ptr() if gradients else None
        needs_steps = learning is not None or margin is not None or None
        arguments = self._address(), gradient.data_ptr(), passed, needs_steps, self._per_input
        sums = threads.run(loops.split_gradient, self._layout, *arguments, *self._how, merge=np.add)
        if learning is not None:
            gradients.append(self._range_gradient(learning, sums))
        if self._bound is not None:
            total = memory.blank([1])
            ranges.write_bound_gradient(total.data_ptr(), sums)
            gradients.append(_in_dtype_of(self._bound, total))
        return gradients

    def _range_gradient(self, learning: Learning, sums: ndarray) -> Tensor:
        return _range_gradient(learning, sums, self._how[0])


class GainedJob(Job):
    """To its range it is one tensor, which is scaled. To the loops, each channel has a grid."""

    def __init__(self, x: Tensor, channels: ChannelGains, clip: Clip | None = None) -> None:
        super().__init__(x, channels.axis, clip)
        _, self._gains, self._offsets = channels
        outer, count, inner = self._layout
        if 1 < inner < _SHORTEST_RUN:  # Each position then counts as a channel.
            self._layout = outer, count * inner, 1
            self._gains = self._gains.repeat(inner)
            self._offsets = None if self._offsets is None else self._offsets.repeat(inner)

    def extremes(self) -> ndarray:
        return self.extremes_within(-math.inf, math.inf)

    def extremes_within(self, low: float, high: float) -> ndarray:
        return ranges.scaled_extremes(super().extremes(), low, high, self._gains)

    def input_array(self) -> ndarray:
        return super().input_array().reshape(self._layout) * self._gains[:, None]

    def quantize(self, qparams: ndarray, rounding: Rounding, learning: Learning | None) -> Tensor:
        self._qparams = qparams
        own = ranges.for_each_channel(qparams, self._gains, self._offsets)
        return super().quantize(own, rounding, learning)

    def _range_gradient(self, learning: Learning, sums: ndarray) -> Tensor:
        return _range_gradient(learning, (sums / self._gains).sum(1, keepdims=True), self._qparams)


class WeightJob(Job):
    """To its range and the loops it is the changed weight. Its gradient is that of the weight."""

    def __init__(self, x: Tensor, axis: int | None, change: WeightChange) -> None:
        super().__init__(x, axis)
        offset, factors, self._per_input = change
        if offset is not None or factors is not None:
            weight, self._data, rows = self._data, memory.blank(self._shape), self._shape[0]
            addresses = (
                each if each is None else each.data_ptr() for each in (weight, offset, self._data)
            )
            weights.change(*addresses, factors, rows, math.prod(self._shape) // rows)


def job_for(x: Tensor, axis: int | None, clip: Clip | None, change: Any) -> Job:
    if isinstance(change, ChannelGains):
        return GainedJob(x, change, clip)
    return Job(x, axis, clip) if change is None else WeightJob(x, axis, change)


def mean_shifts(weight: Tensor, rounded: Tensor, state: Sequence[Tensor]) -> Tensor | None:
    """``state`` is that of an ``InputMean``. ``None`` if the loop cannot read it."""
    rows, groups = weight.shape[0], state[0].shape[0]
    columns = math.prod(weight.shape) // rows
    addresses = [*map(memory.state_address, state, (groups * columns, 1, groups * columns))]
    if None in addresses:
        return None
    exact, shifts = memory.contiguous(weight), memory.blank([rows])
    tensors = exact.data_ptr(), rounded.data_ptr(), shifts.data_ptr()
    weights.mean_shifts(*tensors, *addresses, rows, columns, groups)
    return shifts


def _whole_gradient(input_learns: bool, bound: Tensor, gradient: Tensor) -> list[Tensor]:
    zero = paddle._C_ops.full_like(bound, 0.0, bound.dtype, bound.place)
    return [gradient, zero] if input_learns else [zero]


def _mask_gradient(blocked: ndarray, gradient: Tensor) -> list[Tensor]:
    gradient = _as_float32(gradient)
    passed = memory.blank(gradient.shape)
    addresses = gradient.data_ptr(), passed.data_ptr()
    threads.run(loops.mask_gradient, (1, 1, blocked.size), *addresses, blocked)
    return [passed]


def _as_float32(gradient: Tensor) -> Tensor:
    return memory.contiguous(
        gradient if gradient.element_size() == 4 else gradient.astype("float32")
    )


def extremes(x: Tensor, axis: int | None) -> ndarray:
    return Job(x, axis).extremes()


def mean_magnitude(x: Tensor, axis: int | None) -> ndarray:
    return Job(x, axis).mean_magnitude()


def typical_magnitude(x: Tensor) -> ndarray:
    return np.full(1, Job(x, None).typical_magnitude(), float32)


def quantize(
    x: Tensor,
    qparams: QParams,
    axis: int | None,
    rounding: Rounding,
    learning: Learning | None = None,
) -> Tensor:
    return Job(x, axis).quantize(np.array(qparams, float32), rounding, learning)


def clip(x: Tensor, bound: ndarray, parameter: Tensor, two_sided: bool) -> Tensor:
    return apply_clip(x, learned_clip(bound.item(), parameter, two_sided))


def apply_clip(x: Tensor, clip: Clip) -> Tensor:
    return Job(x, None, clip).quantize(_UNRANGED, STRAIGHT_THROUGH, None)
