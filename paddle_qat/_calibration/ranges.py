"""Choosing ranges: counting the values at each site, and weighing them by their effect."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterable
from typing import Any

import paddle
from paddle import nn
from tqdm.auto import tqdm

from .._paddle.ranks import gather_objects, replica_groups
from .._paddle.snapshot import eager, temporary_eval
from .._plugin import Plugin, Starter
from .._runtime.site import Site
from .._runtime.sync import share_starts
from ..quantizers import Quantizer
from .adapting import watch_input
from .batches import Arguments, bytes_of, run_batch
from .importance import Gradients
from .observer import Observer, collecting
from .pieces import Piece, Sample, metering, within
from .scores import Scores
from .widening import Widening

LEAST_ERROR = ("mse", "output")
_COST_TO_WEIGH, _COST_TO_COUNT = 8e7, 3e8
_LARGEST_TO_WEIGH = 6e7
"""A call that cannot be cut, and costs more, gets no backward pass."""


def plugins_of(model: nn.Layer) -> list[nn.Layer]:
    """The plug-ins of each site, and any of ours that the user put in the model directly."""
    layers = model.sublayers(include_self=True)
    holders = [layer for layer in layers if isinstance(layer, (Site, Plugin))]
    parts = (part for holder in holders for part in holder.sublayers(include_self=True))
    return [part for part in dict.fromkeys(parts) if not isinstance(part, Site)]


class Ranges:
    """Of all of the model's quantizers, or only of those of some sites."""

    def __init__(self, model: nn.Layer, method: str, sites: Collection[Site] | None = None) -> None:
        self._model, self._method = model, method
        plugins = plugins_of(model)
        self._idle = {x: lambda x, _: x for x in plugins if isinstance(x, Quantizer)}
        self._plugins = (
            plugins if sites is None else [x for site in sites for x in site.sublayers()]
        )
        self.observers = [Observer(x, method) for x in self._plugins if isinstance(x, Quantizer)]
        observed = {x for each in self.observers for x in each.quantizer.sublayers(True)}
        self._has_other_plugins = not observed.issuperset(self._plugins)

    def _wants_more(self) -> bool:
        """Whether any plug-in may still learn from a pass."""
        return self._has_other_plugins or any(each.wants_more for each in self.observers)

    def count(self, calls: Iterable[Arguments], sample: Sample | None = None) -> None:
        """Eval mode for the model, training mode for its plug-ins, which keep what they learn."""
        model, groups = self._model, replica_groups()
        starters = [x for x in self._plugins if isinstance(x, Plugin) and isinstance(x, Starter)]
        waiting = [starter for starter in starters if groups and not starter.has_started()]
        with (
            temporary_eval(model, keeping=self._plugins),
            eager(),
            paddle.no_grad(),
            collecting(self._idle | {each.quantizer: each for each in self.observers}),
            metering(model) as cost,
        ):
            for plugin in self._plugins:
                plugin.training = True
            for starter in waiting:
                starter.keep_samples()
            rate = spent = total = 0.0
            for index, call in enumerate(calls):
                # Past so much data, ranges hardly move, so an ever smaller share of it is counted.
                thinning = max(total / _COST_TO_COUNT, 1) if self._method in LEAST_ERROR else 1
                is_due = thinning == 1 or spent <= _COST_TO_COUNT * (1 + math.log(thinning))
                if is_due and (not rate or self._wants_more()):
                    for observer in self.observers:
                        observer.share = 1 / thinning
                    cost()
                    run_batch(model, index, call)
                    own = cost()
                    rate, spent = own / max(bytes_of(call), 1), spent + own
                if sample is not None:
                    sample.offer(call, rate * bytes_of(call))
                total += rate * bytes_of(call)
        if waiting:
            share_starts(waiting, [starter.take_samples() for starter in waiting], groups)

    def weigh(self, pieces: list[Piece], scores: Scores | None, tuned: list[Any]) -> None:
        """Find the importances, and the weights' scales of the layers ``tuned``."""
        model, calls = self._model, within(pieces, _COST_TO_WEIGH)
        widenings = {layer: Widening(layer) for layer in tuned}
        weighs = scores is not None and self._wants_more() and pieces[0].cost <= _LARGEST_TO_WEIGH
        if self._method != "output" or not (weighs or widenings):
            return
        gradients = Gradients(model, scores) if scores and weighs else None
        collectors = {
            each.quantizer: functools.partial(each.weigh, gradients)
            for each in self.observers
            if gradients
        }
        with temporary_eval(model), eager(), paddle.no_grad(), collecting(self._idle | collectors):
            for layer, gatherer in widenings.items():
                watch_input(layer, paddle.no_grad()(gatherer.add))
            for index, call in enumerate(tqdm(calls, "fit ranges", leave=False, delay=5)):
                if gradients is None:
                    run_batch(model, index, call)
                elif not gradients.run(index, call):
                    gradients = None
        is_odd = any(each.has_odd_batches for each in self.observers)
        for widening in () if any(gather_objects(is_odd, replica_groups())) else widenings.values():
            widening.choose()

    def choose(self, percentile: float) -> None:
        for observer in self.observers:
            observer.merge(replica_groups())
            observer.set_range(percentile)

    def choose_again(self, method: str) -> None:
        for observer in self.observers:
            if observer.has_choices:
                observer.set_range(100, method)
