"""Choosing a gain for each channel, so that one grid serves them all.

The weights that read a channel are divided by its gain. Those then differ more, unless they are
depthwise, so each group takes the share of the remedy with the least harm in all. It takes none if
that saves less than the ops cost which the gains would add to the file.
"""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray
from paddle import Tensor

from .._paddle.overrides import original
from .._paddle.ranks import gather_objects
from .._paddle.structure import as_array
from .._runtime.ports import ports_of
from .._runtime.repairs import GainGroup
from .._runtime.site import Site
from ..quantizers import Fixed, Quantizer
from ..quantizers._histogram import by_channel
from ..wrappers._weighted import WeightedWrapper
from .channel_harm import PER_OCTAVE, ChannelHarm
from .moments import as_matrices
from .observer import Ends, Observer
from .progress import progress
from .sensitivity import EqualSay, Gradients

_SHARES = np.linspace(0, 1, 5)
_MOVES = np.array(sorted(range(-3 * PER_OCTAVE, 13 * PER_OCTAVE), key=abs))
_ROUNDS = 3
_INTEGER_OP, _FUSED_OP, _FLOAT_OP, _FLOAT_LAYER = 0.001, 0.01, 0.1, 0.5
"""The share of all harm that is worth one more op in the file. Runtimes whose convolutions return
float fuse a multiplication."""
_HARMLESS, _FAINT = 0.03**2, 1e-9


class Reader:
    """A layer that reads a site which may get gains, and how much its outputs matter."""

    def __init__(self, layer: WeightedWrapper) -> None:
        self.layer = layer
        self._squares: Any = 0.0
        self._say = EqualSay()

    def weigh(self, gradients: Gradients, args: Any, kwargs: Any) -> Any:
        """In place of the layer's ``_compute``."""
        return gradients.watch(original(self.layer, "_compute")(args, kwargs), self._note)

    def _note(self, gradient: Tensor) -> None:
        rows = by_channel(gradient, self.layer._channels(self.layer, "output", ())[0])
        squares = np.einsum("cn,cn->c", rows, rows).astype(np.float64)
        if share := self._say.share_of(squares):
            self._squares = self._squares + squares * share

    def merge(self, groups: list[Any]) -> None:
        self._squares = sum(gather_objects(self._squares, groups))
        self._say.merge(groups)

    def harm(self, gains: ndarray, variances: ndarray) -> float:
        """Of rounding its weights, once they are divided by the gains."""
        quantizer = self.layer._sub_layers["weight_site"].quantizer
        if not isinstance(quantizer, Quantizer) or isinstance(quantizer.range, Fixed):
            return math.inf if (gains != 1).any() else 0.0  # Its levels may not follow the weights.
        matrices = np.abs(as_matrices(self.layer, as_array(self.layer.weight)))
        groups, outputs, inputs = matrices.shape
        gains, variances = (each.reshape(groups, 1, -1) for each in (gains, variances))
        largest = (matrices.reshape(groups, outputs, gains.shape[2], -1).max(3) / gains).max(2)
        steps = largest / 2 ** (self.layer._sub_layers["weight_site"].info.bits - 1)
        noise = steps**2 / 12 * (variances * gains**2).mean(axis=2) * inputs
        return float((noise.ravel() * self._squares).sum()) * self._say.unit


class _Choice(NamedTuple):
    log_gains: ndarray
    offsets: ndarray | None
    ends: Ends
    harm: float


