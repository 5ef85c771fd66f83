"""``calibrate``: ranges from unlabelled data."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import paddle
from paddle import Tensor, nn

from .._checks import check_choice, check_flag, check_number, first_few
from .._paddle.ranks import gather_objects, replica_groups
from .._paddle.snapshot import borrowed, eager, rollback_on_error
from .._plugin import Plugin, Starter
from .._runtime.modes import require_quantized, sites_of
from .._runtime.site import Site
from .._runtime.sync import share_starts
from ..quantizers import Quantizer
from .adapting import adapt, adaptable_layers, watch_input
from .batches import Arguments, repeatable_calls, run_batch
from .equalising import equalisable, equalise, scaled_parameters
from .importance import Importances
from .moments import Mean
from .observer import Observer
from .widening import Widening


def calibrate(
    model: nn.Layer,
    batches: Iterable[Any],
    *,
    adapt_weights: bool = False,
    method: str | None = None,
    percentile: float = 99.99,
) -> nn.Layer:
    """Set the model's ranges from ``batches``, without labels, and return it.

    The model runs over the batches in float and in eval mode. Its mode stays as it is, and so do
    its weights and BatchNorm statistics unless they are adapted. A failed call changes nothing.
    Under several ranks, every rank calls it, and all get the ranges of all their batches.

    Args:
        batches: Each is a tensor, an array, or a tuple or dict of inputs. What ``forward`` has
            no parameter for is dropped, so a ``DataLoader`` of ``(input, label)`` works.
        adapt_weights: Also round the weights so that later columns make up for the errors of
            earlier ones on this data, and correct the biases. With a target it first evens out
            the channels between layers. Training can go on from the result.
        method: ``"mse"`` takes the range with the least squared error. ``"output"`` weighs each
            error by its effect on the model's output, which takes a backward pass for each batch.
            ``"minmax"`` takes the extremes, and ``"percentile"`` leaves out the rarest values at
            each end. The default is ``"output"`` with a target, and ``"mse"`` without.
        percentile: The share of non-zero values, in percent, that each end keeps.

    Examples:
        >>> model = paddle_qat.quantize(paddle.vision.models.LeNet())
        >>> model = calibrate(model, [paddle.rand([8, 1, 28, 28])])
    """
    require_quantized(model, "calibrate")
    if method is None:
        method = "output" if any(site.target for site in sites_of(model)) else "mse"
    check_choice("method", method, ("mse", "output", "minmax", "percentile"))
    check_number("percentile", percentile, "a number from 50 to 100", 50, 100)
    layers = adaptable_layers(model) if check_flag("adapt_weights", adapt_weights) else []
    adapted = [p for layer in layers for p in layer.parameters(include_sublayers=False)]
    readers = equalisable(layers)
    adapted += [parameter for reader in readers for parameter in scaled_parameters(reader)]
    with (
        rollback_on_error(model, [*_plugin_tensors(model), *adapted]),
        repeatable_calls(model, batches, repeats=bool(layers)) as calls,
    ):
        equalise(model, readers, calls)
        observers = _observe(model, calls(), method, adapted=layers)
        for observer in observers:
            observer.merge(replica_groups())
            observer.set_range(percentile)
        adapt(model, layers, calls)
    _warn_of_missing_ranges(model, observers)
    odd = [str(each.quantizer.site) for each in observers if each.has_odd_batches]
    if odd and method in ("mse", "output"):
        warnings.warn(
            f"calibrate left out batches whose values are hundreds of times the usual, at "
            f"{first_few(odd)}. If they are real, pass method='minmax'.",
            stacklevel=2,
        )
    return model


def _plugin_tensors(model: nn.Layer) -> list[Tensor]:
    return [tensor for layer in _plugins(model) for tensor in layer.state_dict().values()]


def _plugins(model: nn.Layer) -> list[nn.Layer]:
    """The plug-ins of each site, and any of ours that the user put in the model directly."""
    layers = model.sublayers(include_self=True)
    holders = [layer for layer in layers if isinstance(layer, (Site, Plugin))]
    parts = (part for holder in holders for part in holder.sublayers(include_self=True))
    return [part for part in dict.fromkeys(parts) if not isinstance(part, Site)]


@contextmanager
def _observing(
    model: nn.Layer, method: str, importances: Importances | None
) -> Iterator[list[Observer]]:
    """Eval mode for the model, training mode for its plug-ins, which keep what they learn."""
    plugins = _plugins(model)
    observers = [
        Observer(layer, method, importances) for layer in plugins if isinstance(layer, Quantizer)
    ]
    with (
        borrowed(model, keeping=plugins),
        eager(),
        paddle.set_grad_enabled(importances is not None),
    ):
        for plugin in plugins:
            plugin.training = True
        for observer in observers:
            observer.quantizer.collector = observer
        try:
            yield observers
        finally:
            for observer in observers:
                del observer.quantizer.collector


def _observe(
    model: nn.Layer, calls: Iterable[Arguments], method: str, adapted: list[Any]
) -> list[Observer]:
    groups, importances = replica_groups(), Importances() if method == "output" else None
    starters = [
        layer
        for layer in _plugins(model)
        if isinstance(layer, Plugin) and isinstance(layer, Starter)
    ]
    waiting = [starter for starter in starters if groups and not starter.has_started()]
    layers = (layer for layer in model.sublayers(True) if "input_mean_site" in layer._sub_layers)
    means = {layer: Mean(layer) for layer in layers if layer._is_stock()}
    tuned = (layer for layer in means if Widening.suits(layer) and layer not in adapted)
    widenings = {layer: Widening(layer) for layer in tuned if method == "output"}
    with _observing(model, method, importances) as observers:
        for layer, widening in widenings.items():
            watch_input(layer, paddle.no_grad()(widening.add))
        for starter in waiting:
            starter.keep_samples()
        for layer, mean in means.items():
            watch_input(layer, mean.add)
        for index, call in enumerate(calls):
            output = run_batch(model, index, call)
            if importances is not None:
                importances.settle(output)
    if waiting:
        share_starts(waiting, [starter.take_samples() for starter in waiting], groups)
    if not all(gather_objects(not any(each.has_odd_batches for each in observers), groups)):
        return observers
    for widening in widenings.values():
        widening.choose()
    for layer, mean in means.items():
        sums, counts = zip(*gather_objects((mean.sums, mean.count), groups))
        if sum(counts):
            layer.input_mean_site.store(sum(sums) / sum(counts))
    return observers


def _warn_of_missing_ranges(model: nn.Layer, observers: list[Observer]) -> None:
    optional = {site.quantizer for site in sites_of(model) if site.is_optional}
    missing = [
        str(observer.quantizer.site or "a quantizer")
        for observer in observers
        if not observer.quantizer.range.is_known() and observer.quantizer not in optional
    ]
    if missing:
        warnings.warn(
            f"calibrate found no range for {first_few(missing)}: the batches did not "
            "reach them in eval mode, or brought them only zeros, NaN or infinity. They pass "
            "values on in float until they see other data.",
            stacklevel=3,
        )
