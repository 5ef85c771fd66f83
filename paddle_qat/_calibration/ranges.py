"""The step that sets ranges and gains: it counts the values at each site, and weighs them."""

from __future__ import annotations

import functools
import math

import paddle
from paddle import nn

from .._kernels import plain
from .._kernels.spec import LARGEST
from .._paddle.overrides import observe, override
from .._paddle.ranks import gather_objects, replica_groups
from .._paddle.snapshot import eager, temporary_eval
from .._plugin import DataInitialized, Plugin
from .._runtime.modes import sites_of
from .._runtime.ports import ports_of
from .._runtime.site import Site
from .._runtime.sync import share_starts
from ..quantizers import Quantizer
from ..quantizers._ranges import StoredRange
from ..wrappers._operands import KernelMath
from ..wrappers._weighted import WeightedWrapper
from .batches import run_batch
from .distance import FloatDistance
from .gains import Reader, choose_gains
from .observer import LEAST_ERROR, Observer, collecting
from .observing import end_observation, let_quanters_observe
from .pieces import main_shape
from .progress import progress
from .sample import Sample
from .sensitivity import Gradients

_COST_TO_COUNT = 4e8
"""Past so much data, ranges with the least error hardly move."""


def plugins_of(model: nn.Layer) -> list[nn.Layer]:
    """The plug-ins of each site, and any of ours that the user put in the model directly."""
    layers = model.sublayers(include_self=True)
    holders = [layer for layer in layers if isinstance(layer, (Site, Plugin))]
    parts = (part for holder in holders for part in holder.sublayers(include_self=True))
    return [part for part in dict.fromkeys(parts) if not isinstance(part, Site)]


class Ranges:
    def __init__(self, model: nn.Layer, method: str) -> None:
        self._model, self._method, self._plugins = model, method, plugins_of(model)
        sites = {site.quantizer: site for site in sites_of(model)}
        self.observers = [
            Observer(x, method, sites.get(x)) for x in self._plugins if isinstance(x, Quantizer)
        ]
        observed = {x for each in self.observers for x in each.quantizer.sublayers(True)}
        self._has_other_plugins = not observed.issuperset(self._plugins)
        self._weights = [
            (each, site)
            for each in self.observers
            if (site := sites.get(each.quantizer)) and site.info.role == "weight"
            if site.preprocess is None
        ]
        self._examples = 0
        self._layers = [x for x in model.sublayers(True) if isinstance(x, WeightedWrapper)]

    def set(self, sample: Sample, distance: FloatDistance, percentile: float) -> None:
        clips = [x for x in sites_of(self._model) if getattr(x.preprocess, "is_calibrated", False)]
        for site in clips:
            site._sub_layers["preprocess"].set_alpha(LARGEST)
        peaks = self._count(sample, clips)
        tied = {each.site for each in self.observers} - {None}
        readers = [Reader(x) for x in self._layers if ports_of(x).calls[0].source in tied]
        passes = self._weigh(sample, distance, readers)
        for observer in self.observers:
            observer.merge(replica_groups())
        for reader in readers:
            reader.merge(replica_groups())
        examples = sum(gather_objects(self._examples, replica_groups()))
        for observer in self.observers:
            observer.forget_if_rare(examples)
        ends = choose_gains(self.observers, readers, passes, self._method != "output")
        for observer in progress(self.observers, "choose ranges"):
            observer.set_range(percentile, ends.get(observer))
        for reader in readers:
            self._follow_gains(reader.layer)
        for site in clips:
            _set_alpha(site, max(gather_objects(peaks[site], replica_groups())))
        end_observation(self._model)

    def _count(self, sample: Sample, clips: list[Site]) -> dict[Site, float]:
        """Eval mode for the model, training mode for its plug-ins, which keep what they learn.

        Returns the largest magnitude at each of the ``clips``.
        """
        peaks = dict.fromkeys(clips, 0.0)

        def note(site: Site, x: paddle.Tensor, factor: object = None) -> None:
            x = plain.finite_part(site._sub_layers["preprocess"].unpadded(x.astype("float32")))
            peaks[site] = max(peaks[site], x.abs().max().item() if x.size else 0.0)

        model, groups = self._model, replica_groups()
        starters = [
            x for x in self._plugins if isinstance(x, Plugin) and isinstance(x, DataInitialized)
        ]
        waiting = [starter for starter in starters if groups and not starter.has_started()]
        share = min(_COST_TO_COUNT / max(sum(sample.costs), 1), 1)
        count = math.ceil(len(sample.batches) * (share if self._method in LEAST_ERROR else 1))
        chosen = sorted([*dict.fromkeys(piece.number for piece in sample.pieces)][:count])
        with (
            temporary_eval(model, keeping=self._plugins),
            eager(),
            paddle.no_grad(),
            collecting({each.quantizer: each for each in self.observers}),
        ):
            let_quanters_observe(model)
            for site in clips:
                observe(site, "prepare_and_quantize", functools.partial(note, site))
            for plugin in self._plugins:
                plugin.training = True
            for starter in waiting:
                starter.keep_samples()
            for index in progress(chosen, "count values"):
                if self._has_other_plugins or index == chosen[0] or self._wants_more():
                    run_batch(model, index, call := sample.batches[index])
                    self._examples += sum(main_shape(call)[:1])
                    self._pass_over_seen_weights()
        if waiting:
            share_starts(waiting, [starter.take_samples() for starter in waiting], groups)
        return peaks

    def _pass_over_seen_weights(self) -> None:
        """Inside ``temporary_eval``. Their layers then compute as in float, which is quicker."""
        for observer, site in self._weights:
            site.enabled = site.enabled and observer.wants_more

    def _wants_more(self) -> bool:
        return any(each.wants_more for each in self.observers)

    def _weigh(self, sample: Sample, distance: FloatDistance, readers: list[Reader]) -> int:
        """Returns the number of backward passes."""
        model, gradients = self._model, Gradients(self._model, distance)
        if not (
            readers or (self._method == "output" and any(x.is_weighed for x in self.observers))
        ):
            return 0
        collectors = {x.quantizer: functools.partial(x.weigh, gradients) for x in self.observers}
        with temporary_eval(model), eager(), paddle.no_grad(), collecting(collectors):
            self._pass_over_seen_weights()
            for reader in readers:
                override(reader.layer, "_compute", functools.partial(reader.weigh, gradients))
            return gradients.run(sample.pieces)

    def _follow_gains(self, layer: WeightedWrapper) -> None:
        """A weight's stored range was chosen before the weight was divided by the gains."""
        site, math = layer._sub_layers["weight_site"], KernelMath(layer)
        if math.equalised_source() is not None and isinstance(site.quantizer, Quantizer):
            observer = Observer(site.quantizer, self._method)
            if observer.wants_more:
                with paddle.no_grad(), collecting({site.quantizer: observer}):
                    math.weights(site)
                observer.set_range(100)


def _set_alpha(site: Site, peak: float) -> None:
    """To the end of the range that was found behind it, or else to the largest value."""
    source = getattr(site.quantizer, "range", None)
    if isinstance(source, StoredRange) and not source.of_weight and source.is_known():
        peak = source.largest_magnitude()
    if peak > 0:
        site._sub_layers["preprocess"].set_alpha(peak)
    else:
        site._sub_layers["preprocess"].clear()
