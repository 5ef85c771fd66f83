"""The usual ranges and ``IntGrid.fit``, compiled: as NumPy calls they cost more than a small loop.

Each function gives the very bits that the range's own arithmetic does, as qparams for ``loops``.
``grid`` is ``IntGrid.numbers``.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy import float32, ndarray

from .average import average_in, follow_in, hold_in
from .jit import HALF, ONE, ZERO, compiled, inlined, words
from .spec import SMALLEST_SCALE, SMALLEST_SHARE, SMALLEST_UNIT


@inlined
def _fit(qparams: ndarray, c: int, low: float32, high: float32, grid: Any) -> None:
    is_symmetric, first, last = grid[0], float32(grid[1]), float32(grid[2])
    if is_symmetric:
        scale = max(low / first, high / last)
    else:
        steps = last - first
        scale = (high - low) / steps
        zero_point = np.floor(-low / max(scale, float32(SMALLEST_SCALE)) + HALF)
        first = -min(max(zero_point, ZERO), steps)
        last = steps + first
    qparams[0, c], qparams[1, c], qparams[2, c] = scale, first, last


@compiled
def is_ranged(qparams: ndarray) -> bool:
    has_zero = False
    for c in range(qparams.shape[1]):
        has_zero |= qparams[0, c] == ZERO
    return not has_zero


@compiled
def clip_ends(ends: ndarray, bottom: float, top: float, edge: float) -> bool:
    """Clip in place, and return whether any end reached where the gradient stops."""
    reaches = False
    for c in range(ends.shape[1]):
        reaches |= ends[0, c] <= float32(edge) or ends[1, c] >= float32(top)
        ends[0, c], ends[1, c] = max(ends[0, c], float32(bottom)), min(ends[1, c], float32(top))
    return reaches


@compiled
def scaled_extremes(ends: ndarray, low: float, high: float, gains: ndarray) -> ndarray:
    """Those of the whole tensor, from each channel's, which are clipped and then scaled."""
    whole = np.zeros((2, 1), float32)
    for c in range(len(gains)):
        whole[0, 0] = min(whole[0, 0], max(ends[0, c], float32(low)) * gains[c])
        whole[1, 0] = max(whole[1, 0], min(ends[1, c], float32(high)) * gains[c])
    return whole


@compiled
def for_each_channel(qparams: ndarray, gains: ndarray, offsets: ndarray | None) -> ndarray:
    own = np.empty((3, len(gains)), float32)
    for c in range(len(gains)):
        move = ZERO if offsets is None else offsets[c]
        own[0, c] = qparams[0, 0] / gains[c]
        own[1, c], own[2, c] = qparams[1, 0] + move, qparams[2, 0] + move
    return own


@compiled
def write_columns(addresses: ndarray, values: ndarray) -> None:
    for column in range(len(addresses)):
        words(addresses[column], 0, len(values), float32)[:] = values[:, column]


@compiled
def means(sums: ndarray, count: int) -> ndarray:
    result = np.empty(len(sums), float32)
    for c in range(len(sums)):
        result[c] = sums[c] / count
    return result


@compiled
def min_max(ends: ndarray, coefficient: float, grid: Any) -> ndarray:
    qparams = np.empty((3, ends.shape[1]), float32)
    for c in range(ends.shape[1]):
        _fit(qparams, c, ends[0, c] * float32(coefficient), ends[1, c] * float32(coefficient), grid)
    return qparams


_ON_SCALARS = (
    inlined(lambda condition, chosen, other: chosen if condition else other),
    inlined(lambda first, second: max(first, second)),
    inlined(lambda _, number: float32(number)),
)
_updated, _followed = inlined(average_in(*_ON_SCALARS)), inlined(follow_in(*_ON_SCALARS))
_held = inlined(hold_in(*_ON_SCALARS))


@inlined
def _covered(low: float32, high: float32, grid: Any) -> tuple[float32, float32]:
    """``IntGrid.cover``."""
    if not grid[0]:
        return low, high
    return min(low, high * float32(grid[1] / grid[2])), max(high, low * float32(grid[2] / grid[1]))


@inlined
def _stored_ends(state: ndarray, c: int) -> tuple[float32, float32]:
    weight = max(state[2, c], float32(SMALLEST_SHARE))
    return state[0, c] / weight, state[1, c] / weight


@inlined
def _in_window(low: float32, high: float32, window: Any, grid: Any) -> tuple[float32, float32]:
    """``SaturationBounds.fit``, given ``SaturationBounds.numbers()``."""
    bottom, top = float32(window[0]), float32(window[1])
    low, high = min(max(low, bottom), ZERO), min(max(high, ZERO), top)
    if high > low:
        low, high = min(low, float32(window[2])), max(high, float32(window[3]))
    margin = (high - low) * float32(0.5 / max(grid[2] - grid[1] - 1, 1))
    return low if math.isinf(bottom) else low - margin, high if math.isinf(top) else high + margin


