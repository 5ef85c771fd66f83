"""Bringing a quantized model as near to its float self as it will come."""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import paddle
from paddle import nn
from tqdm.auto import tqdm

from .._calibration.adapting import adapt, adaptable_layers
from .._calibration.batches import Arguments, Spool, calls_from
from .._calibration.calibrate import calibrate_for_fitting
from .._calibration.held_statistics import decide_on_statistics
from .._calibration.refitting import pieces_of, refit
from .._calibration.scores import Scores
from .._paddle.attributes import set_own
from .._paddle.snapshot import Snapshot
from .._paddle.structure import tensors_in
from .._runtime.modes import sites_of
from ..quantizers import Quantizer
from ..wrappers._adapters import adapters_merged
from ..wrappers._weighted import WeightedWrapper
from .descent import Descent
from .fixed import FixedWeights
from .output_scales import RATE, OutputScales
from .teacher import FEATURES, Distances, Teacher, own_parameters

_EXAMPLES_FOR_RANGES, _VALUES_FOR_RANGES, _MOST_FOR_RANGES = 32, 1 << 20, 40
_CHECKS = 4


def lacks_ranges(model: nn.Layer) -> bool:
    quantizers = (site.quantizer for site in sites_of(model) if not site.is_optional)
    return any(
        isinstance(each, Quantizer) and not (each._prepared and each.range.is_known())
        for each in quantizers
    )


def spread(count: int, most: int) -> list[int]:
    """Up to ``most`` indices below ``count``, evenly apart."""
    chosen = min(count, most)
    return [(2 * index + 1) * count // (2 * chosen) for index in range(chosen)]


def _batches_for_ranges(call: Arguments) -> int:
    inputs = [x for x in tensors_in(call).values() if x.ndim and x.size]
    examples = max((x.shape[0] for x in inputs), default=1)
    values = max(sum(int(x.size) for x in inputs), 1)
    count = max(_EXAMPLES_FOR_RANGES // examples, _VALUES_FOR_RANGES // values) + 2
    return min(count, _MOST_FOR_RANGES)


def state_of(model: nn.Layer) -> Snapshot:
    tensors = [*model.parameters(), *model.buffers()]
    layers = model.sublayers(include_self=True)
    return Snapshot(layers, [tensor for tensor in tensors if tensor._is_initialized()])


class Recovery:
    """Use in eval mode, so that dropout is off and BatchNorm keeps the statistics that ship."""

    def __init__(self, model: nn.Layer, training: Spool, held_out: Spool) -> None:
        self.model, self.training, self.held_out = model, training, held_out
        self._few = training.part(spread(len(training), _batches_for_ranges(training[0])))
        self._scores = Scores(model, training[0])
        self._fixed = FixedWeights(model)
        self.teacher, self._is_prepared = Teacher(model, self._scores, self._fixed.tensors), False
        self._solved: list[WeightedWrapper] = []
        if lacks_ranges(model):
            self._prepare()
        self.start = self.teacher.held_out(model, held_out)
        self._judged = [name for name in self.start if name != FEATURES] or [*self.start]
        if not self._judged or not all(map(math.isfinite, self.start.values())):
            raise ValueError(
                "finetune has nothing to compare with float: on the batches that it holds out, "
                "the model's outputs and features are NaN, empty or not floats."
            )
        self._best = self._first = state_of(model)
        self.error = 1.0
        """The best state's distance from float, over that of the start."""

    def restore_best(self) -> None:
        self._best.restore()

    def forget_best(self) -> None:
        self.error, self._best = 1.0, self._first

    def keep_if_better(self) -> None:
        distances = self.teacher.held_out(self.model, self.held_out)
        ratios = [
            (distances.get(k, math.inf) + 1e-20) / (self.start[k] + 1e-20) for k in self._judged
        ]
        if np.max(ratios) <= 1 and np.mean(ratios) < self.error:
            self.error, self._best = float(np.mean(ratios)), state_of(self.model)

    def _prepare(self) -> None:
        """The float weights, with ranges and gains for them."""
        self._from_float()
        with adapters_merged(self.model):
            calibrate_for_fitting(self.model, self.training)
        self._is_prepared = True

    def _from_float(self) -> list[WeightedWrapper]:
        """Put the float weights back, and return the layers that can be solved for."""
        for parameter, original in own_parameters(self.model, self.teacher.model):
            parameter.set_value(original)
        for site in (site for site in sites_of(self.model) if site.repairs.is_compensated):
            site.repair("compensation", 0)
        with warnings.catch_warnings():  # Gradient steps serve the layers that it names.
            warnings.simplefilter("ignore")
            return list(filter(self._fixed.allow_fitting, adaptable_layers(self.model)))

    def refit(self) -> None:
        """Solve for each layer's weights in turn."""
        if not self._is_prepared:
            self._prepare()
        self._is_prepared, layers, error = False, self._from_float(), self.error
        with adapters_merged(self.model):
            refit(self.model, layers, pieces_of(self.model, self.training))
        self.keep_if_better()
        self._solved = layers if self.error < error else []

    def hold_statistics(self) -> None:
        decide_on_statistics(self.model, self._scores, self.held_out[0])

    def fit_apart(self) -> None:
        """So that no layer makes up for another, and each can be taken out alone."""
        layers = self._from_float()
        with adapters_merged(self.model):
            adapt(self.model, layers, lambda: calls_from(self.model, self._few))

    def descend(self, steps: int) -> None:
        """From the best state so far. The model is left in the best state after that."""
        self.restore_best()
        with self._fixed.while_others_learn():
            descent = Descent(self.model, self.teacher.model, self._solved, steps)
        scales = OutputScales([layer for layer in self._solved if self._fixed.has(layer.weight)])
        descent.add(scales.parameters, RATE)
        if not (steps and descent):
            return
        sizes = self.teacher.held_out(self.model, self.held_out)
        random, count = np.random.default_rng(0), len(self.training)
        epochs = itertools.chain.from_iterable(map(random.permutation, itertools.repeat(count)))
        checks = {round(steps * (index + 1) / _CHECKS) for index in range(_CHECKS)}
        bar = tqdm(epochs, "finetune", steps, unit="step", leave=False, delay=2)
        with bar, _with_backward(self.model):
            for step, index in zip(range(1, steps + 1), bar):
                with self._fixed.while_others_learn(), scales.applied():
                    call = self.training[index]
                    descent.step(_loss(self.teacher.distances(self.model, index, call), sizes))
                if step in checks:
                    scales.fold()
                    self.keep_if_better()
                    bar.set_postfix_str(f"held-out error {self.error:.2f} of the start's", False)
        self.restore_best()


def _loss(distances: Distances, sizes: dict[str, float]) -> paddle.Tensor | None:
    """Each distance counts alike, whatever its units."""
    terms = [value / sizes[name] for name, value in distances.items() if sizes.get(name, 0) > 0]
    return sum(terms) if terms else None


@contextmanager
def _with_backward(model: nn.Layer) -> Iterator[None]:
    """Fused recurrent layers have a backward pass only in training mode."""
    layers = [layer for layer in model.sublayers(True) if isinstance(layer, nn.layer.rnn.RNNBase)]
    dropouts = [layer.dropout for layer in layers]
    try:
        for layer in layers:
            set_own(layer, training=True, dropout=0.0)
        with paddle.enable_grad():
            yield
    finally:
        for layer, dropout in zip(layers, dropouts):
            set_own(layer, training=False, dropout=dropout)