class _Member:
    """A site of a group, with its best zero point and width for the gains that were last tried."""

    def __init__(self, observer: Observer, readers: list[Reader]) -> None:
        site, histogram, weights = observer.site, observer.histogram, observer.harm_per_error
        assert site is not None and site.tied is not None and histogram is not None
        self.observer, self.site, self.index = observer, site, site.tied.places
        self._readers = [x for x in readers if ports_of(x.layer).calls[0].source is site]
        window = site.quantizer.window
        if weights is None:  # No gradient came here, but other data may bring one.
            weights = histogram.counts * (
                _FAINT / (histogram.counts * histogram.values() ** 2).sum()
            )
        self.harm = ChannelHarm(
            histogram,
            weights,
            site.quantizer.grid,
            [anchor().item() for anchor in window.anchors] if window else [],
            site.can_repair("offsets"),
        )
        tables, self._rows = self.harm.tables, np.arange(len(self.index))[:, None]
        self._tables = tables.min(axis=0, keepdims=True) if site.can_repair("offsets") else tables
        self.zero_point = int(self._tables.min(axis=2).sum(axis=1).argmin())
        self.width = int(self._tables[self.zero_point].sum(axis=0).argmin())
        values, shares = histogram.values(), histogram.counts / histogram.counts[0].sum()
        mean = (shares * values).sum(axis=(1, 2), keepdims=True)
        self._variances = (shares * np.square(values - mean, dtype=np.float64)).sum(axis=(1, 2))

    def _at(self, tables: ndarray, widths: ndarray) -> ndarray:
        return tables[..., self._rows, widths.clip(0, tables.shape[-1] - 1)]

    def harm_by_move(self) -> ndarray:
        """``[channels, moves]``, with the range as it is."""
        return self._at(self._tables[self.zero_point], self.width - _MOVES[None])

    def fit(self, moves: ndarray) -> float:
        """Choose the range for those gains, and return the harm of the site."""
        widths = np.arange(self._tables.shape[2]) - moves[self.index, None]
        harms = self._at(self._tables, widths).sum(axis=1)
        self.zero_point, self.width = map(int, np.unravel_index(harms.argmin(), harms.shape))
        return float(harms.min())

    def harm_of_weights(self, moves: ndarray) -> float:
        gains = np.exp2(moves[self.index] / PER_OCTAVE)
        return sum(reader.harm(gains, self._variances) for reader in self._readers)

    def choice(self, moves: ndarray) -> _Choice:
        harm, own, zero_point = self.fit(moves), moves[self.index], self.zero_point
        offsets = None
        if self.site.can_repair("offsets"):
            harms = self._at(self.harm.tables, self.width - own[:, None])[:, :, 0]
            zero_point = int(harms[: self.harm.with_zero].sum(axis=1).argmin())
            levels = self.harm.zero_points
            is_better = harms.min(axis=0) < harms[zero_point]
            offsets = (levels[zero_point] - levels[harms.argmin(axis=0)]) * is_better
        return _Choice(own / PER_OCTAVE, offsets, self.harm.ends(zero_point, self.width), harm)


def choose_gains(
    observers: list[Observer], readers: list[Reader], passes: int, is_plain: bool
) -> dict[Observer, Ends]:
    """Set the gains and offsets, and return the ends that go with them.

    ``is_plain`` is for a user who has named another method: no gain then counts as free.
    """
    groups: dict[GainGroup, list[Observer]] = defaultdict(list)
    for observer in observers if passes else ():
        seen = observer.histogram
        if observer.site and observer.site.tied and seen and (seen.high > seen.low).any():
            groups[observer.site.tied.group].append(observer)
    choices, plain, saved = dict[Observer, _Choice](), dict[Observer, _Choice](), {}
    for group, own in progress(groups.items(), "choose gains"):
        members = [_Member(observer, readers) for observer in own]
        moves, saved[group] = _best_moves(group, members)
        choices |= {member.observer: member.choice(moves) for member in members}
        plain |= {member.observer: member.choice(0 * moves) for member in members}
    whole, found = max(sum(each.harm for each in choices.values()), _HARMLESS * passes), {}
    for group, own in groups.items():
        sites = [each.site for each in own if each.site]
        pays = saved[group] > whole * (_price(group, sites[0]) + is_plain * _FLOAT_OP)
        for observer, site in zip(own, sites):
            log_gains, offsets, ends, _ = (choices if pays else plain)[observer]
            if offsets is not None and not is_plain:
                site.repair("offsets", offsets)
            site.repair("log_gains", log_gains)
            if not is_plain and (pays or offsets is not None):
                found[observer] = ends
    return found


def _price(group: GainGroup, site: Site) -> float:
    if site.target is not None and not site.target.rounds_outputs:
        return (group.float_ops + group.float_layers) * _FUSED_OP + group.integer_ops * _INTEGER_OP
    # Offsets are for files that promise no speed, and take float ops anyway.
    ops = 0 if site.can_repair("offsets") else group.float_ops
    return group.integer_ops * _INTEGER_OP + ops * _FLOAT_OP + group.float_layers * _FLOAT_LAYER


def _best_moves(group: GainGroup, members: list[_Member]) -> tuple[ndarray, float]:
    """The logarithms of the gains, in eighths, and the harm that they save."""
    for _ in range(_ROUNDS):
        harms = np.zeros((group.size, len(_MOVES)))
        for member in members:
            np.add.at(harms, member.index, member.harm_by_move())
        moves = _MOVES[harms.argmin(axis=1)]
        for member in members:
            member.fit(moves)
    candidates = [np.rint((moves - moves.min()) * share).astype(int) for share in _SHARES]
    totals = [sum(x.fit(each) + x.harm_of_weights(each) for x in members) for each in candidates]
    return candidates[int(np.argmin(totals))], totals[0] - min(totals)
