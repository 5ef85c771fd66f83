"""The numba loops around the rounding of a weight.

A weight is ``[rows, columns]``. ``per_input`` arrays are ``[groups, columns]`` for a convolution,
whose rows are its outputs, and ``[rows, 1]`` for a Linear, whose rows are its inputs.
"""

from __future__ import annotations

import numpy as np
from numpy import float32, ndarray

from .jit import ZERO, compiled, inlined, words
from .loops import extremes
from .spec import Layout

_CACHED = 1 << 13
"""So many values and their sums fit the first-level cache, or nearly."""


@compiled
def change(
    weight: int, offset: int | None, result: int, per_input: ndarray | None, rows: int, columns: int
) -> None:
    """Write ``(weight + offset) * per_input``. A weight of zero gets no offset."""
    for row in range(rows):
        source, target = (
            words(weight, row * columns, columns, float32),
            words(result, row * columns, columns, float32),
        )
        if offset is not None:
            offsets = words(offset, row * columns, columns, float32)
            for k in range(columns):
                target[k] = source[k] + offsets[k] if source[k] != ZERO else ZERO
            source = target
        if per_input is None:
            continue
        factors = per_input[row * len(per_input) // rows]
        if len(factors) == 1:
            factor = factors[0]
            for k in range(columns):
                target[k] = source[k] * factor
        else:
            for k in range(columns):
                target[k] = source[k] * factors[k]


@compiled
def extremes_with_pairs(x: int, distance: int, layout: Layout) -> ndarray:
    """It takes a few rows at a time, so that their sums never leave the cache."""
    outer, channels, inner = layout
    is_across = outer > 1
    rows, columns = (outer // 2, 2 * channels * inner) if is_across else (channels, inner)
    step = max(_CACHED // columns, 1)
    sums, ends = np.empty(step * columns // 2, float32), np.zeros((2, channels), float32)
    for row in range(0, rows, step):
        count, address = min(step, rows - row), x + 4 * row * columns
        _add_pairs(words(address, 0, count * columns, float32), sums, distance)
        whole = (2 * count, channels, inner) if is_across else (1, count, inner)
        half = (count, channels, inner) if is_across else (1, count, inner // 2)
        own = extremes(address, False, whole, (0, 1))
        paired = extremes(np.int64(sums.ctypes.data), False, half, (0, 1))
        for index in range(own.shape[1]):
            c = index if is_across else row + index
            ends[0, c] = min(ends[0, c], own[0, index], paired[0, index])
            ends[1, c] = max(ends[1, c], own[1, index], paired[1, index])
    return ends


@inlined
def _add_pairs(values: ndarray, sums: ndarray, distance: int) -> None:
    """Each block of ``distance`` values plus the next."""
    if distance == 1:
        for k in range(len(values) // 2):
            sums[k] = values[2 * k] + values[2 * k + 1]
        return
    for start in range(0, len(values) // 2, distance):
        for k in range(distance):
            first = np.uint64(2 * start + k)
            sums[np.uint64(start + k)] = values[first] + values[first + np.uint64(distance)]


@compiled(reorder_sums=True)
def mean_shifts(
    weight: int,
    rounded: int,
    result: int,
    sums: int,
    share: int,
    drifts: int,
    rows: int,
    columns: int,
    groups: int,
) -> None:
    """For each output of a convolution, its mean in float less that with the rounded weight."""
    shifts, divisor = words(result, 0, rows, float32), words(share, 0, 1, float32)[0]
    for row in range(rows):
        start, first, total = row * columns, row * groups // rows * columns, ZERO
        exact, used = (
            words(weight, start, columns, float32),
            words(rounded, start, columns, float32),
        )
        mean, drift = words(sums, first, columns, float32), words(drifts, first, columns, float32)
        for k in range(columns):
            total += (exact[k] - used[k]) * mean[k] + exact[k] * drift[k]
        shifts[row] = total / divisor
