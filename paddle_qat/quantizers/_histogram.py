"""Choosing a range from data, in memory that does not grow with the data."""

from __future__ import annotations

import numpy as np
from numpy import ndarray
from paddle import Tensor

from .._kernels import host
from .._kernels.spec import LARGEST
from ._grids import IntGrid

_CHUNK = 1 << 18
_OCTAVES_BELOW_MEDIAN = 12
"""Smaller magnitudes count as zero."""
# A coarse sweep down to a sixtieth of the extreme, then a fine one around its best.
_SWEEPS = (0.85 ** np.arange(26), 0.85 ** np.linspace(-0.8, 0.8, 9))


def by_channel(x: Tensor, axis: int | None) -> ndarray:
    """The elements on the host, a row for each channel."""
    values = x.detach().astype("float32").numpy()
    if axis is None:
        return values.reshape(1, -1)
    return np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1)


def _finite(values: ndarray) -> ndarray:
    return np.where(np.abs(values) < LARGEST, values, 0).astype(np.float32, copy=False)


class Histogram:
    """Counts of each channel's finite values by their leading bits, so as fine at 1 as at 1e20.

    Tables are ``[channels, sign, magnitude]``. The negative side is first, and bin 0 holds zero.
    """

    def __init__(self, channels: int, mantissa_bits: int | None = None) -> None:
        self._bits = mantissa_bits or (9 if channels == 1 else 3)
        self.low, self.high = np.zeros((2, channels), np.float32)
        self._first = 0
        # Single precision stops counting at 16 million, which one of many channels never reaches.
        self._tables = {"counts": np.zeros((channels, 2, 1), "f4" if channels > 64 else "f8")}

    @property
    def counts(self) -> ndarray:
        return self._tables["counts"]

    def table(self, name: str) -> ndarray | None:
        return self._tables.get(name)

    @property
    def magnitudes(self) -> ndarray:
        """The middle of each bin."""
        keys = np.arange(self.counts.shape[2], dtype=np.uint32) + self._first
        middles = ((2 * keys + 1) << (22 - self._bits)).astype(np.uint32).view(np.float32)
        return np.append(np.float32(0), middles[1:])

    def values(self) -> ndarray:
        """As a table. The last used bin of a side stands for its extreme."""
        signed = self.magnitudes * np.array([[-1], [1]], np.float32)
        values = np.repeat(signed[None], len(self.low), 0)
        np.put_along_axis(
            values, self.last_bins(), np.stack([self.low, self.high], 1)[..., None], 2
        )
        return values

    def last_bins(self) -> ndarray:
        is_used = self.counts > 0
        is_used[:, :, 0] = True
        return is_used.shape[2] - 1 - is_used[:, :, ::-1].argmax(axis=2)[..., None]

    def extend(self, octaves: int) -> None:
        """Add empty bins above the largest value."""
        if (size := self.counts.shape[2]) > 1:
            self._cover(
                self._first, min(self._first + size + (octaves << self._bits), 240 << self._bits)
            )

    def count(self, rows: ndarray, stride: int = 1) -> None:
        """With a stride, the extremes are counted, and so many values for each one of the rest."""
        if not rows.size:
            return
        ends = np.stack([rows.min(axis=1), rows.max(axis=1)], 1)
        if not np.abs(ends).max() < LARGEST:
            self.count(_finite(rows), stride)
            return
        self.low, self.high = np.minimum(self.low, ends[:, 0]), np.maximum(self.high, ends[:, 1])
        self.add(rows[:, ::stride], counts=stride)
        if stride > 1:
            self.add(ends, counts=1)

    def add(self, rows: ndarray, **weights: ndarray | int) -> None:
        """Sum each of the weights by value, in the table of its name."""
        width = max(_CHUNK // len(rows), 4 * self.counts.shape[2])
        for start in range(0, rows.shape[1], width):
            at = np.s_[:, start : start + width]
            index = self._index(_finite(rows[at]))
            for name, values in weights.items():
                table = self._tables.setdefault(name, np.zeros_like(self.counts))
                own = values[at].ravel() if isinstance(values, ndarray) else values
                np.add.at(table.reshape(-1), index, np.asarray(own, table.dtype))

    def _index(self, rows: ndarray) -> ndarray:
        keys = np.abs(rows).view(np.int32)
        keys >>= 23 - self._bits
        first, last = self._first, int(keys.max())
        if last and self.counts.shape[2] == 1:
            first = max(int(np.median(keys[keys > 0])) - (_OCTAVES_BELOW_MEDIAN << self._bits), 0)
        self._cover(first, last)
        size = self.counts.shape[2]
        np.maximum(keys, first, out=keys)
        keys += (rows > 0) * np.int32(size)
        return np.add(keys, (2 * size * np.arange(len(rows)) - first)[:, None]).ravel()

    def _cover(self, first: int, last: int) -> None:
        """Have bins for those keys. ``first`` is not above the present one, if there is one."""
        size = self.counts.shape[2]
        before = self._first - first if size > 1 else 0
        after = max(last - first + 1 - before - size, 0)
        self._first = first
        for name, table in self._tables.items() if before or after else ():
            wider = np.pad(table, [(0, 0), (0, 0), (before, after)])
            wider[:, :, [0, before]] = wider[:, :, [before, 0]]
            self._tables[name] = wider

    def merge(self, other: Histogram) -> None:
        """Add the counts of ``other``, which is widened on the way."""
        self.low, self.high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        spans = [(x._first, x._first + x.counts.shape[2] - 1) for x in (self, other)]
        firsts, lasts = zip(*([span for span in spans if span[1] > span[0]] or spans))
        for each in (self, other):
            each._cover(min(firsts), max(lasts))
        for name, table in other._tables.items():
            self._tables[name] = self._tables.get(name, 0) + table

    def percentile(self, percent: float) -> tuple[ndarray, ndarray]:
        """The range that leaves out ``100 - percent`` of the non-zero values at each end."""
        values, counts = (
            np.concatenate([table[:, 0, :0:-1], 0 * table[:, 0, :1], table[:, 1, 1:]], axis=1)
            for table in (self.values(), self.counts.astype(np.float64))
        )
        spare, rows = (
            counts.sum(axis=1, keepdims=True) * (1 - percent / 100),
            np.arange(len(values)),
        )
        low = values[rows, (counts.cumsum(axis=1) > spare).argmax(axis=1)]
        high = values[rows, -1 - (counts[:, ::-1].cumsum(axis=1) > spare).argmax(axis=1)]
        return np.minimum(low, 0), np.maximum(high, 0)

    def as_one_channel(
        self, gains: ndarray, weights: ndarray | None = None
    ) -> tuple[Histogram, ndarray]:
        """Of the scaled tensor, with the sums of ``weights`` in its bins."""
        whole = Histogram(1)
        rows = (self.values() * gains[:, None, None]).reshape(1, -1)
        weights = self.counts if weights is None else weights
        used = (weights + self.counts).reshape(1, -1) > 0
        counts, sums = (table.reshape(1, -1)[used][None] for table in (self.counts, weights))
        whole.add(rows[used][None], counts=counts, weights=sums)
        whole.low, whole.high = np.min([self.low * gains], 1), np.max([self.high * gains], 1)
        return whole, whole._tables["weights"]

    def typical_magnitude(self) -> float:
        """The sum of the squares over that of the magnitudes."""
        sums = self.counts * np.abs(self.values(), dtype=np.float64)
        return float((sums * np.abs(self.values())).sum() / max(sums.sum(), 1e-300))

    def least_error(self, grid: IntGrid, weights: ndarray | None = None) -> tuple[ndarray, ndarray]:
        """``weights`` is a table of how much the error of each bin counts."""
        weights = (self.counts if weights is None else weights).reshape(len(self.low), -1)
        used, values = weights.any(axis=0), self.values().reshape(weights.shape)
        weights = weights[:, used] / np.maximum(weights.max(axis=1, keepdims=True), 1e-37)
        return _search(grid, values[:, used], weights, self.low, self.high, 2.0**-self._bits)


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
    if rows.shape[1] > _CHUNK // 16 and importance is None:
        histogram = Histogram(len(rows), 9)
        histogram.count(rows)
        return histogram.least_error(grid)
    usable = np.abs(rows) < LARGEST
    rows = np.where(usable, rows, 0)
    counts = usable if importance is None else usable * importance
    return _search(grid, rows, counts, rows.min(axis=1, initial=0), rows.max(axis=1, initial=0))


def _search(
    grid: IntGrid, values: ndarray, counts: ndarray, low: ndarray, high: ndarray, blur: float = 0
) -> tuple[ndarray, ndarray]:
    """Each value stands for those within ``blur`` of it, as a share of itself."""
    best = np.array(grid.cover(host, low, high))
    unit = np.maximum(np.abs(best).max(axis=0), np.float32(1e-37))
    values, best, counts = values / unit[:, None], best / unit, counts.astype(np.float32)
    widest = np.abs(best)
    if blur:  # A histogram may hold values that are expected, but were not seen.
        expected = np.where(counts > 0, values, 0)
        reach = grid.cover(host, expected.min(axis=1, initial=0), expected.max(axis=1, initial=0))
        widest = np.maximum(widest, np.abs(reach))
    sweeps = [_SWEEPS[0], *([1 / _SWEEPS[0]] if (widest > np.abs(best)).any() else []), _SWEEPS[1]]
    least = _squared_error(grid, values, counts, best, blur)
    moves = [(1, 1)] if grid.symmetric or not low.any() else [(1, 1), (1, 0), (0, 1)]
    for moved in moves:
        for sweep in sweeps:
            start = best
            for factor in sweep:
                factors = (factor ** np.array(moved))[:, None].astype(np.float32)
                candidate = np.clip(start * factors, -widest, widest)
                error = _squared_error(grid, values, counts, candidate, blur)
                best = np.where(error < least, candidate, best)
                least = np.minimum(error, least)
    return best[0] * unit, best[1] * unit


def _squared_error(
    grid: IntGrid, values: ndarray, counts: ndarray, ends: ndarray, blur: float
) -> ndarray:
    scale, low, high = (part[:, None] for part in grid.fit(host, *ends))
    offset = low - np.floor(low)
    steps = values / np.where(scale > 0, scale, 1) - offset
    inside = np.clip(steps, low - offset, high - offset)
    error = np.square(steps - np.rint(inside))
    if blur * grid.steps > 0.25:  # Where a bin spans a step, its middle says nothing of rounding.
        error = np.where((np.abs(steps) * blur > 0.25) & (steps == inside), 1 / 12, error)
    return np.einsum("cn,cn->c", error, counts) * scale[:, 0] ** 2
