"""Bias correction: giving each layer the mean output that it has in float.

Rounding shifts the mean of a layer's input too, above all in flat areas, where all values round
the same way. One pass corrects each layer before it computes the next one's input. But a
shift may also come from a few large values that do not matter and were clipped, and correcting that
spoils all others. So the held-out data decides whether the inputs' shifts are corrected.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import paddle
from numpy import ndarray
from paddle import Tensor, nn

from .._paddle.ranks import gather_objects, replica_groups
from .._paddle.snapshot import eager, temporary_eval
from .._paddle.structure import as_array
from .._runtime.input_mean import InputMean
from .._runtime.modes import unrounded, without_range_warnings
from .._runtime.ports import ports_of
from ..wrappers._operands import KernelMath
from ..wrappers._weighted import WeightedWrapper
from .adapting import watch_input
from .batches import Arguments, run_batch
from .distance import FloatDistance
from .moments import Mean

_CLEARLY_BETTER = 0.93
"""The shifts of the inputs are known only from a few examples, and those of the weights exactly."""


class BiasCorrection:
    """Make it while the model has its float weights, and apply it once all ranges are set."""

    def __init__(self, model: nn.Layer, call: Arguments | None, distance: FloatDistance) -> None:
        self._model, self._call, self._distance = model, call, distance
        means = {layer: Mean(layer) for layer in _corrected_layers(model)}
        if means and call is not None:
            with temporary_eval(model), unrounded(model), eager(), paddle.no_grad():
                for layer, mean in means.items():
                    watch_input(layer, mean.add)
                run_batch(model, 0, call)
        found = {layer: _of_all_ranks(mean) for layer, mean in means.items()}
        self._in_float = {layer: mean for layer, mean in found.items() if mean is not None}
        self._is_single = {layer: means[layer].calls == 1 for layer in self._in_float}

    def apply_means(self) -> None:
        """For the rounding of the weights alone."""
        for layer, mean in self._in_float.items():
            layer.input_mean_site.store(mean, mean)

    def apply_shifts(self, of_weights: float) -> float:
        """From the distance that ``apply_means`` left. Returns the distance that it leaves."""
        verdicts = gather_objects([*self._is_single.values()], replica_groups())
        # A layer that runs twice has one bias for both inputs.
        layers = [layer for layer, *each in zip(self._is_single, *verdicts) if all(each)]
        if not layers or self._call is None:
            return of_weights
        states = [layer for layer in self._model.sublayers() if isinstance(layer, InputMean)]
        with temporary_eval(self._model, keeping=states), eager(), paddle.no_grad():
            without_range_warnings(self._model)
            for layer in layers:
                watch_input(layer, functools.partial(self._correct, layer))
            run_batch(self._model, 0, self._call)
        if (of_both := self._distance.measure()) < _CLEARLY_BETTER * of_weights:
            return of_both
        self.apply_means()
        return of_weights

    def _correct(self, layer: WeightedWrapper, x: Tensor) -> None:
        mean = Mean(layer)
        mean.add(x)
        if (rounded := _of_all_ranks(mean)) is not None:
            layer.input_mean_site.store(rounded, self._in_float[layer])


def hold_corrections(model: nn.Layer) -> None:
    """Make the corrections of compensated weights constants.

    Such weights lie on their levels, so training moves them a long way before any level changes.
    A correction that followed them would move the outputs meanwhile, and not as the gradient says.
    """
    shifts = {}
    with temporary_eval(model), eager(), paddle.no_grad():
        for layer in _corrected_layers(model):
            site, math, calls = layer.weight_site, KernelMath(layer), ports_of(layer).calls
            rounds_alike = len(calls) == 1 or not any(call.affines for call in calls)
            is_fitted = site.is_on and site.repairs.is_compensated and math.corrects_bias()
            if is_fitted and rounds_alike and site.can_repair("bias_shift"):
                shifts[site] = as_array(math.bias_correction(math.weights(site)))
    for site, shift in shifts.items():
        site.repair("bias_shift", shift)


def _corrected_layers(model: nn.Layer) -> list[Any]:
    layers = model.sublayers(include_self=True)
    return [x for x in layers if "input_mean_site" in x._sub_layers and x._is_stock()]


def _of_all_ranks(mean: Mean) -> ndarray | None:
    sums, counts = zip(*gather_objects((mean.sums, mean.count), replica_groups()))
    return np.asarray(sum(sums) / sum(counts)) if sum(counts) else None
