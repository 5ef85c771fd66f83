"""The integer grid that a Paddle quanter or observer stands for.

Paddle takes ``scales()`` for the clipping bound. Some quanters return the step instead, as
PaddleSlim's LSQ+ and its asymmetric observers do. So a quanter is asked to round some values, and
an observer's answer is held against values that it saw.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import paddle
from numpy import ndarray
from paddle import Tensor

from .._paddle.structure import as_array
from ._layouts import Groups

_PROBE_SIZE, _PROBES_PER_CHANNEL = 4096, 256


class Declared(NamedTuple):
    """What the quanter's methods say. ``scale`` and ``zero_point`` have a row for each range."""

    scale: ndarray
    zero_point: ndarray
    bits: int
    axis: int | None
    layout: Groups | None
    is_trained: bool

    @property
    def top(self) -> int:
        return max(2 ** (self.bits - 1) - 1, 1)

    def rows(self, x: Tensor) -> ndarray:
        values = as_array((x if self.layout is None else self.layout.arrange(x)).astype("float32"))
        return np.moveaxis(np.atleast_1d(values), self.axis or 0, 0).reshape(len(self.scale), -1)

    def limits(self, is_unsigned: bool) -> tuple[ndarray, ndarray]:
        low = (0 if is_unsigned else -(2 ** (self.bits - 1))) - self.zero_point
        return low, low + 2**self.bits - 1

    def is_unsigned(self, steps: ndarray) -> bool:
        """The zero point may leave that open. Then it is whichever clips ``steps`` less."""
        if self.zero_point.min() < 0 or self.zero_point.max() > self.top:
            return bool(self.zero_point.min() >= 0)
        signed, unsigned = (
            np.abs(steps - steps.clip(*self.limits(u))).sum() for u in (False, True)
        )
        return bool(unsigned < signed)


def _numbers(value: Any) -> ndarray:
    return as_array(value.astype("float32")) if isinstance(value, Tensor) else np.array(value, "f4")


