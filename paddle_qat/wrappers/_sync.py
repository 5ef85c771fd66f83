"""Keeping the ranges of all replicas the same, with one collective for each training pass.

A pass quantizes with ranges that its own batch updated. At its end the ranks exchange what their
batches contributed, and each repeats the update from the earlier state with all of it.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from paddle import nn

from .._kernels import backend_for
from .._plugin import Plugin, Starter
from .._ranks import gather, gather_objects, replica_groups
from ..quantizers._ranges import Range


class RangeSync:
    def __init__(self, model: nn.Layer) -> None:
        self._shared: list[tuple[Plugin, Any]] = []
        self._starters: list[Starter] = []
        for plugin in model.sublayers():
            # Replicas have the same weights, so what comes from weights agrees already.
            if not isinstance(plugin, Plugin) or (plugin.site and plugin.site.role == "weight"):
                continue
            if not plugin.is_synced:  # A part that was quantized earlier looks after its own.
                plugin.is_synced = True
                parts = plugin.sublayers(include_self=True)
                self._shared += [(plugin, p) for p in parts if isinstance(p, Range) and p.share()]
                self._starters += [part for part in parts if isinstance(part, Starter)]
        self._ranges: list[Any] = []
        self._groups: list[Any] = []
        self._before: list[Any] = []
        self._waiting: list[Starter] = []

    def begin(self) -> None:
        self._groups = replica_groups()
        if not self._groups:
            return
        self._ranges = [source for plugin, source in self._shared if not plugin.frozen]
        self._before = [source.begin_pass() for source in self._ranges]
        self._waiting = [
            each for each in self._starters if each.is_on_trial or not each.has_started()
        ]
        for starter in self._waiting:
            starter.keep_samples()

    def end(self, succeeded: bool) -> None:
        groups, self._groups = self._groups, []
        before, self._before = self._before, []
        if not groups:
            return
        samples = [starter.take_samples() for starter in self._waiting]
        if not succeeded:
            return
        began = [bool(own) for own in samples]
        ops = backend_for(self._ranges[0].pending) if self._ranges else None
        if ops is not None:
            parts = [ops.read(source.pending).reshape([-1]) for source in self._ranges]
            flags = [ops.constant(any(began))]
            everyone = ops.read(gather(ops.as_tensor(ops.concatenate(parts + flags)), groups))
            start = 0
            for source, state, part in zip(self._ranges, before, parts):
                stop = start + part.shape[0]
                source.end_pass(state, everyone[:, start:stop].reshape([-1, *source.pending.shape]))
                start = stop
            if self._waiting and not everyone[:, -1].max().item():
                return
        if self._waiting:
            share_starts(self._waiting, samples, groups)


def share_starts(
    starters: list[Starter], samples: list[list[np.ndarray]], groups: list[Any]
) -> None:
    """Start again from the first batches of all ranks. This seldom happens twice to one of them."""
    everyone = gather_objects(samples, groups)
    for index, starter in enumerate(starters):
        if rows := [each for rank in everyone for each in rank[index]]:
            starter.start_from(np.concatenate(rows, axis=1))
