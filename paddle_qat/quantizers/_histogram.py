"""Choosing a range from data, in memory that does not grow with the data."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy import ndarray
from paddle import Tensor

from .._kernels import host
from .._kernels.spec import LARGEST
from ._grids import IntGrid

_TENSOR_BINS, _CHANNEL_BINS = 16384, 1024
_CHUNK = 1 << 18
# A coarse sweep down to a sixtieth of the extreme, then a fine one around its best.
_SWEEPS = (0.85 ** np.arange(26), 0.85 ** np.linspace(-0.8, 0.8, 9))


def by_channel(x: Tensor, axis: int | None) -> ndarray:
    """The elements on the host, a row for each channel."""
    values = x.detach().astype("float32").numpy()
    if axis is None:
        return values.reshape(1, -1)
    return np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1)


class Histogram:
    """Counts of the finite values of each channel, in bins that widen when the data does."""

    def __init__(self, channels: int) -> None:
        self.bins = _TENSOR_BINS if channels == 1 else _CHANNEL_BINS
        self.low, self.high = np.zeros((2, channels), np.float32)
        self._counts = np.zeros((channels, self.bins))
        self._sums = np.zeros((channels, self.bins))
        self._zeros = np.zeros(channels)
        self._exponent = np.full(channels, -120)

    def add(self, rows: ndarray, weights: ndarray | None = None) -> None:
        """``weights`` say how many times each value counts."""
        width = max(_CHUNK // len(rows), self.bins)
        for start in range(0, rows.shape[1], width):
            at = np.s_[:, start : start + width]
            self._add_chunk(rows[at], None if weights is None else weights[at])

    def _add_chunk(self, rows: ndarray, weights: ndarray | None) -> None:
        usable = np.abs(rows) < LARGEST
        is_zero = rows == 0
        if not usable.all():
            rows = np.where(usable, rows, 0)
        self.low = np.minimum(self.low, rows.min(axis=1))
        self.high = np.maximum(self.high, rows.max(axis=1))
        self._widen()
        half = self.bins // 2
        index = np.floor(np.ldexp(rows, -self._exponent[:, None].astype(np.int32)) * half)
        index = (index.astype(np.intp) + half + self.bins * np.arange(len(rows))[:, None]).ravel()
        size, shape = self._counts.size, self._counts.shape
        # Zeros are counted apart: after a ReLU they would drag their bin's mean down.
        counts = (rows != 0) if weights is None else (rows != 0) * weights
        self._zeros += (is_zero if weights is None else is_zero * weights).sum(axis=1)
        self._counts += np.bincount(index, counts.ravel(), size).reshape(shape)
        self._sums += np.bincount(index, (rows * counts).ravel(), size).reshape(shape)

    def merge(self, other: Histogram) -> None:
        """Add the counts of ``other``, which is widened on the way."""
        self.low = other.low = np.minimum(self.low, other.low)
        self.high = other.high = np.maximum(self.high, other.high)
        self._widen()
        other._widen()
        for name in ("_counts", "_sums", "_zeros"):
            setattr(self, name, getattr(self, name) + getattr(other, name))

    def _widen(self) -> None:
        # Ends are powers of two, so old bins merge into new ones exactly.
        bound = np.maximum(-self.low, self.high)
        needed = np.where(bound > 0, np.frexp(bound)[1], self._exponent)
        half = self.bins // 2
        for channel in np.flatnonzero(needed > self._exponent):
            doublings = min(needed[channel] - self._exponent[channel], 30)
            merged = (np.arange(-half, half) >> doublings) + half
            for table in (self._counts, self._sums):
                table[channel] = np.bincount(merged, table[channel], minlength=self.bins)
            self._exponent[channel] = needed[channel]

    def _means(self) -> ndarray:
        return (self._sums / np.where(self._counts > 0, self._counts, 1)).astype(np.float32)

    def typical_magnitude(self) -> float:
        """The sum of the squares over that of the magnitudes."""
        return float((self._sums * self._means()).sum() / max(np.abs(self._sums).sum(), 1e-300))

    def least_error(
        self, grid: IntGrid, importance: Callable[[ndarray], ndarray] | None = None
    ) -> tuple[ndarray, ndarray]:
        """``importance`` says how much the error of each of some values counts."""
        if grid.steps * 16 > self.bins:  # The bins cannot resolve so fine a grid.
            return self.low, self.high
        values = np.column_stack([self._means(), np.zeros_like(self.low)])
        counts = np.column_stack([self._counts, self._zeros])
        used = counts.any(axis=0)
        values, counts = values[:, used], counts[:, used]
        counts = counts if importance is None else counts * importance(values)
        return _search(grid, values, counts, self.low, self.high)


def least_error_range(
    grid: IntGrid, rows: ndarray, importance: ndarray | None = None
) -> tuple[ndarray, ndarray]:
    """The range of each row on which ``grid`` makes the least squared error, or weighted one."""
    at_once = max(_CHUNK // 4 // rows.shape[1], 1)
    if len(rows) > at_once:  # The search reads its rows many times, so they should stay in cache.
        chunks = (slice(start, start + at_once) for start in range(0, len(rows), at_once))
        ends = (
            least_error_range(grid, rows[at], None if importance is None else importance[at])
            for at in chunks
        )
        low, high = zip(*ends)
        return np.concatenate(low), np.concatenate(high)
    if rows.shape[1] > _TENSOR_BINS and importance is None:
        histogram = Histogram(len(rows))
        histogram.add(rows)
        return histogram.least_error(grid)
    usable = np.abs(rows) < LARGEST
    rows = np.where(usable, rows, 0)
    counts = usable if importance is None else usable * importance
    return _search(grid, rows, counts, rows.min(axis=1, initial=0), rows.max(axis=1, initial=0))


def _search(
    grid: IntGrid, values: ndarray, counts: ndarray, low: ndarray, high: ndarray
) -> tuple[ndarray, ndarray]:
    best = np.array(grid.cover(host, low, high))
    unit = np.maximum(np.abs(best).max(axis=0), np.float32(1e-37))
    values, best, counts = values / unit[:, None], best / unit, counts.astype(np.float32)
    widest = np.abs(best)
    least = _squared_error(grid, values, counts, best)
    moves = [(1, 1)] if grid.symmetric or not low.any() else [(1, 1), (1, 0), (0, 1)]
    for moved in moves:
        for sweep in _SWEEPS:
            start = best
            for factor in sweep:
                factors = (factor ** np.array(moved))[:, None].astype(np.float32)
                candidate = np.clip(start * factors, -widest, widest)
                error = _squared_error(grid, values, counts, candidate)
                best = np.where(error < least, candidate, best)
                least = np.minimum(error, least)
    return best[0] * unit, best[1] * unit


def _squared_error(grid: IntGrid, values: ndarray, counts: ndarray, ends: ndarray) -> ndarray:
    scale, low, high = (part[:, None] for part in grid.fit(host, *ends))
    offset = low - np.floor(low)
    error = values / np.where(scale > 0, scale, 1) - offset
    error -= np.rint(np.clip(error, low - offset, high - offset))
    error *= error
    return np.einsum("cn,cn->c", error, counts) * scale[:, 0] ** 2
