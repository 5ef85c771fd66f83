"""What reaches one quantizer, how much each value matters, and the range that follows."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import paddle
from numpy import ndarray
from paddle import Tensor

from .._kernels import plain
from .._paddle.ranks import gather_objects
from .._runtime.site import Site
from ..preprocess import PACT
from ..quantizers import GetBounds, IntGrid, Learned, MovingAverage, Quantizer
from ..quantizers._histogram import Histogram, by_channel, least_error_range
from ..quantizers._ranges import StoredRange
from ..quantizers._shards import AcrossShards
from .headroom import Headroom
from .sensitivity import EqualSay, Gradients

LEAST_ERROR = ("mse", "output")
Ends = tuple[ndarray, ndarray]

_LEAST_IMPORTANCE = 0.005
"""Of the mean. A gradient holds for small errors only, so no value may be clipped at will."""
_PRIOR_COUNT = 8
_FEWEST_POSITIONS = 16
_ENOUGH_VALUES, _ENOUGH_PER_CHANNEL, _LONGEST_STRIDE = 1 << 14, 64, 7


class Observer:
    is_rare = False

    def __init__(self, quantizer: Quantizer, method: str, site: Site | None = None) -> None:
        self.quantizer, self._method = quantizer, method
        is_tied = site is not None and site.tied and site.is_on and method != "percentile"
        self.site = site if is_tied else None
        """Where it may get gains, for which each channel is counted apart."""
        self._preprocess = None if site is None else site.preprocess
        self.histogram: Histogram | None = None
        self._headroom = Headroom(0 if self.site is None else self.site.log_gains.shape[0])
        self._batches, self._positions, self._say = 0, 0, EqualSay()
        self._summaries: list[ndarray] = []

    @property
    def wants_more(self) -> bool:
        """A weight is seen once, and a dynamic range keeps nothing."""
        source = self.quantizer.range
        is_stored = isinstance(source, (GetBounds, StoredRange))
        return is_stored and not (
            isinstance(source, StoredRange) and source.of_weight and self._batches
        )

    @property
    def is_weighed(self) -> bool:
        source = self.quantizer.range
        return isinstance(source, StoredRange) and not source.of_weight

    def __call__(self, x: Tensor, sample: Tensor) -> Tensor:
        source, sample = self.quantizer.range, sample.detach()
        if isinstance(source, GetBounds):
            self._summaries.append(paddle.stack(source.summarise(plain, sample, False)).numpy())
        elif isinstance(source, StoredRange) and source.of_weight:
            if not self._batches:  # At once, so that no copy of it is kept.
                source.set_ends(sample, *self._weight_ends(sample), 1)
        elif isinstance(source, StoredRange):
            self._count(sample)
        self._batches += 1
        return x

    def _count(self, x: Tensor) -> None:
        if self.site is not None and not _has_channels(self.site, x):
            self._forget_channels()
        channels = self.quantizer.site and self.quantizer.site.channels
        self._positions += int(x.size) // max(channels or sum(x.shape[1:][-1:]), 1)
        rows, is_exact = self._rows(x), self._method == "percentile"
        self.histogram = self.histogram or Histogram(len(rows), 9 if is_exact else None)
        self.histogram.count(rows, 1 if is_exact else _stride(rows))
        if self.site is not None:
            self._headroom.note(rows, x.shape[0])

    def _forget_channels(self) -> None:
        if self.site is not None and self.histogram is not None:
            ones = np.ones(len(self.histogram.low), np.float32)
            self.histogram = self.histogram.as_one_channel(ones)[0]
        self.site = None

    def _rows(self, x: Tensor) -> ndarray:
        return by_channel(
            x, self.quantizer.range.axis if self.site is None else self.site.gain_axis
        )

    def weigh(self, gradients: Gradients, x: Tensor, sample: Tensor) -> Tensor:
        """In place of the call itself, once all values have been counted."""
        histogram = self.histogram
        if histogram is None or (self.site is not None and not _has_channels(self.site, x)):
            return x
        rows = self._rows(sample)
        stride = _stride(rows)
        rows = rows[:, ::stride].copy()

        def note(gradient: Tensor) -> None:
            squares = np.square(self._rows(gradient)[:, ::stride]) * np.float32(stride)
            if share := self._say.share_of(squares):
                squares *= np.float32(min(share, 1e38))
                histogram.add(rows, weighed=stride, squares=squares)

        return gradients.watch(x, note)

    def merge(self, groups: list[Any]) -> None:
        """Take in what the other ranks saw."""
        source = self.quantizer.range
        if source.shard_group is not None and not isinstance(source, GetBounds):
            groups = [*groups, paddle.distributed.get_group(source.shard_group)]
        if not groups or source.of_weight or not isinstance(source, (StoredRange, GetBounds)):
            return
        if any(gather_objects(self.site is None, groups)):
            self._forget_channels()
        self._say.merge(groups)
        for other in gather_objects(self._headroom, groups):
            self._headroom.merge(other)
        self._positions = sum(gather_objects(self._positions, groups))
        own = self.histogram, self._summaries, self._batches
        histograms, summaries, batches = zip(*gather_objects(own, groups))
        self._summaries, self._batches = [each for rank in summaries for each in rank], max(batches)
        self.histogram = _merged(histograms)

    def forget_if_rare(self, examples: int) -> None:
        """A range from a few tokens would clip most others, so the site stays float."""
        if self.histogram is not None and self._positions < min(_FEWEST_POSITIONS, examples / 8):
            self.histogram, self.is_rare = None, True

    @functools.cached_property
    def harm_per_error(self) -> ndarray | None:
        """A table: summed over all backward passes, what a squared error of 1 in each bin costs."""
        assert self.histogram is not None
        unseen = self._unseen()
        squares, weighed = map(self.histogram.table, ("squares", "weighed"))
        if squares is None or weighed is None or not squares.any():
            return None
        overall = squares.sum(dtype=np.float64) / weighed.sum(dtype=np.float64)
        usual = squares.sum((1, 2), np.float64) / np.maximum(weighed.sum((1, 2)), 1)
        usual = (usual + overall * _LEAST_IMPORTANCE)[:, None]
        # Where few values of a size were weighed, they matter as the next smaller ones do.
        means, last = np.empty(squares.shape), np.broadcast_to(usual, squares.shape[:2])
        step = max(squares.shape[2] // 128, 1)
        for at in (slice(start, start + step) for start in range(0, squares.shape[2], step)):
            own, count = (table[:, :, at].sum(axis=2) for table in (squares, weighed))
            last = (own + _PRIOR_COUNT * last) / (count + _PRIOR_COUNT)
            means[:, :, at] = (last + usual * _LEAST_IMPORTANCE)[:, :, None]
        counts = self.histogram.counts
        share = self._say.unit * weighed.sum(dtype=np.float64) / counts.sum(dtype=np.float64)
        return (means * (counts + unseen) * share).astype(np.float32)

    def _unseen(self) -> ndarray:
        assert self.histogram is not None
        odds, sizes = self._headroom.odds(self.histogram), np.abs(self.histogram.values())
        window = self.quantizer.window
        limits = np.abs([[window.low], [window.high]]) if window else np.inf
        if isinstance(self._preprocess, PACT):
            limits = np.minimum(limits, self._preprocess.bound(plain).item())
        return odds * (sizes < limits)

    def set_range(self, percentile: float, ends: Ends | None = None) -> None:
        """``ends`` are those that were found with the site's gains, if it has any."""
        source, grid, histogram = self.quantizer.range, self.quantizer.grid, self.histogram
        if isinstance(source, GetBounds):
            for summary in self._summaries:
                source.add_statistics(paddle.to_tensor(summary, place=source.bound.place))
            source.update_bounds()
        if histogram is None:
            return
        weights = self.harm_per_error if self._method == "output" else None
        if self.site is not None:
            own = self.site.repairs.on_host
            gains = own.gains if own else np.ones(len(histogram.low), np.float32)
            histogram, weights = histogram.as_one_channel(gains, weights)
        extremes = histogram.low, histogram.high
        if self._method == "percentile":
            ends = histogram.percentile(percentile)
        elif self._method == "minmax" or not isinstance(grid, IntGrid):
            ends = extremes
        elif ends is None:
            ends = histogram.least_error(grid, weights)
        source.set_ends(None, *ends, self._batches)
        if isinstance(source, MovingAverage) and source.keeps_profile:
            source.set_profile(ends, extremes, histogram.typical_magnitude())

    def _weight_ends(self, weight: Tensor) -> Ends:
        source = self.quantizer.range
        rows, ops = by_channel(weight, source.axis), source.backend(weight)
        rows = ops.whole_rows(rows) if isinstance(ops, AcrossShards) else rows
        if self._method in LEAST_ERROR and isinstance(source, Learned):
            return least_error_range(self.quantizer.grid, rows)
        # A weight range that follows the extremes in training does so here too.
        histogram = Histogram(len(rows), 1)
        histogram.count(rows)
        return histogram.low, histogram.high


def _stride(rows: ndarray) -> int:
    """Neighbours say much the same. One that shares no factor with the shape visits all columns."""
    least = min(rows.size // _ENOUGH_VALUES, rows.shape[1] // _ENOUGH_PER_CHANNEL, _LONGEST_STRIDE)
    return next(n for n in itertools.count(max(least, 1)) if math.gcd(n, rows.shape[1]) == 1)


def _has_channels(site: Site, x: Tensor) -> bool:
    axis = site.gain_axis
    return -x.ndim <= axis < x.ndim and [x.shape[axis]] == site.log_gains.shape


def _merged(parts: Iterable[Histogram | None]) -> Histogram | None:
    found = [part for part in parts if part is not None]
    for other in found[1:]:
        found[0].merge(other)
    return found[0] if found else None


@contextmanager
def collecting(collectors: dict[Any, Any]) -> Iterator[None]:
    """Each quantizer hands its tensors to its collector, and rounds nothing."""
    quantizers = [each for each in collectors if isinstance(each, Quantizer)]
    for quantizer in quantizers:
        quantizer.collector = collectors[quantizer]
    try:
        yield
    finally:
        for quantizer in quantizers:
            del quantizer.collector
