"""The numba loops of the fused kernel.

Tensors arrive as ``[outer, channels, inner]``. A weight whose channels are its last axis has
``inner == 1``; each loop treats that case apart, so that the innermost loop is long and vectorises.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numpy import float32, int16, int32, ndarray

from .spec import EDGE_TOLERANCE, LARGEST

# A learned range needs one int16 per element: clipped below, clipped above, or the rounding error.
BELOW, ABOVE = int16(-32767), int16(32767)
ERROR_UNITS = float32(32768)

_LARGEST_BITS = float32(LARGEST).view(int32)
_SIGN_BIT = int32(-(2**31))
_MAGNITUDE_BITS = int32(2**31 - 1)
_ZERO, _HALF = float32(0), float32(0.5)


def _compiled(reorder_sums: bool = False) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    # Full fastmath would assume that there is no NaN.
    options = {
        "nogil": True,
        "error_model": "numpy",
        "fastmath": {"reassoc"} if reorder_sums else False,
    }

    def compile_function(function: Callable[..., Any]) -> Callable[..., Any]:
        try:
            return numba.njit(cache=True, **options)(function)
        except RuntimeError:  # No folder is writable for the cache.
            return numba.njit(**options)(function)

    return compile_function


@_compiled()
def _ordered(bits: int32) -> int32:
    return bits if int32(bits & _MAGNITUDE_BITS) < _LARGEST_BITS else int32(0)


@_compiled()
def extremes(bits: ndarray) -> tuple[ndarray, ndarray]:
    """Compare floats by their bits: integer maxima vectorise, NaN-safe float ones do not."""
    outer, channels, inner = bits.shape
    negative, positive = np.zeros(channels, int32), np.zeros(channels, int32)
    for i in range(outer):
        if inner == 1:
            row = bits[i].reshape(channels)
            for c in range(channels):
                positive[c] = max(positive[c], _ordered(row[c]))
                negative[c] = max(negative[c], _ordered(int32(row[c] ^ _SIGN_BIT)))
            continue
        for c in range(channels):
            row, lowest, highest = bits[i, c], negative[c], positive[c]
            for k in range(inner):
                highest = max(highest, _ordered(row[k]))
                lowest = max(lowest, _ordered(int32(row[k] ^ _SIGN_BIT)))
            negative[c], positive[c] = lowest, highest
    return -negative.view(float32), positive.view(float32)


@_compiled()
def _magnitude(x: float32) -> float32:
    return abs(x) if abs(x) < float32(LARGEST) else _ZERO


@_compiled(reorder_sums=True)
def mean_magnitude(x: ndarray) -> ndarray:
    outer, channels, inner = x.shape
    sums = np.zeros(channels, np.float64)
    for i in range(outer):
        if inner == 1:
            row = x[i].reshape(channels)
            for c in range(channels):
                sums[c] += _magnitude(row[c])
            continue
        for c in range(channels):
            row, total = x[i, c], 0.0
            for k in range(inner):
                total += _magnitude(row[k])
            sums[c] += total
    return (sums / (outer * inner)).astype(float32)


@_compiled()
def _level(steps: float32, low: float32, high: float32, half_up: bool) -> float32:
    offset = low - np.floor(low)
    level = low if steps < low else steps
    level = (high if level > high else level) - offset
    return (np.floor(level + _HALF) if half_up else np.rint(level)) + offset


@_compiled()
def _quantize_one(
    x: float32, scale: float32, low: float32, high: float32, half_up: bool, margin: float32
) -> tuple[float32, bool, int16]:
    """The value, whether it was inside the range, and its code."""
    steps = x / scale
    level = _level(steps, low, high, half_up)
    unranged = scale == _ZERO
    is_below = (steps < low * float32(EDGE_TOLERANCE) - margin) & ~unranged
    is_above = (steps > high * float32(EDGE_TOLERANCE) + margin) & ~unranged
    code = (level - steps) * ERROR_UNITS
    code = code if (code == code) & ~unranged else _ZERO
    code = float32(BELOW) if is_below else (float32(ABOVE) if is_above else code)
    return (x if unranged else level * scale), not (is_below | is_above), int16(np.rint(code))


@_compiled()
def quantize(
    x: ndarray,
    y: ndarray,
    inside: ndarray | None,
    codes: ndarray | None,
    scale: ndarray,
    low: ndarray,
    high: ndarray,
    half_up: bool,
    margin: float32,
) -> None:
    """Numba compiles a version for each choice of ``inside`` and ``codes``, with no dead work."""
    outer, channels, inner = x.shape
    for i in range(outer):
        if inner == 1:
            source, target = x[i].reshape(channels), y[i].reshape(channels)
            if inside is not None:
                flags = inside[i].reshape(channels)
            if codes is not None:
                notes = codes[i].reshape(channels)
            for c in range(channels):
                lattice = scale[c], low[c], high[c]
                target[c], is_inside, code = _quantize_one(source[c], *lattice, half_up, margin)
                if inside is not None:
                    flags[c] = is_inside
                if codes is not None:
                    notes[c] = code
            continue
        for c in range(channels):
            source, target, lattice = x[i, c], y[i, c], (scale[c], low[c], high[c])
            if inside is not None:
                flags = inside[i, c]
            if codes is not None:
                notes = codes[i, c]
            for k in range(inner):
                target[k], is_inside, code = _quantize_one(source[k], *lattice, half_up, margin)
                if inside is not None:
                    flags[k] = is_inside
                if codes is not None:
                    notes[k] = code


@_compiled()
def mask_gradient(gradient: ndarray, inside: ndarray, masked: ndarray) -> None:
    gradient, inside, masked = gradient.ravel(), inside.ravel(), masked.ravel()
    for k in range(gradient.size):
        value = gradient[k]
        masked[k] = value if inside[k] else _ZERO


@_compiled()
def _split_gradient(gradient: float32, code: int16) -> tuple[float32, float32, float32]:
    inside = (code != BELOW) & (code != ABOVE)
    return (
        gradient if code == BELOW else _ZERO,
        gradient if inside else _ZERO,
        gradient if code == ABOVE else _ZERO,
    )


@_compiled(reorder_sums=True)
def split_gradient(gradient: ndarray, codes: ndarray, masked: ndarray | None) -> ndarray:
    """Sums for each channel: of the gradient below the range, above it, and times the error."""
    outer, channels, inner = gradient.shape
    sums = np.zeros((3, channels), float32)
    below, above, errors = sums[0], sums[1], sums[2]
    for i in range(outer):
        if inner == 1:
            row, notes = gradient[i].reshape(channels), codes[i].reshape(channels)
            if masked is not None:
                target = masked[i].reshape(channels)
            for c in range(channels):
                first, middle, last = _split_gradient(row[c], notes[c])
                below[c] += first
                above[c] += last
                errors[c] += middle * float32(notes[c])
                if masked is not None:
                    target[c] = middle
            continue
        for c in range(channels):
            row, notes = gradient[i, c], codes[i, c]
            if masked is not None:
                target = masked[i, c]
            first_sum = last_sum = error_sum = _ZERO
            for k in range(inner):
                first, middle, last = _split_gradient(row[k], notes[k])
                first_sum += first
                last_sum += last
                error_sum += middle * float32(notes[k])
                if masked is not None:
                    target[k] = middle
            below[c] += first_sum
            above[c] += last_sum
            errors[c] += error_sum
    errors /= ERROR_UNITS
    return sums


@_compiled()
def end_gradients(sums: ndarray, scale: ndarray, low: ndarray, high: ndarray, rows: int) -> ndarray:
    """The gradients of the logarithms of the two ends, or of both together."""
    gradients = np.zeros((rows, scale.size), float32)
    for c in range(scale.size):
        error = sums[2, c] / (high[c] - low[c])
        gradients[0, c] += scale[c] * low[c] * (sums[0, c] - error)
        gradients[rows - 1, c] += scale[c] * high[c] * (sums[1, c] + error)
    return gradients


@_compiled()
def clip(
    x: ndarray,
    y: ndarray,
    codes: ndarray,
    bound: float32,
    two_sided: bool,
    scale: float32,
    low: float32,
    high: float32,
    half_up: bool,
) -> None:
    """Clip, and quantize in the same pass unless ``scale`` is 0. The codes are the clip's."""
    x, y, codes, bottom = x.ravel(), y.ravel(), codes.ravel(), -bound if two_sided else _ZERO
    for k in range(x.size):
        value = x[k]
        is_below, is_above = (value < bottom) | (two_sided & (value == bottom)), value >= bound
        value = bound if is_above else (bottom if is_below else value)
        y[k] = value if scale == _ZERO else _level(value / scale, low, high, half_up) * scale
        codes[k] = ABOVE if is_above else (BELOW if is_below else int16(0))


@_compiled()
def fingerprint(words: ndarray) -> int:
    """A hash of 32-bit words that any one change, and almost any set of changes, alters."""
    total = np.uint64(0)
    for k in range(words.size):
        position = np.uint32(np.uint32(k) * np.uint32(2654435761))
        total += np.uint64(np.uint32(words[k] ^ position)) * np.uint64(position | np.uint32(1))
    return int(total >> np.uint64(1)) ^ int(total & np.uint64(1))
