"""What calibration keeps of the values at a site, such that one odd batch does not spoil it."""

from __future__ import annotations

import copy
import itertools
import math
from collections import Counter
from typing import NamedTuple

import numpy as np
import paddle
from numpy import ndarray
from paddle import Tensor

from .._kernels.memory import view
from .._kernels.spec import LARGEST
from .._paddle.structure import as_array
from ..quantizers._histogram import Histogram, by_channel

_OCTAVES_PER_TIER = 4
_ODD_TIERS = 2
_ODD_SHARE = 0.02
"""A few batches are odd if their peaks are so many tiers above the rest: 256 to 4,096 times. More
of them are the signal, as speech is among silence."""
_KEPT_BITS = 18
_BODY_SIZE, _TAIL_SHARE = 1 << 14, 512


class Thinned(NamedTuple):
    """Values that stand for a whole tensor. Each array has a row for each channel."""

    values: ndarray
    counts: ndarray
    """How many elements each stands for."""
    positions: ndarray | None

    def take(self, x: Tensor, axis: int | None) -> ndarray:
        """The same elements of another tensor."""
        return by_channel(x, axis) if self.positions is None else _flat(x)[self.positions][None]


def _flat(x: Tensor) -> ndarray:
    """Valid for as long as ``x`` is."""
    is_plain = x.dtype == paddle.float32 and x.place.is_cpu_place() and x.is_contiguous()
    return view(x, [math.prod(x.shape)]) if is_plain else as_array(x).ravel()


def thinned(x: Tensor, axis: int | None) -> Thinned:
    """Of a large tensor: all of the rare values at both ends, and an even sample of the rest."""
    size = math.prod(x.shape)
    if axis is not None or size <= 2 * _BODY_SIZE:
        rows = by_channel(x, axis)
        return Thinned(rows, np.broadcast_to(np.float32(1), rows.shape), None)
    # A stride that shares no factor with the shape visits each channel and column alike.
    stride = next(n for n in itertools.count(size // _BODY_SIZE) if math.gcd(n, size) == 1)
    values = _flat(x)
    body = values[::stride].copy()
    ordered = np.sort(np.append(body[np.abs(body) < LARGEST], np.float32(0)))
    low, high = ordered[[len(ordered) // _TAIL_SHARE, -1 - len(ordered) // _TAIL_SHARE]]
    tails = np.flatnonzero((values < low) | (values > high))
    index = np.append(np.flatnonzero((body >= low) & (body <= high)) * stride, tails)
    counts = np.where(np.arange(len(index)) < len(index) - len(tails), np.float32(stride), 1)
    return Thinned(values[index][None], counts[None], index)


class Tiers:
    """A histogram for each size of batch, since a huge value would leave a common one few bins."""

    def __init__(self) -> None:
        self._histograms: dict[int, Histogram] = {}
        self._batches: Counter[int] = Counter()
        self.batches = 0

    def add(self, rows: ndarray, counts: ndarray) -> None:
        magnitudes = np.abs(rows)
        peak = magnitudes.max(where=magnitudes < LARGEST, initial=0)
        # A batch of zeros has no size, and no say in what is usual.
        tier = int(np.frexp(peak)[1]) // _OCTAVES_PER_TIER if peak else -1000
        self._batches[tier] += bool(peak)
        self.batches += 1
        if tier not in self._histograms:
            self._histograms[tier] = Histogram(len(rows))
        self._histograms[tier].add(rows, counts)

    def merge(self, other: Tiers) -> None:
        self._batches.update(other._batches)
        self.batches = max(self.batches, other.batches)
        for tier, histogram in other._histograms.items():
            if self._histograms.setdefault(tier, histogram) is not histogram:
                self._histograms[tier].merge(histogram)

    def _last_usual_tier(self) -> int:
        tiers = sorted(self._batches.elements()) or [0]
        most_odd = min(max(int(len(tiers) * _ODD_SHARE), 1), (len(tiers) - 1) // 2)
        return tiers[-1 - most_odd] + _ODD_TIERS

    def count_odd(self) -> int:
        return sum(count for tier, count in self._batches.items() if tier > self._last_usual_tier())

    def combined(self, without_odd: bool) -> Histogram:
        last = self._last_usual_tier() if without_odd else max(self._histograms)
        whole, *others = (each for tier, each in self._histograms.items() if tier <= last)
        whole = copy.deepcopy(whole)
        for other in others:
            whole.merge(copy.deepcopy(other))
        return whole


class Quantiles:
    """Counts of the non-zero values by their leading bits, so as fine at 1 as at 1e20."""

    def __init__(self) -> None:
        self._keys: ndarray = np.zeros(0, np.int64)
        self._counts: ndarray = np.zeros(0)
        self._channels = self.batches = 0
        self.tiers = Tiers()

    def add(self, rows: ndarray, counts: ndarray) -> None:
        self._channels, self.batches = len(rows), self.batches + 1
        self.tiers.add(rows, counts)
        leading = np.ascontiguousarray(rows, np.float32).view(np.uint32) >> (32 - _KEPT_BITS)
        keys = leading + (np.arange(len(rows), dtype=np.int64)[:, None] << _KEPT_BITS)
        is_counted = (np.abs(rows) < LARGEST) & (rows != 0)
        self._add(keys[is_counted], counts[is_counted])

    def _add(self, keys: ndarray, counts: ndarray) -> None:
        self._keys, index = np.unique(np.append(self._keys, keys), return_inverse=True)
        self._counts = np.bincount(index, np.append(self._counts, counts))

    def merge(self, other: Quantiles) -> None:
        self.batches = max(self.batches, other.batches)
        self.tiers.merge(other.tiers)
        self._add(other._keys, other._counts)

    def percentile(self, percent: float) -> tuple[ndarray, ndarray]:
        """The range that leaves out ``100 - percent`` of the values at each end."""
        channels, leading = np.divmod(self._keys, 1 << _KEPT_BITS)
        values = ((2 * leading + 1) << (31 - _KEPT_BITS)).astype(np.uint32).view(np.float32)
        low, high = np.zeros((2, self._channels), np.float32)
        for channel in np.unique(channels):
            at = slice(*np.searchsorted(channels, [channel, channel + 1]))
            order = np.argsort(values[at])
            ordered, counts = values[at][order], self._counts[at][order]
            spare = counts.sum() * (1 - percent / 100)
            low[channel] = ordered[(counts.cumsum() > spare).argmax()]
            high[channel] = ordered[::-1][(counts[::-1].cumsum() > spare).argmax()]
        return np.minimum(low, 0), np.maximum(high, 0)