@inlined
def _fit_ends(
    qparams: ndarray, c: int, low: float32, high: float32, window: Any, grid: Any
) -> None:
    if window is not None:
        low, high = _in_window(low, high, window, grid)
    _fit(qparams, c, low, high, grid)


@compiled
def calibrated_average(
    addresses: tuple[int, int, int],
    ends: ndarray | None,
    typical: float,
    momentum: float,
    start: Any,
    one_batch: float,
    grid: Any,
    window: Any,
) -> ndarray:
    """The qparams from before a batch, whose ``ends`` become those that it counts as having.

    The addresses are those of the state, the profile and the anchor.
    """
    state, qparams = words(addresses[0], 0, (4, 1), float32), np.empty((3, 1), float32)
    profile, anchor = words(addresses[1], 0, 5, float32), words(addresses[2], 0, 2, float32)
    bottom, top = _stored_ends(state, 0)
    low, high = _held(anchor, profile[4], bottom, top)
    _fit_ends(qparams, 0, low, high, window, grid)
    if ends is not None:
        low, high = _covered(ends[0, 0], ends[1, 0], grid)
        ends[0, 0] = -_followed(profile, 0, -bottom, -low, float32(typical), high > low)
        ends[1, 0] = _followed(profile, 1, top, high, float32(typical), high > low)
        _take_in(state, 0, ends, momentum, start, one_batch, grid)
    return qparams


@inlined
def _take_in(
    state: ndarray, c: int, ends: ndarray, momentum: float, start: Any, one_batch: float, grid: Any
) -> None:
    low, high = _covered(ends[0, c], ends[1, c], grid)
    sums = _updated(state[0, c], state[1, c], state[2, c], low, high, momentum, start, one_batch)
    state[0, c], state[1, c], state[2, c] = sums
    state[3, c] += ONE


@compiled
def moving_average(
    address: int,
    channels: int,
    ends: ndarray | None,
    fits_first: bool,
    momentum: float,
    start: Any,
    one_batch: float,
    grid: Any,
    window: Any,
) -> ndarray:
    """Take in a batch's ``ends``, if there are any. The qparams are from before or after that."""
    state, qparams = words(address, 0, (4, channels), float32), np.empty((3, channels), float32)
    for c in range(channels):
        low, high = _stored_ends(state, c)
        if ends is not None:
            _take_in(state, c, ends, momentum, start, one_batch, grid)
            if not fits_first:
                low, high = _stored_ends(state, c)
        _fit_ends(qparams, c, low, high, window, grid)
    return qparams


@inlined
def _growth(stretch: float32, gain: float, furthest: float) -> float32:
    exponent: Any = np.float64(stretch * float32(gain))
    exponent = -furthest if exponent < -furthest else exponent
    return float32(math.exp(furthest if exponent > furthest else exponent))


@compiled
def learned(
    state_address: int,
    stretch_address: int,
    channels: int,
    magnitudes: ndarray | None,
    gain: float,
    furthest: float,
    grid: Any,
) -> ndarray:
    rows = 1 if grid[0] else 2
    state = words(state_address, 0, (4, channels), float32)
    stretch = words(stretch_address, 0, (rows, channels), float32)
    qparams = np.empty((3, channels), float32)
    for c in range(channels):
        unit = ONE
        if magnitudes is not None:
            unit = max(magnitudes[c], float32(SMALLEST_UNIT))
        lower = _growth(stretch[0, c], gain, furthest) * unit
        upper = lower if rows == 1 else _growth(stretch[1, c], gain, furthest) * unit
        low, high = _stored_ends(state, c)
        _fit(qparams, c, low * lower, high * upper, grid)
    return qparams


@compiled
def write_end_gradients(
    address: int, rows: int, sums: ndarray, qparams: ndarray, rate: float
) -> None:
    """From ``split_gradient``'s sums, those of the logarithms of the two ends, or of both."""
    gradients = words(address, 0, (rows, qparams.shape[1]), float32)
    for c in range(qparams.shape[1]):
        scale, low, high = qparams[0, c] * rate, qparams[1, c], qparams[2, c]
        error = sums[2, c] / (high - low)
        lower, upper = scale * low * (sums[0, c] - error), scale * high * (sums[1, c] + error)
        gradients[rows - 1, c] = upper
        gradients[0, c] = lower + upper if rows == 1 else lower


@compiled
def write_bound_gradient(address: int, sums: ndarray) -> None:
    words(address, 0, 1, float32)[0] = sums[3].sum()
