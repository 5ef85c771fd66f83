"""Choosing one quantizer's range from all that reaches it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import paddle
from numpy import ndarray
from paddle import Tensor

from .._kernels import plain
from .._paddle.ranks import gather_objects
from ..quantizers import GetBounds, IntGrid, Learned, MovingAverage, Quantizer
from ..quantizers._histogram import Histogram, by_channel, least_error_range
from ..quantizers._ranges import StoredRange
from ..quantizers._shards import AcrossShards
from .importance import Gradients, Importance
from .tallies import Quantiles, Tiers, thinned


class Observer:
    def __init__(self, quantizer: Quantizer, method: str) -> None:
        self.quantizer, self._method = quantizer, method
        self.share = 1.0
        """Of the batches, where only some are counted."""
        self._tally: Any = None
        self._importance: Importance | None = None
        self._has_weight = False
        self._summaries: list[ndarray] = []

    @property
    def has_odd_batches(self) -> bool:
        return isinstance(self._tally, Tiers) and self._tally.count_odd() > 0

    @property
    def wants_more(self) -> bool:
        """A weight is seen once, and a dynamic range keeps nothing."""
        source = self.quantizer.range
        return isinstance(source, (GetBounds, StoredRange)) and not self._has_weight

    def __call__(self, x: Tensor, sample: Tensor) -> Tensor:
        source, sample = self.quantizer.range, sample.detach()
        if isinstance(source, GetBounds):
            self._summaries.append(paddle.stack(source.summarise(plain, sample, False)).numpy())
        elif isinstance(source, StoredRange) and source.of_weight:
            if not self._has_weight:  # At once, so that no copy of it is kept.
                source.set_ends(sample, *self._weight_ends(sample), 1)
            self._has_weight = True
        elif isinstance(source, StoredRange):
            self._tally = self._tally or (Quantiles() if self._method == "percentile" else Tiers())
            seen = thinned(sample, source.axis)
            self._tally.add(seen.values, seen.counts / self.share)
        return x

    def weigh(self, gradients: Gradients, x: Tensor, sample: Tensor) -> Tensor:
        """In place of the call itself, once all values have been counted."""
        if self._tally is None:
            return x
        axis = self.quantizer.range.axis
        seen = thinned(sample.detach(), axis)
        importance = self._importance = self._importance or Importance(len(seen.values))
        return gradients.watch(x, lambda grad: importance.add(*seen[:2], seen.take(grad, axis)))

    def merge(self, groups: list[Any]) -> None:
        """Take in what the other ranks saw."""
        source = self.quantizer.range
        if source.shard_group is not None and not isinstance(source, GetBounds):
            groups = [*groups, paddle.distributed.get_group(source.shard_group)]
        if not groups or source.of_weight or not isinstance(source, (StoredRange, GetBounds)):
            return
        own = self._tally, self._importance, self._summaries
        tallies, importances, summaries = zip(*gather_objects(own, groups))
        self._summaries = [summary for rank in summaries for summary in rank]
        self._tally, self._importance = _merged(tallies), _merged(importances)

    @property
    def has_choices(self) -> bool:
        return isinstance(self._tally, Tiers)

    def set_range(self, percentile: float, method: str | None = None) -> None:
        source, grid, tally = self.quantizer.range, self.quantizer.grid, self._tally
        method = method or self._method
        seeks_least_error = self._method in ("mse", "output")
        if isinstance(source, GetBounds):
            for summary in self._summaries:
                source.add_statistics(paddle.to_tensor(summary, place=source.bound.place))
            source.update_bounds()
        elif tally is not None:
            tiers = tally.tiers if isinstance(tally, Quantiles) else tally
            histogram = tiers.combined(without_odd=seeks_least_error)
            ends = extremes = histogram.low, histogram.high
            if isinstance(tally, Quantiles):
                ends = tally.percentile(percentile)
            elif method != "minmax" and isinstance(grid, IntGrid):
                ends = histogram.least_error(grid, self._importance if method == "output" else None)
            source.set_ends(None, *ends, tally.batches)
            if isinstance(source, MovingAverage) and source.keeps_profile:
                source.set_profile(ends, extremes, histogram.typical_magnitude())

    def _weight_ends(self, weight: Tensor) -> tuple[ndarray, ndarray]:
        source = self.quantizer.range
        rows, ops = by_channel(weight, source.axis), source.backend(weight)
        rows = ops.whole_rows(rows) if isinstance(ops, AcrossShards) else rows
        if self._method in ("mse", "output") and isinstance(source, Learned):
            return least_error_range(self.quantizer.grid, rows)
        # A weight range that follows the extremes in training does so here too.
        histogram = Histogram(len(rows))
        histogram.add(rows)
        return histogram.low, histogram.high


def _merged(parts: Iterable[Any]) -> Any:
    whole, *others = [part for part in parts if part is not None] or [None]
    for other in others:
        whole.merge(other)
    return whole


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
