"""Giving a site's channels like ranges, so that one grid serves them all.

A channel is multiplied by its gain on its way into the grid, and the weights that read it are
divided by it. Those then differ more, unless they are depthwise, so each site takes the share of
the remedy for which the two errors together are least.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import paddle
from numpy import ndarray
from paddle import Tensor, nn

from .._kernels.spec import LARGEST
from .._paddle.ranks import gather_objects, replica_groups
from .._paddle.snapshot import eager, temporary_eval
from .._paddle.structure import as_array
from .._runtime.modes import sites_of
from .._runtime.repairs import GAIN_STEP
from .._runtime.site import Site
from ..quantizers._histogram import by_channel
from ..wrappers._weighted import WeightedWrapper
from .adapting import watch_input
from .batches import Arguments, run_batch
from .moments import as_matrices
from .observer import collecting

_SHARES = (0.0, 0.25, 0.5, 0.75, 1.0)
_LARGEST_GAIN, _LARGEST_OVER_MEDIAN = 32.0, 4.0
"""A channel that the batches leave all but silent may be louder on other data."""


class Proposal(NamedTuple):
    log_gains: ndarray
    benefit: float
    """The squared error of the layers that read the site, over what it would be with the gains."""


def propose_gains(model: nn.Layer, calls: list[Arguments], only_free: bool) -> dict[Site, Proposal]:
    """``only_free`` is for sites whose gains the layer in front takes in, for free."""
    readers: dict[Site, list[WeightedWrapper]] = defaultdict(list)
    for layer in model.sublayers(include_self=True):
        call = layer._ports.calls[0] if isinstance(layer, WeightedWrapper) else None
        site = call and (call.sole_maker is not None or not only_free) and call.source
        is_open = site and site.is_on and site.preprocess is None and site.repairs.gains is None
        if site and is_open and site.can_repair("log_gains"):
            readers[site].append(layer)
    seen = {site: _Channels(site) for site in readers}
    collectors = {site.quantizer: seen.get(site, lambda x, _: x) for site in sites_of(model)}
    if seen:
        with temporary_eval(model), eager(), paddle.no_grad(), collecting(collectors):
            for site, layers in readers.items():
                for layer in layers:
                    watch_input(
                        layer, functools.partial(seen[site].check_reader, layers[-1] is layer)
                    )
            for index, arguments in enumerate(calls):
                run_batch(model, index, arguments)
    return {
        site: _proposal(site, readers[site], channels)
        for site, channels in seen.items()
        if channels.merge(replica_groups())
    }


class _Channels:
    """The extremes and the mean square of each channel of a site."""

    def __init__(self, site: Site) -> None:
        self._axis, self._is_direct = site.gain_axis, True
        self.low, self.high, self.squares = np.zeros((3, *site.log_gains.shape))
        self.count = 0
        self._last: Tensor | None = None

    def __call__(self, x: Tensor, sample: Tensor) -> Tensor:
        self._last = x
        if not -x.ndim <= self._axis < x.ndim or x.shape[self._axis] != len(self.low):
            self._is_direct = False
            return x
        rows = by_channel(sample, self._axis)
        rows = np.where(np.abs(rows) < LARGEST, rows, 0)
        self.low = np.minimum(self.low, rows.min(axis=1, initial=0))
        self.high = np.maximum(self.high, rows.max(axis=1, initial=0))
        self.squares = self.squares + np.einsum("cn,cn->c", rows, rows)
        self.count += rows.shape[1]
        return x

    def check_reader(self, is_last: bool, x: Tensor) -> None:
        """Behind a reshape or a pool, the file would have to undo the gains in float."""
        if self._last is not None and x.dtype == self._last.dtype:
            self._is_direct &= x is self._last
        self._last = None if is_last else self._last

    def merge(self, groups: list[Any]) -> bool:
        """Whether the site can have gains."""
        own = self.low, self.high, self.squares, self.count, self._is_direct
        lows, highs, squares, counts, are_direct = zip(*gather_objects(own, groups))
        self.low, self.high = np.min(lows, axis=0), np.max(highs, axis=0)
        self.squares, self.count = np.sum(squares, axis=0), sum(counts)
        return all(are_direct) and bool((self.high > self.low).any())


def _proposal(site: Site, readers: list[WeightedWrapper], seen: _Channels) -> Proposal:
    is_alive = seen.high > seen.low
    peaks = np.maximum(seen.high, -seen.low)
    with np.errstate(divide="ignore", invalid="ignore"):
        room = peaks.max() / peaks
    most = max(_LARGEST_GAIN, _LARGEST_OVER_MEDIAN * np.median(room[is_alive]))
    room = np.where(is_alive, np.minimum(room, most), 1)
    power = seen.squares / seen.count

    def error(share: float) -> float:
        gains = room**share
        ends = (seen.low * gains).min(keepdims=True), (seen.high * gains).max(keepdims=True)
        low, high = site.quantizer.grid.cover(np, *ends)
        step = (high - low).item() / 2**site.info.bits
        return sum(_error_of(layer, gains, power, step) for layer in readers) + 1e-300

    errors = [error(share) for share in _SHARES]
    log_gains = np.log2(room) * _SHARES[np.argmin(errors)]
    return Proposal(np.floor(log_gains / GAIN_STEP) * GAIN_STEP, errors[0] / min(errors))


def _error_of(reader: WeightedWrapper, gains: ndarray, power: ndarray, input_step: float) -> float:
    factor = 1 if reader._fold is None else as_array(reader._spread(reader._fold.factor()))
    matrices = np.abs(as_matrices(reader, as_array(reader.weight) * factor))
    groups, outputs, _ = matrices.shape
    gains, power = (each.reshape(groups, 1, -1, 1) for each in (gains, power))
    scaled = matrices.reshape(groups, outputs, gains.shape[2], -1) / gains.astype(np.float32)
    levels = 2 ** (reader._sub_layers["weight_site"].info.bits - 1)
    steps = np.square(scaled.max(axis=(2, 3)) / levels, dtype=np.float64).sum(axis=1)
    of_weights = (steps * (power * gains**2).sum(axis=(1, 2, 3))).sum() * scaled.shape[3]
    return float(input_step**2 * np.square(scaled).sum(dtype=np.float64) + of_weights)
