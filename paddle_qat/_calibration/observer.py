"""Choosing one quantizer's range from all that reaches it."""

from __future__ import annotations

import functools
from typing import Any

import paddle
from numpy import ndarray
from paddle import Tensor

from .._kernels import plain
from .._paddle.ranks import gather_objects
from ..quantizers import GetBounds, IntGrid, Learned, Quantizer
from ..quantizers._histogram import Histogram, by_channel, least_error_range
from ..quantizers._ranges import StoredRange
from ..quantizers._shards import AcrossShards
from .importance import Importances
from .tallies import Quantiles, Tiers


class Observer:
    def __init__(self, quantizer: Quantizer, method: str, importances: Importances | None) -> None:
        self.quantizer, self._method, self._importances = quantizer, method, importances
        self._tally: Any = None
        self._weight: Tensor | None = None
        self._summaries: list[ndarray] = []

    @property
    def has_odd_batches(self) -> bool:
        return isinstance(self._tally, Tiers) and self._tally.count_odd() > 0

    def __call__(self, x: Tensor, sample: Tensor) -> Tensor:
        source, sample = self.quantizer.range, sample.detach()
        if isinstance(source, GetBounds):
            self._summaries.append(paddle.stack(source.summarise(plain, sample, False)).numpy())
        elif isinstance(source, StoredRange) and source.of_weight:
            self._weight = sample
        elif isinstance(source, StoredRange):
            count = functools.partial(self._count, by_channel(sample, source.axis), source.axis)
            if self._importances is not None:
                return self._importances.watch(x, count)
            count(None)
        return x

    def _count(self, rows: ndarray, axis: int | None, importance: Tensor | None) -> None:
        self._tally = self._tally or (Quantiles() if self._method == "percentile" else Tiers())
        self._tally.add(rows, None if importance is None else by_channel(importance, axis))

    def merge(self, groups: list[Any]) -> None:
        """Take in what the other ranks saw."""
        source = self.quantizer.range
        if source.shard_group is not None and not isinstance(source, GetBounds):
            groups = [*groups, paddle.distributed.get_group(source.shard_group)]
        if not groups or source.of_weight or not isinstance(source, (StoredRange, GetBounds)):
            return
        tallies, summaries = zip(*gather_objects((self._tally, self._summaries), groups))
        self._summaries = [summary for rank in summaries for summary in rank]
        self._tally, *others = [each for each in tallies if each is not None] or [None]
        for other in others:
            self._tally.merge(other)

    def set_range(self, percentile: float) -> None:
        source, grid, tally = self.quantizer.range, self.quantizer.grid, self._tally
        seeks_least_error = self._method in ("mse", "output")
        if isinstance(source, GetBounds):
            for summary in self._summaries:
                source.add_statistics(paddle.to_tensor(summary, place=source.bound.place))
            source.update_bounds()
        elif self._weight is not None:
            source.set_ends(self._weight, *self._weight_ends(self._weight, seeks_least_error), 1)
        elif isinstance(tally, Quantiles):
            source.set_ends(None, *tally.percentile(percentile), tally.batches)
        elif tally is not None:
            histogram = tally.combined(without_odd=seeks_least_error)
            is_searched = seeks_least_error and isinstance(grid, IntGrid)
            ends = histogram.least_error(grid) if is_searched else (histogram.low, histogram.high)
            source.set_ends(None, *ends, tally.batches)

    def _weight_ends(self, weight: Tensor, seeks_least_error: bool) -> tuple[ndarray, ndarray]:
        source = self.quantizer.range
        rows, ops = by_channel(weight, source.axis), source.backend(weight)
        rows = ops.whole_rows(rows) if isinstance(ops, AcrossShards) else rows
        if seeks_least_error and isinstance(source, Learned):
            return least_error_range(self.quantizer.grid, rows)
        # A weight range that follows the extremes in training does so here too.
        histogram = Histogram(len(rows))
        histogram.add(rows)
        return histogram.low, histogram.high
