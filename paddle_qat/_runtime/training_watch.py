"""Hooks that look on as a model trains, for what would otherwise go wrong in silence."""

from __future__ import annotations

import warnings
from typing import Any

import paddle
from paddle import nn

from .._paddle.attributes import get_own, set_own
from .._paddle.compiling import entry_point, is_tracing
from .._paddle.hooks import add_hook
from .._paddle.recompute import is_recomputing
from .._paddle.structure import is_float_tensor, tensors_in
from .landmarks import Landmarks
from .optimizer_watch import has_stepped
from .restarts import RangeCheck

_PASSES_TO_LOOK_AT = (3, 30, 300)
"""Finding the optimizer takes a while."""


class TrainingWatch:
    def __init__(self) -> None:
        self.landmarks = Landmarks()
        self.last_call: tuple[Any, Any] | None = None
        self._passes, self._is_watching = 0, False
        self._range_check: RangeCheck | None = None
        self._expects_gradients = True

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts afresh, and no pickle holds the user's data."""
        return TrainingWatch, ()

    def attach(self, model: nn.Layer) -> None:
        """After all other hooks, so that these are outermost."""
        set_own(model, _training_watch=self)
        add_hook(model, self.begin, pre=True, first=True)
        add_hook(model, self.end, pre=False, first=False, always=True)

    @entry_point
    def begin(self, model: nn.Layer, args: Any, kwargs: Any = None) -> None:
        if is_tracing() or not model.training or is_recomputing():
            return
        self.last_call, self._is_watching = (args, kwargs or {}), True
        self._passes += 1
        if self._passes == 1:
            self._range_check = RangeCheck.of(model)
        if self._passes <= 2:
            self.landmarks.note(model)
        if self._range_check is not None:
            self._range_check.begin()
        if self._expects_gradients and self._passes in _PASSES_TO_LOOK_AT:
            self._look_for_gradients(model)

    @entry_point
    def end(self, model: nn.Layer, args: Any, output: Any) -> None:
        if not self._is_watching or is_tracing():
            return
        self._is_watching = False
        if self._range_check is not None and self._range_check.end():
            self._range_check = None
        if self._expects_gradients and self._passes < _PASSES_TO_LOOK_AT[0]:
            outputs = [y for y in tensors_in(output).values() if is_float_tensor(y)]
            is_cut_off = outputs and all(y.stop_gradient for y in outputs)
            if is_cut_off and paddle.is_grad_enabled() and _trainable(model):
                self._warn("In training mode, the model returns nothing that has a gradient")

    def _look_for_gradients(self, model: nn.Layer) -> None:
        parameters = _trainable(model)
        if not paddle.is_grad_enabled():
            return
        if any(p.grad is not None for p in parameters) or self.landmarks.have_moved():
            self._expects_gradients = False
        elif has_stepped(parameters):
            self._warn("The optimizer has stepped, but no parameter of the model has a gradient")

    def _warn(self, finding: str) -> None:
        self._expects_gradients = False
        warnings.warn(
            f"{finding}, so training changes nothing. Compute the loss from the tensors in front "
            "of any NMS, argmax, top-k, detach() or numpy(), and call backward() on it.",
            stacklevel=2,
        )


def _trainable(model: nn.Layer) -> list[paddle.Tensor]:
    return [parameter for parameter in model.parameters() if not parameter.stop_gradient]


def watch_of(layer: nn.Layer) -> TrainingWatch | None:
    return get_own(layer, "_training_watch")


def begin_anew(model: nn.Layer) -> None:
    """After a calibration, what follows is another training."""
    for watch in filter(None, map(watch_of, model.sublayers(include_self=True))):
        TrainingWatch.__init__(watch)
