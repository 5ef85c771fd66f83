"""The numba loops over a tensor's elements.

A tensor is an address and a layout, ``(outer, channels, inner)``. It is cut into runs, which are
what threads share out and what vectorises. A run lies within one channel, unless the channels are
the last axis: then it lies across them all.

A qparams is an array with the rows of a ``QParams``, and a clip is ``Clip.numbers``. Numba compiles
a version of a loop for each choice of the arguments that may be ``None``, without the dead work.
"""

from __future__ import annotations

from typing import Any, Union

import numpy as np
from numpy import float32, int32, ndarray, uint32

from .jit import HALF, ONE, ZERO, compiled, inlined, words
from .spec import EDGE_TOLERANCE, LARGEST, Layout, Share

Flag = Union[bool, np.bool_]

# Short enough for float32 sums, and to stay in the first-level cache.
_RUN = 4096

_GATE_SLOPE = float32(0.1666667)  # That of Paddle's hardsigmoid.

_SIGN_BIT = int32(-(2**31))
# Added to a float's bits, this puts the magnitudes that count at the top of the signed integers.
_FINITE_SHIFT = int32(2**31 - int(float32(LARGEST).view(int32)))
_INFINITE_SHIFT = int32(2**31 - int(float32(np.inf).view(int32)) - 1)


@inlined
def _is_across(layout: Layout) -> bool:
    return layout[2] == 1


