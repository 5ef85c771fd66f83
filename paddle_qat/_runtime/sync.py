"""Keeping the ranges of all replicas the same, with one collective for each training pass.

A pass quantizes with ranges that its own batch updated. At its end the ranks exchange what their
batches contributed, and each repeats the update from the earlier state with all of it.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from typing import Any

import numpy as np
import paddle
from paddle import nn

from .._kernels import Array, backend_for, plain
from .._paddle.attributes import set_own
from .._paddle.ranks import gather, gather_objects, replica_groups
from .._plugin import DataInitialized, Plugin
from ..quantizers._batched import states_of
from ..quantizers._ranges import MovingAverage, Range


class RangeSync:
    def __init__(self, model: nn.Layer) -> None:
        self._shared: list[tuple[Plugin, Any]] = []
        self._starters: list[DataInitialized] = []
        for plugin in model.sublayers():
            # Replicas have the same weights, so what comes from weights agrees already.
            if not isinstance(plugin, Plugin) or (plugin.site and plugin.site.role == "weight"):
                continue
            if not plugin.is_synced:  # A part that was quantized earlier looks after its own.
                plugin.is_synced = True
                parts = plugin.sublayers(include_self=True)
                self._shared += [(plugin, p) for p in parts if isinstance(p, Range) and p.share()]
                self._starters += [part for part in parts if isinstance(part, DataInitialized)]
        self._ranges: list[Any] = []
        self._averages: list[_Averages] = []
        self._groups: list[Any] = []
        self._before: list[Any] = []
        self._waiting: list[DataInitialized] = []

    @functools.cached_property
    def _kinds(self) -> list[int | None]:
        """A number for each range that is updated together with others of that number."""
        numbers: dict[Any, int] = {}
        return [
            numbers.setdefault((source.momentum, source.start, source.grid), len(numbers))
            if type(source) is MovingAverage and source.channels == 1
            else None
            for _, source in self._shared
        ]

    def begin(self) -> None:
        self._groups = replica_groups()
        if not self._groups:
            return
        alike: dict[Any, list[Any]] = defaultdict(list)
        for (plugin, source), kind in zip(self._shared, self._kinds):
            if not plugin.frozen:
                alike[None if source.is_traced else kind].append(source)
        self._ranges = alike.pop(None, [])
        self._averages = [_Averages(ranges) for ranges in alike.values()]
        self._before = [source.begin_pass() for source in self._ranges]
        self._waiting = [
            each for each in self._starters if each.may_restart or not each.has_started()
        ]
        for starter in self._waiting:
            starter.keep_samples()

    def end(self, succeeded: bool) -> None:
        groups, self._groups = self._groups, []
        before, self._before = self._before, []
        if not groups:
            return
        samples = [starter.take_samples() for starter in self._waiting]
        parts = [each.summary() for each in self._averages]
        if not succeeded:
            return
        if everything := [*self._ranges, *(each.ranges[0] for each in self._averages)]:
            ops = backend_for(everything[0].pending)
            parts += [ops.read(source.pending) for source in self._ranges]
            flat = [*(part.reshape([-1]) for part in parts), ops.constant(any(samples))]
            everyone = ops.read(gather(ops.as_tensor(ops.concatenate(flat)), groups))
            stops = list(itertools.accumulate(part.shape[0] for part in flat))
            ends = zip([0, *stops], stops)
            rows = [everyone[:, slice(*at)].reshape([-1, *p.shape]) for p, at in zip(parts, ends)]
            for averages in self._averages:
                averages.redo(rows.pop(0))
            for source, state, summaries in zip(self._ranges, before, rows):
                source.end_pass(state, summaries)
            if self._waiting and not everyone[:, -1].max().item():
                return
        if self._waiting:
            share_starts(self._waiting, samples, groups)


class _Averages:
    """Moving averages of one kind, as the columns of one for the length of a pass."""

    def __init__(self, ranges: list[Any]) -> None:
        self.ranges = ranges
        self._ops = backend_for(ranges[0].pending)
        self._before = states_of(self._ops, ranges)
        self._seen: list[list[Any]] = [[] for _ in ranges]
        for source, seen in zip(ranges, self._seen):
            set_own(source, seen=seen)

    def summary(self) -> Array:
        ops, counts = self._ops, []
        ends: list[Array] = []
        zero = ops.constant(0.0)
        for source, seen in zip(self.ranges, self._seen):
            set_own(source, seen=None)
            if source.is_traced:  # For the first time, in this very pass.
                seen.append(tuple(ops.read(source.pending)[:2]))
            low, high = seen[0] if seen else (zero, zero)
            for other in seen[1:]:
                low, high = ops.minimum(low, other[0]), ops.maximum(high, other[1])
            ends += low, high
            counts.append(bool(seen))
        low, high = ops.concatenate(ends).reshape([-1, 2]).T
        is_seen = np.array(counts, np.float32)
        if ops is plain:
            is_seen = plain.full_like(low, 1.0) if is_seen.all() else paddle.to_tensor(is_seen)
        return ops.stack([*self.ranges[0].grid.cover(ops, low, high), is_seen])

    def redo(self, summaries: Array) -> None:
        ops, first = self._ops, self.ranges[0]
        state = first.updated(ops, self._before, first._merged(ops, summaries))
        ops.write_columns([source._buffers["state"] for source in self.ranges], state)


def share_starts(
    starters: list[DataInitialized], samples: list[list[np.ndarray]], groups: list[Any]
) -> None:
    """Start again from the first batches of all ranks. This seldom happens twice to one of them."""
    everyone = gather_objects(samples, groups)
    for index, starter in enumerate(starters):
        if rows := [each for rank in everyone for each in rank[index]]:
            starter.start_from(np.concatenate(rows, axis=1))
