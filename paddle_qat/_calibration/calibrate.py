"""``calibrate``: ranges from unlabelled data."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import paddle
from paddle import Tensor, nn
from tqdm.auto import tqdm

from .._checks import check_choice, check_flag, check_number, first_few
from .._paddle.ranks import gather_objects, replica_groups
from .._paddle.snapshot import borrowed, eager, rollback_on_error
from .._plugin import Plugin, Starter
from .._runtime.modes import require_quantized, sites_of
from .._runtime.seen_inputs import keep_inputs
from .._runtime.site import Site
from .._runtime.sync import share_starts
from ..quantizers import Quantizer
from .adapting import adapt, adaptable_layers, watch_input
from .batches import Arguments, bytes_of, calls_with_progress, run_batch
from .bias_correction import BiasCorrection
from .equalising import equalisable, equalise, scaled_parameters
from .importance import Gradients
from .observer import Observer
from .pieces import Piece, Sample, joined, metering, within
from .scores import Scores
from .widening import Widening

_COST_TO_WEIGH, _COST_TO_CORRECT, _COST_TO_ADAPT = 8e7, 1.6e8, 6e8
"""Of the sample. A line of text costs about 3e6, and so does a photograph in ResNet-18."""
_COST_TO_COUNT = 3e8
_LARGEST_TO_WEIGH = 6e7
"""A call that cannot be cut, and costs more, gets no backward pass."""
_LEAST_ERROR = ("mse", "output")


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
    with rollback_on_error(model, [*_plugin_tensors(model), *adapted]):
        sample = Sample(model, _COST_TO_ADAPT if layers else 2 * _COST_TO_CORRECT)
        observers = _count_values(model, calls_with_progress(model, batches), method, sample)
        if readers:
            calls = within(sample.pieces, _COST_TO_ADAPT)
            equalise(model, readers, lambda: calls)
            observers = _count_values(model, calls, method, Sample(model, 0))
        _fit(model, observers, sample.pieces, method, layers)
        for observer in observers:
            observer.merge(replica_groups())
            observer.set_range(percentile)
        correction = BiasCorrection(model, joined(model, sample.pieces, _COST_TO_CORRECT))
        adapt(model, layers, lambda: within(sample.pieces, _COST_TO_ADAPT))
        correction.apply()
    if sample.whole is not None:
        keep_inputs(model, sample.whole, "calibration inputs")
    _warn_of_missing_ranges(model, observers)
    odd = [str(each.quantizer.site) for each in observers if each.has_odd_batches]
    if odd and method in _LEAST_ERROR:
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
def _collecting(collectors: dict[Quantizer, Any]) -> Iterator[None]:
    for quantizer, collector in collectors.items():
        quantizer.collector = collector
    try:
        yield
    finally:
        for quantizer in collectors:
            del quantizer.collector


def _count_values(
    model: nn.Layer, calls: Iterable[Arguments], method: str, sample: Sample
) -> list[Observer]:
    """Eval mode for the model, training mode for its plug-ins, which keep what they learn."""
    groups, plugins = replica_groups(), _plugins(model)
    observers = [Observer(layer, method) for layer in plugins if isinstance(layer, Quantizer)]
    starters = [each for each in plugins if isinstance(each, Plugin) and isinstance(each, Starter)]
    waiting = [starter for starter in starters if groups and not starter.has_started()]
    with (
        borrowed(model, keeping=plugins),
        eager(),
        paddle.no_grad(),
        _collecting({observer.quantizer: observer for observer in observers}),
        metering(model) as cost,
    ):
        for plugin in plugins:
            plugin.training = True
        for starter in waiting:
            starter.keep_samples()
        rate = spent = total = 0.0
        for index, call in enumerate(calls):
            # Past so much data, ranges hardly move, so an ever smaller share of it is counted.
            thinning = max(total / _COST_TO_COUNT, 1) if method in _LEAST_ERROR else 1
            if thinning == 1 or spent <= _COST_TO_COUNT * (1 + math.log(thinning)):
                for observer in observers:
                    observer.share = 1 / thinning
                cost()
                run_batch(model, index, call)
                own = cost()
                rate, spent = own / max(bytes_of(call), 1), spent + own
            sample.offer(call, rate * bytes_of(call))
            total += rate * bytes_of(call)
    if waiting:
        share_starts(waiting, [starter.take_samples() for starter in waiting], groups)
    return observers


def _fit(
    model: nn.Layer, observers: list[Observer], pieces: list[Piece], method: str, adapted: list[Any]
) -> None:
    """All that comes from the sample: importances, input means and the weights' scales."""
    groups, calls = replica_groups(), within(pieces, _COST_TO_WEIGH)
    layers = (layer for layer in model.sublayers(True) if "input_mean_site" in layer._sub_layers)
    tuned = (x for x in layers if x._is_stock() and Widening.suits(x) and x not in adapted)
    widenings = {layer: Widening(layer) for layer in tuned if method == "output"}
    weighs = method == "output" and bool(calls) and pieces[0].cost <= _LARGEST_TO_WEIGH
    if not (weighs or widenings):
        return
    gradients = Gradients(model, Scores(model, calls[0])) if weighs else None
    collectors = {
        each.quantizer: functools.partial(each.weigh, gradients) if gradients else lambda x, _: x
        for each in observers
    }
    with borrowed(model), eager(), paddle.no_grad(), _collecting(collectors):
        for layer, gatherer in widenings.items():
            watch_input(layer, paddle.no_grad()(gatherer.add))
        for index, call in enumerate(tqdm(calls, "fit ranges", leave=False, delay=5)):
            if gradients is None:
                run_batch(model, index, call)
            elif not gradients.run(index, call):
                gradients = None
    if not all(gather_objects(not any(each.has_odd_batches for each in observers), groups)):
        return
    for widening in widenings.values():
        widening.choose()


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