def declared(quanter: Any, shape: tuple[int, ...]) -> Declared | None:
    """For tensors of that shape, or ``None`` if it has no scales."""
    scales = quanter.scales()
    if scales is None and hasattr(quanter, "cal_thresholds"):
        quanter.cal_thresholds()
        scales = quanter.scales()
    if scales is None:
        return None
    scale, zero_points = _numbers(scales), quanter.zero_points()
    zero_point = _numbers(0 if zero_points is None else zero_points).round()
    zero_point = zero_point.reshape(scale.shape if zero_point.size == scale.size else -1)
    zero_point, axis, layout = np.broadcast_to(zero_point, scale.shape or 1), None, None
    long_axes = [index for index, size in enumerate(scale.shape) if size > 1]
    is_matrix = scale.ndim == len(shape) == 2 and scale.shape[1] == shape[1]
    if is_matrix and scale.shape[0] > 1 and shape[0] % scale.shape[0] == 0:
        axis, layout = 0, Groups(shape[0] // scale.shape[0], 1, shape)
        scale, zero_point = scale.T, zero_point.T
    elif long_axes:
        axis = long_axes[0] if scale.ndim == len(shape) else quanter.quant_axis()
        if not (isinstance(axis, int) and -len(shape) <= axis < len(shape)):
            axis = None
        if axis is None or shape[axis] != scale.size:
            raise ValueError(
                f"{type(quanter).__name__} has scales() of shape {list(scale.shape)} and a "
                f"quant_axis() of {quanter.quant_axis()}, for a tensor of shape {list(shape)}. "
                "Give one scale, one for each index of that axis, or a row for each group."
            )
        axis %= len(shape)
    is_trained = isinstance(scales, Tensor) and not scales.stop_gradient
    columns = np.abs(scale).reshape(-1, 1), zero_point.reshape(-1, 1)
    return Declared(*columns, int(quanter.bit_length()), axis, layout, is_trained)


def _grid(step: Any, low: Any, high: Any, offset: Any = 0) -> ndarray:
    """The rows are those four, and the values are ``offset + step * k`` for k from low to high."""
    return np.stack(np.broadcast_arrays(step, low, high, offset))[:, :, 0].astype(np.float32)


def grid_of_bounds(bounds: ndarray, bits: int) -> ndarray:
    """The grid of Paddle's ``convert``."""
    top = max(2 ** (bits - 1) - 1, 1)
    return _grid(bounds.reshape(-1, 1) / np.float32(top), -(2 ** (bits - 1)), top)


def observed_grid(said: Declared, seen: ndarray | None) -> ndarray:
    """``seen`` has some of the values, in a row for each range or in one for all."""
    seen = np.zeros((1, 1), np.float32) if seen is None else seen
    # Nobody chooses a bound that clips most values, and a bound has no use for a zero point.
    clips_most = 2 * np.count_nonzero(np.abs(seen) > said.scale) > np.count_nonzero(
        np.broadcast_to(seen, (len(said.scale), seen.shape[1]))
    )
    if not clips_most and np.isin(said.zero_point, (0, said.top + 1)).all():
        return grid_of_bounds(said.scale, said.bits)
    return _grid(said.scale, *said.limits(said.is_unsigned(seen / _positive(said.scale))))


def _positive(step: ndarray) -> ndarray:
    return np.where(step > 0, step, 1)


def probe_for(said: Declared, shape: tuple[int, ...], dtype: Any) -> Tensor:
    """Values inside and beyond the grid, whether its scale is a bound or a step."""
    shape = shape or (1,)
    if said.axis != 0:
        wanted = max(_PROBE_SIZE, _PROBES_PER_CHANNEL * len(said.scale))
        shape = (math.ceil(wanted / max(math.prod(shape[1:]), 1)), *shape[1:])
    random = np.random.default_rng(0)
    units = random.uniform(-1.5, 1.5, shape) * random.choice([1, 2**said.bits], shape)
    scale = said.scale.reshape([-1 if dim == said.axis else 1 for dim in range(len(shape))])
    largest = paddle.finfo(dtype).max / 2
    return paddle.to_tensor((units * scale).clip(-largest, largest), "float32").astype(dtype)


def probed_grid(
    kept: Declared, used: Declared, x: Tensor, y: Tensor, of_weight: bool
) -> ndarray | None:
    """The grid for the scales ``kept``, of a quanter that turned ``x`` into ``y`` with ``used``."""
    given, rounded = used.rows(x), used.rows(y)
    is_same = np.array_equal(kept.scale, used.scale)
    for steps_per_scale in np.array([used.top, 1, 2**used.bits - 1, used.top + 1], np.float32):
        step = _positive(used.scale / steps_per_scale)
        levels = rounded / step
        slack = 0.01 + 2 * paddle.finfo(y.dtype).eps * np.abs(levels)
        nearest = np.take_along_axis(levels, np.abs(levels).argmin(1)[:, None], 1)
        shift = np.where(np.abs(nearest - nearest.round()) > 0.01, nearest - nearest.round(), 0)
        steps, whole = given / step - shift, (levels - shift).round()
        least, most = whole.min(1, keepdims=True), whole.max(1, keepdims=True)
        is_whole = np.abs(levels - shift - whole) <= slack
        is_nearest = np.abs(whole - steps.clip(least, most)) <= 0.5 + slack
        if not ((is_whole & is_nearest).all() and (is_same or not shift.any())):
            continue
        low, high = kept.limits(used.is_unsigned(whole))
        if is_same:  # Its own clipping counts, such as PACT's.
            if of_weight:
                low, high = np.minimum(low, least), np.maximum(high, most)
            low = np.where(steps.min(1, keepdims=True) < least - 0.6, least, low)
            high = np.where(steps.max(1, keepdims=True) > most + 0.6, most, high)
        return _grid(kept.scale / steps_per_scale, low, high, shift * step)
    inside = np.abs(given) <= used.scale
    only_observes = np.mean(np.isclose(rounded, given, 1e-4, 0)[inside]) > 0.9
    return observed_grid(kept, given if of_weight else None) if only_observes else None
