"""The weights that ``finetune`` leaves as they are in a large model.

A copy for the teacher, gradients and Adam's moments would take five times the model's memory, and
small steps seldom move a weight to another level. These weights are still rounded to fit the data.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from paddle import Tensor, nn

from .._calibration.pipeline import overwritten
from .._paddle.autograd import frozen
from .._paddle.spilling import saved_tensors_spilled
from .._planning.scope import named_layers
from .._runtime.modes import is_large
from .._runtime.originals import is_overwritten
from ..wrappers._weighted import WeightedWrapper

_LEAST_VALUES = 1 << 16
"""Smaller matrices go on learning."""


class FixedWeights:
    def __init__(self, model: nn.Layer) -> None:
        self._model = model
        layers = named_layers(model).values() if is_large(model) else ()
        slots = [(x, key, p) for x in layers for key, p in x._parameters.items() if p is not None]
        changed = {id(p) for layer, key, p in slots if is_overwritten(layer, key)}
        large = {id(p): p for _, _, p in slots if p.ndim > 1 and int(p.size) >= _LEAST_VALUES}
        # Where most of the model is frozen, the user has chosen what learns, as adapters do.
        is_chosen = sum(int(p.size) * (1 if p.stop_gradient else -1) for p in large.values()) > 0
        self._by_id = {
            key: p
            for key, p in large.items()
            if key not in changed and (p.stop_gradient or not is_chosen)
        }

    @property
    def tensors(self) -> list[Tensor]:
        return list(self._by_id.values())

    def has(self, parameter: Tensor | None) -> bool:
        return id(parameter) in self._by_id

    def allow_fitting(self, layer: WeightedWrapper) -> bool:
        return not any(map(self.has, overwritten([layer])))

    @contextmanager
    def while_others_learn(self) -> Iterator[None]:
        if not self._by_id:
            yield
            return
        try:
            with frozen(self.tensors), saved_tensors_spilled(self._model.parameters()):
                self._let_ranges_follow()
                yield
        finally:
            self._let_ranges_follow()

    def _let_ranges_follow(self) -> None:
        for layer in self._model.sublayers(include_self=True):
            weight = layer._parameters.get("weight")
            if self.has(weight) and "weight_site" in layer._sub_layers:
                layer.weight_site.follow(weight)
