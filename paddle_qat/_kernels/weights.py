"""The numba loops around the rounding of a calibrated weight.

A weight is ``[rows, columns]``. ``per_input`` arrays are ``[groups, columns]`` for a convolution,
whose rows are its outputs, and ``[rows, 1]`` for a Linear, whose rows are its inputs.
"""

from __future__ import annotations

from numpy import float32, ndarray

from .jit import ZERO, compiled, words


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


@compiled(reorder_sums=True)
def mean_shifts(
    weight: int, rounded: int, means: ndarray, drifts: ndarray, columns: int, shifts: ndarray
) -> None:
    """For each output of a convolution, its mean in float less that with the rounded weight."""
    for row in range(len(shifts)):
        exact, used = (
            words(weight, row * columns, columns, float32),
            words(rounded, row * columns, columns, float32),
        )
        group, total = row * len(means) // len(shifts), ZERO
        mean, drift = means[group], drifts[group]
        for k in range(columns):
            total += (exact[k] - used[k]) * mean[k] + exact[k] * drift[k]
        shifts[row] = total
