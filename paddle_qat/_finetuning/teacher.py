"""The loss that draws a quantized model towards its float self, whatever its outputs mean."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any

import paddle
from paddle import Tensor, nn
from paddle.nn import functional

from .._calibration.batches import Arguments
from .._calibration.scores import Scores
from .._paddle.hooks import temporary_hooks
from .._paddle.structure import is_float_tensor
from .._planning.scope import named_layers
from .._runtime.modes import disabled
from ..wrappers._catalog import is_in_dataflow
from .distillation import are_probabilities

_TINY = 1e-12


class Teacher:
    def __init__(self, model: nn.Layer, original: nn.Layer, scores: Scores) -> None:
        self._model, self._original, self._scores = model, original, scores
        layers = named_layers(model)
        weighted = {name: layer for name, layer in layers.items() if is_in_dataflow(layer)}
        folds = {name: getattr(layer, "_fold", None) for name, layer in weighted.items()}
        self._watched = [name if fold is None else fold.norm_name for name, fold in folds.items()]
        self._sizes: dict[str, float] = {}

    def loss(self, index: int, call: Arguments) -> Tensor | None:
        """Each term counts alike, whatever its units: it is over its own running mean."""
        terms = []
        for name, term in self._terms(index, call).items():
            if 0 < (value := term.item()) < math.inf:
                size = self._sizes[name] = 0.9 * self._sizes.get(name, value) + 0.1 * value
                terms.append(term / size)
        return sum(terms) if terms else None

    def _terms(self, index: int, call: Arguments) -> dict[str, Tensor]:
        """One or two for each score, and one for the inner features."""
        with paddle.no_grad(), disabled(self._original):
            wanted, wanted_features = self._run(self._original, index, call)
        outputs, features = self._run(self._model, index, call)
        found: dict[str, Tensor] = {}
        for path, y in wanted.items():
            # A detector's boxes come in another number or order, so its features must do.
            if path in outputs and outputs[path].shape == y.shape and y.size:
                found |= _output_terms(f"output {path}", outputs[path], y)
        pairs = [(features[key], y) for key, y in wanted_features.items() if key in features]
        errors = [_squared_error(x, y) for x, y in pairs if x.shape == y.shape and y.size]
        if errors:
            found["features"] = paddle.stack(errors).mean()
        return found

    def _run(self, model: nn.Layer, index: int, call: Arguments) -> tuple[Any, dict[str, Tensor]]:
        features: dict[str, Tensor] = {}

        def note(name: str, layer: nn.Layer, args: Any, y: Any) -> None:
            if is_float_tensor(y):
                features[name] = y.astype("float32").clone()  # The model may go on in place.

        layers = named_layers(model)
        with temporary_hooks() as handles:
            for name in filter(layers.__contains__, self._watched):
                handles.append(
                    layers[name].register_forward_post_hook(functools.partial(note, name))
                )
            outputs = self._scores.run(model, index, call).items()
        return {path: y.astype("float32") for path, y in outputs if is_float_tensor(y)}, features


def own_parameters(model: nn.Layer, original: nn.Layer) -> Iterator[tuple[Tensor, Tensor]]:
    """Each parameter of the user's layers, with that of a copy, unless they share it."""
    originals = named_layers(original)
    for name, layer in named_layers(model).items():
        for key, parameter in layer._parameters.items() if name in originals else ():
            copied = originals[name]._parameters.get(key)
            if parameter is not None and copied is not None and copied is not parameter:
                yield parameter, copied


def _squared_error(x: Tensor, wanted: Tensor) -> Tensor:
    """Over the variance: a common offset, as logits have, says nothing."""
    spread = wanted.square().mean() - wanted.mean().square() * (1 - 1e-4)
    return functional.mse_loss(x, wanted) / (spread + _TINY)


def _output_terms(name: str, y: Tensor, wanted: Tensor) -> dict[str, Tensor]:
    """Rows may be scores of classes, where only the few best count. So they get a KL as well."""
    is_usable = wanted.isfinite()  # Masked logits are minus infinity.
    is_whole = bool(is_usable.all())

    def masked(x: Tensor, fill: float) -> Tensor:
        return x if is_whole else paddle.where(is_usable, x, paddle.full_like(x, fill))

    y, wanted = masked(y, 0), masked(wanted, 0)
    found = {name: _squared_error(y, wanted)}
    if y.ndim in (2, 3) and y.shape[-1] > 1:
        if not are_probabilities(wanted):
            # On the CPU, log_softmax takes several times as long as softmax and log.
            y, wanted = (functional.softmax(masked(each, -1e4) / 2) for each in (y, wanted))
        ratios = (wanted.clip(min=0) + _TINY) / (y.clip(min=0) + _TINY)
        found[f"{name}, as classes"] = (wanted * ratios.log()).sum(-1).mean().abs()
    return found