@inlined
def _runs(layout: Layout, share: Share) -> range:
    outer, channels, inner = layout
    count = outer if _is_across(layout) else outer * channels * ((inner + _RUN - 1) // _RUN)
    return range(count * share[0] // share[1], count * (share[0] + 1) // share[1])


@inlined
def _run(layout: Layout, index: int) -> tuple[int, int, int]:
    """Where a run starts, its length, and its first channel."""
    _, channels, inner = layout
    if _is_across(layout):
        return index * channels, channels, 0
    row, piece = divmod(index, (inner + _RUN - 1) // _RUN)
    return row * inner + piece * _RUN, min(_RUN, inner - piece * _RUN), row % channels


@compiled
def extremes(x: int, counts_infinity: bool, layout: Layout, share: Share) -> ndarray:
    """Compare floats by their bits: integer maxima vectorise, NaN-safe float ones do not."""
    shift = _INFINITE_SHIFT if counts_infinity else _FINITE_SHIFT
    ends = np.empty((2, layout[1]), int32)
    below, above = ends[0], ends[1]
    for c in range(layout[1]):
        below[c] = above[c] = shift
    for index in _runs(layout, share):
        start, length, c = _run(layout, index)
        bits = words(x, start, length, int32)
        if _is_across(layout):
            for k in range(length):
                below[k] = max(below[k], int32(bits[k] + (shift ^ _SIGN_BIT)))
                above[k] = max(above[k], int32(bits[k] + shift))
            continue
        lowest, highest = below[c], above[c]
        for k in range(length):
            lowest = max(lowest, int32(bits[k] + (shift ^ _SIGN_BIT)))
            highest = max(highest, int32(bits[k] + shift))
        below[c], above[c] = lowest, highest
    for c in range(layout[1]):
        below[c], above[c] = (below[c] - shift) ^ _SIGN_BIT, above[c] - shift
    return ends.view(float32)


@inlined
def _magnitude(x: float32) -> float32:
    return abs(x) if abs(x) < float32(LARGEST) else ZERO


@compiled(reorder_sums=True)
def magnitude_sums(x: int, layout: Layout, share: Share) -> ndarray:
    sums = np.zeros(layout[1], np.float64)
    for index in _runs(layout, share):
        start, length, c = _run(layout, index)
        values = words(x, start, length, float32)
        if _is_across(layout):
            for k in range(length):
                sums[k] += _magnitude(values[k])
            continue
        total = 0.0
        for k in range(length):
            total += _magnitude(values[k])
        sums[c] += total
    return sums


@inlined
def _within(x: float32, bottom: float32, top: float32) -> float32:
    return min(max(x if abs(x) < float32(LARGEST) else ZERO, bottom), top)


@compiled(reorder_sums=True)
def magnitude_moments(
    x: int, low: float, high: float, gains: ndarray, layout: Layout, share: Share
) -> ndarray:
    """The sums of the magnitudes and of the squares, of values that are clipped and then scaled."""
    sums, bottom, top = np.zeros(2, np.float64), float32(low), float32(high)
    for index in _runs(layout, share):
        start, length, c = _run(layout, index)
        values, first, second = words(x, start, length, float32), ZERO, ZERO
        if _is_across(layout):
            for k in range(length):
                value = _within(values[k], bottom, top) * gains[k]
                first += abs(value)
                second += value * value
        else:
            gain = gains[c]
            for k in range(length):
                value = _within(values[k], bottom, top) * gain
                first += abs(value)
                second += value * value
        sums[0] += first
        sums[1] += second
    return sums


@inlined
def _clip_to(
    x: float32, bottom: float, top: float | None, edge: float, zeroes_nan: bool | None
) -> tuple[float32, Flag, Flag]:
    if zeroes_nan is None:
        value = float32(bottom) if x < float32(bottom) else x
    else:
        value = x if x > float32(bottom) else float32(bottom)
    if top is None:
        return value, not x > float32(edge), False
    return float32(top) if value > float32(top) else value, not x > float32(edge), x >= float32(top)


@inlined
def _clipped(x: float32, clip: Any) -> tuple[float32, Flag, Flag]:
    """The value, and whether the bottom and the top keep the gradient from ``x``."""
    if clip is None:
        return x, False, False
    return _clip_to(x, clip[0], clip[1], clip[2], clip[3])


@inlined
def _rounded(
    x: float32, scale: float32, low: float32, high: float32, half_up: bool | None
) -> tuple[float32, float32, float32]:
    """The value, and ``x`` in steps before and after rounding.

    ``half_up`` is ``None`` for the usual qparams: whole steps, ties to even, and no scale of 0.
    """
    steps = x / scale
    level = low if steps < low else steps
    level = high if level > high else level
    if half_up is None:
        return np.rint(level) * scale, steps, np.rint(level)
    offset = low - np.floor(low)
    level = (np.floor(level - offset + HALF) if half_up else np.rint(level - offset)) + offset
    if scale == ZERO:  # Without a range, every number is inside it.
        return x, ZERO if x == x else x, ZERO
    return level * scale, steps, level


@inlined
def _edges(low: float32, high: float32, margin: float | None) -> tuple[float32, float32]:
    reach = ZERO if margin is None else float32(margin)
    tolerance = float32(EDGE_TOLERANCE)
    return low * tolerance - reach, high * tolerance + reach


@inlined
def _quantize_one(
    x: float32, qparams: Any, half_up: bool | None, margin: float | None, clip: Any
) -> tuple[float32, Flag]:
    value, at_bottom, at_top = _clipped(x, clip)
    y, steps, _ = _rounded(value, qparams[0], qparams[1], qparams[2], half_up)
    if margin is None:
        return y, at_bottom | at_top
    first, last = _edges(qparams[1], qparams[2], margin)
    return y, at_bottom | at_top | (not (steps >= first) & (steps <= last))


@inlined
def _qparams_of(qparams: ndarray, c: int) -> tuple[float32, float32, float32]:
    channel = np.uint64(c)  # A signed index is checked for counting from the end.
    return qparams[0, channel], qparams[1, channel], qparams[2, channel]


@inlined
def _factors_of(per_input: ndarray, layout: Layout, start: int, length: int) -> ndarray:
    """Those of a run of a weight, from an array as in ``weights.py``. A Linear's run has one."""
    if _is_across(layout):
        return per_input[start // layout[1]][:1]
    row, column = divmod(start, layout[2])
    return per_input[row * len(per_input) // layout[1]][column : column + length]


@compiled
def quantize(
    x: int,
    y: int,
    blocked: ndarray | None,
    per_input: ndarray | None,
    qparams: ndarray,
    half_up: bool | None,
    margin: float | None,
    clip: Any,
    layout: Layout,
    share: Share,
) -> Flag:
    """Write ``y``, and in ``blocked`` which elements get no gradient. Return whether any is so.

    A weight is multiplied by ``per_input`` once it is rounded.
    """
    seen = np.uint8(0)
    for index in _runs(layout, share):
        start, length, c = _run(layout, index)
        source, target = words(x, start, length, float32), words(y, start, length, float32)
        if blocked is not None:
            flags = blocked[start : start + length]
        if per_input is not None:
            factors = _factors_of(per_input, layout, start, length)
            factor = factors[0]
        if _is_across(layout):
            for k in range(length):
                own = _qparams_of(qparams, k)
                value, is_blocked = _quantize_one(source[k], own, half_up, margin, clip)
                target[k] = value if per_input is None else value * factor
                if blocked is not None:
                    flags[k] = is_blocked
        else:
            own = _qparams_of(qparams, c)
            for k in range(length):
                value, is_blocked = _quantize_one(source[k], own, half_up, margin, clip)
                target[k] = value if per_input is None else value * factors[k]
                if blocked is not None:
                    flags[k] = is_blocked
        if blocked is not None and not seen:
            for k in range(length):
                seen = max(seen, flags[k])
    return seen > 0


@compiled
def mask_gradient(
    gradient: int, passed: int, blocked: ndarray, layout: Layout, share: Share
) -> None:
    for index in _runs(layout, share):
        start, length, _ = _run(layout, index)
        source = words(gradient, start, length, float32)
        target, flags = words(passed, start, length, float32), blocked[start : start + length]
        for k in range(length):
            value = source[k]
            target[k] = ZERO if flags[k] else value


@inlined
def _split_one(
    x: float32,
    gradient: float32,
    needs_steps: bool | None,
    qparams: Any,
    half_up: bool | None,
    margin: float | None,
    clip: Any,
) -> tuple[float32, float32, float32, float32, float32]:
    """The gradient of ``x``, and the terms of ``split_gradient``'s sums."""
    value, at_bottom, at_top = _clipped(x, clip)
    below = above = error = bound = ZERO
    if needs_steps is not None:
        _, steps, level = _rounded(value, qparams[0], qparams[1], qparams[2], half_up)
        first, last = _edges(qparams[1], qparams[2], margin)
        below, above = gradient if steps < first else ZERO, gradient if steps > last else ZERO
        is_inside = (steps >= first) & (steps <= last)
        error = (level - steps) * gradient if is_inside else ZERO
        if margin is not None:
            gradient = gradient if is_inside else ZERO
    if clip is not None:
        bound = _bound_term(gradient, at_bottom & (x == x), at_top, clip[4], clip[5])
        gradient = ZERO if at_bottom | at_top else gradient
    return gradient, below, above, error, bound


@inlined
def _bound_term(
    gradient: float32, at_bottom: Flag, at_top: Flag, bottom_share: Any, top_share: Any
) -> float32:
    if top_share is None:
        return ZERO
    share = float32(top_share) if at_top else (float32(bottom_share) if at_bottom else ZERO)
    return gradient * share


@compiled(reorder_sums=True)
def split_gradient(
    x: int,
    gradient: int,
    passed: int | None,
    needs_steps: bool | None,
    per_input: ndarray | None,
    qparams: ndarray,
    half_up: bool | None,
    margin: float | None,
    clip: Any,
    layout: Layout,
    share: Share,
) -> ndarray:
    """Write the gradient of ``x`` to ``passed``, working out again what forward did.

    Returns sums for each channel: of the gradient below the range, of that above it, of that
    inside times the rounding error, and of what the clip's bound gets.
    """
    sums = np.zeros((4, layout[1]), np.float64)
    row_sums = np.zeros((4, layout[1]), float32)
    first, second, third, fourth = row_sums[0], row_sums[1], row_sums[2], row_sums[3]
    for index in _runs(layout, share):
        start, length, c = _run(layout, index)
        values, source = words(x, start, length, float32), words(gradient, start, length, float32)
        if passed is not None:
            target = words(passed, start, length, float32)
        factor = ONE
        if per_input is not None:
            factors = _factors_of(per_input, layout, start, length)
            factor = factors[0]
        if _is_across(layout):
            for k in range(length):
                own = _qparams_of(qparams, k)
                terms = _split_one(values[k], source[k], needs_steps, own, half_up, margin, clip)
                if passed is not None:
                    target[k] = terms[0]
                first[k] += terms[1] * factor
                second[k] += terms[2] * factor
                third[k] += terms[3] * factor
                if clip is not None:
                    fourth[k] += terms[4]
            continue
        own = _qparams_of(qparams, c)
        below = above = error = bound = ZERO
        for k in range(length):
            terms = _split_one(values[k], source[k], needs_steps, own, half_up, margin, clip)
            if passed is not None:
                target[k] = terms[0]
            factor = ONE if per_input is None else factors[k]
            below, above = below + terms[1] * factor, above + terms[2] * factor
            error, bound = error + terms[3] * factor, bound + terms[4]
        for row, total in enumerate((below, above, error, bound)):
            sums[row, c] += total
    for row in range(4):
        for c in range(layout[1]):
            sums[row, c] += row_sums[row, c]
    return sums


@inlined
def _gate(x: float32, steps: float32) -> tuple[float32, Flag]:
    """The rounded hardsigmoid, and whether it is on its slope."""
    gate = x * _GATE_SLOPE + HALF
    return _rounded(gate, ONE / steps, ZERO, steps, None)[0], (gate > ZERO) & (gate < ONE)


@compiled
def hardswish(x: int, y: int, steps: int, layout: Layout, share: Share) -> None:
    """Write ``x`` times its hardsigmoid, which is rounded to so many steps."""
    for index in _runs(layout, share):
        start, length, _ = _run(layout, index)
        source, target = words(x, start, length, float32), words(y, start, length, float32)
        for k in range(length):
            target[k] = source[k] * _gate(source[k], float32(steps))[0]


@compiled
def hardswish_gradient(
    x: int, gradient: int, passed: int, steps: int, layout: Layout, share: Share
) -> None:
    for index in _runs(layout, share):
        start, length, _ = _run(layout, index)
        values, source = words(x, start, length, float32), words(gradient, start, length, float32)
        target = words(passed, start, length, float32)
        for k in range(length):
            gate, is_sloped = _gate(values[k], float32(steps))
            through_gate = source[k] * values[k] * _GATE_SLOPE
            target[k] = source[k] * gate + (through_gate if is_sloped else ZERO)


@compiled
def fingerprint(x: int, size: int) -> int:
    """A hash of 32-bit words that any one change, and almost any set of changes, alters."""
    bits, total = words(x, 0, size, uint32), np.uint64(0)
    for k in range(size):
        position = uint32(uint32(k) * uint32(2654435761))
        total += np.uint64(uint32(bits[k] ^ position)) * np.uint64(position | uint32(1))
    return int(total >> np.uint64(1)) ^ int(total & np.uint64(1))
