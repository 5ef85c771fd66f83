"""Bringing a quantized model as near to its float self as it will come."""

from __future__ import annotations

import itertools
import math
import warnings

import numpy as np
from paddle import nn

from .._calibration.adapting import adapt, adaptable_layers
from .._calibration.distance import FloatDistance
from .._calibration.pieces import within
from .._calibration.pipeline import run_steps
from .._calibration.progress import progress
from .._calibration.sample import Sample
from .._paddle.layers import with_backward
from .._paddle.snapshot import Snapshot
from .._paddle.structure import has_data
from .._runtime.modes import sites_of
from .._runtime.originals import float_copy
from ..wrappers._adapters import adapters_merged
from ..wrappers._weighted import WeightedWrapper
from .descent import Descent
from .fixed import FixedWeights
from .output_scales import RATE, OutputScales
from .teacher import Teacher, own_parameters

_COST_TO_FIT_APART = 2e8
_CHECKS = 4


def lacks_ranges(model: nn.Layer) -> bool:
    sites = (site for site in sites_of(model) if not site.repairs.is_float)
    return any(site.observes or (site.lacks_a_range() and not site.is_optional) for site in sites)


def state_of(model: nn.Layer) -> Snapshot:
    tensors = [*model.parameters(), *model.buffers()]
    layers = model.sublayers(include_self=True)
    return Snapshot(layers, [tensor for tensor in tensors if has_data(tensor)])


class Recovery:
    """Use in eval mode, so that dropout is off and BatchNorm keeps the statistics that ship."""

    def __init__(self, model: nn.Layer, sample: Sample) -> None:
        self.model, self.sample, self._fixed = model, sample, FixedWeights(model)
        self.original = float_copy(model, self._fixed.tensors)
        self.distance = FloatDistance(model, sample.uncut(sample.held_out), self.original)
        self._solved: list[WeightedWrapper] = []
        if lacks_ranges(model):
            self._from_float()
            with adapters_merged(model):
                run_steps(model, sample, self.distance, [])
        self._start = self.distance.measure()
        if not self.distance.spreads or math.isinf(self._start):
            raise ValueError(
                "finetune has nothing to compare with float: on the batches that it holds out, "
                "the model's outputs are NaN, zero, empty or not floats. Check the batches, and "
                "have the model return its scores."
            )
        self._best = self._first = state_of(model)
        self.error = 1.0
        """The best state's squared distance from float, over that of the start."""

    def restore_best(self) -> None:
        self._best.restore()

    def forget_best(self) -> None:
        self.error, self._best = 1.0, self._first

    def keep_if_better(self, distance: float | None = None) -> None:
        distance = self.distance.measure() if distance is None else distance
        if (error := ((distance + 1e-10) / (self._start + 1e-10)) ** 2) < self.error:
            self.error, self._best = error, state_of(self.model)

    def _from_float(self) -> list[WeightedWrapper]:
        """Put the float weights back, and return the layers that can be solved for."""
        for parameter, original in own_parameters(self.model, self.original):
            parameter.set_value(original)
        for site in (site for site in sites_of(self.model) if site.repairs.is_compensated):
            site.repair("compensation", 0)
        with warnings.catch_warnings():  # Gradient steps serve the layers that it names.
            warnings.simplefilter("ignore")
            return list(filter(self._fixed.allow_fitting, adaptable_layers(self.model)))

    def refit(self) -> None:
        """All of calibration's steps, with each layer's weights solved for."""
        layers, error = self._from_float(), self.error
        with adapters_merged(self.model):
            reached = run_steps(self.model, self.sample, self.distance, layers)
        self.keep_if_better(reached)
        self._solved = layers if self.error < error else []

    def fit_apart(self) -> None:
        """So that no layer makes up for another, and each can be taken out alone."""
        layers = self._from_float()
        with adapters_merged(self.model):
            adapt(self.model, layers, lambda: within(self.sample.fitting, _COST_TO_FIT_APART))

    def descend(self, steps: int) -> None:
        """From the best state so far. The model is left in the best state after that."""
        self.restore_best()
        with self._fixed.while_others_learn():
            descent = Descent(self.model, self.original, self._solved, steps)
        scales = OutputScales([layer for layer in self._solved if self._fixed.has(layer.weight)])
        descent.add(scales.parameters, RATE)
        if not (steps and descent):
            return
        teacher = Teacher(self.model, self.original, self.distance.scores)
        random, pieces = np.random.default_rng(0), self.sample.fitting
        orders = map(random.permutation, itertools.repeat(len(pieces)))
        checks = {round(steps * (index + 1) / _CHECKS) for index in range(_CHECKS)}
        bar = progress(itertools.chain.from_iterable(orders), "finetune", steps)
        with bar, with_backward(self.model):
            for step, index in zip(range(1, steps + 1), bar):
                with self._fixed.while_others_learn(), scales.applied():
                    descent.step(teacher.loss(pieces[index].number, pieces[index].call))
                if step in checks:
                    scales.fold()
                    self.keep_if_better()
                    bar.set_postfix_str(f"held-out error {self.error:.2f} of the start's", False)
        self.restore_best()
