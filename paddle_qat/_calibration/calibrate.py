"""``calibrate``: ranges from unlabelled data."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import Any

from paddle import Tensor, nn

from .._checks import check_choice, check_flag, check_number, first_few
from .._paddle.compiling import forget_programs
from .._paddle.snapshot import rollback_on_error
from .._planning.scope import named_layers
from .._runtime.modes import require_quantized, sites_of
from .._runtime.originals import float_values, keep_originals
from .._runtime.seen_inputs import keep_inputs
from ..wrappers._adapters import adapters_merged
from ..wrappers._weighted import WeightedWrapper
from .adapting import adaptable_layers, compensated_layers
from .batches import calls_with_progress
from .observer import Observer
from .pieces import Sample
from .ranges import LEAST_ERROR, Ranges, plugins_of
from .refitting import cost_to_fit
from .steps import COST_TO_CORRECT, Steps, overwritten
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

    The model runs over the batches in eval mode. Its mode, weights and BatchNorm statistics stay as
    they are. Below 8 bits, weights are rounded so that their errors cancel on the data. A tenth of
    the data is held out, and a step that does not help there is dropped. A model that is far from
    float gets gains for unlike channels, and then a few sites left float, which ``summary`` names.
    A failed call changes nothing.
    Under several ranks, every rank calls it, and all get the ranges of all their batches.

    Args:
        batches: Each is a tensor, an array, or a tuple or dict of inputs. What ``forward`` has
            no parameter for is dropped, so a ``DataLoader`` of ``(input, label)`` works.
        adapt_weights: Round 8-bit weights in that way too, which changes them and the biases a
            little. With a target it also evens out the channels between layers.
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
    if method is not None:
        check_choice("method", method, ("mse", "output", "minmax", "percentile"))
    check_number("percentile", percentile, "a number from 50 to 100", 50, 100)
    adapted = adaptable_layers(model) if check_flag("adapt_weights", adapt_weights) else []
    compensated = compensated_layers(model)
    owners = named_layers(model).values() if overwritten(adapted) else ()
    floats = float_values(model, list(owners))
    with (
        rollback_on_error(model, [*_own_state(model), *overwritten(adapted)]),
        adapters_merged(model),
    ):
        sample = Sample(
            model, cost_to_fit(model) if adapted or compensated else 2 * COST_TO_CORRECT
        )
        ranges, steps = _set_ranges(model, batches, sample, method, percentile, compensated)
        distance = steps.finish(None if method else ranges, compensated)
        if adapted:
            distance = steps.adapt(adapted, adapted == compensated, distance)
        steps.hold_statistics()
    keep_originals(floats)
    forget_programs()
    if sample.whole is not None:
        keep_inputs(model, sample.whole, "calibration inputs")
    _warn_of_missing_ranges(model, ranges.observers)
    odd = [str(each.quantizer.site) for each in ranges.observers if each.has_odd_batches]
    if odd and method in (None, *LEAST_ERROR):
        warnings.warn(
            f"calibrate left out batches whose values are hundreds of times the usual, at "
            f"{first_few(odd)}. If they are real, pass method='minmax'.",
            stacklevel=2,
        )
    elif not odd:
        steps.warn_if_far(distance)
    return model


def calibrate_for_fitting(model: nn.Layer, batches: Iterable[Any]) -> None:
    """All that comes before the weights are solved for."""
    sample = Sample(model, 2 * COST_TO_CORRECT)
    ranges, steps = _set_ranges(model, batches, sample, "output", 100, [])
    steps.equalise(only_free=True)
    steps.finish(ranges, [])
    if sample.whole is not None:
        keep_inputs(model, sample.whole, "calibration inputs")
    _warn_of_missing_ranges(model, ranges.observers)


def _own_state(model: nn.Layer) -> list[Tensor]:
    plugins = [tensor for layer in plugins_of(model) for tensor in layer.state_dict().values()]
    return [*plugins, *(tensor for site in sites_of(model) for tensor in site._buffers.values())]


def _set_ranges(
    model: nn.Layer,
    batches: Iterable[Any],
    sample: Sample,
    method: str | None,
    percentile: float,
    compensated: list[WeightedWrapper],
) -> tuple[Ranges, Steps]:
    """What an earlier call decided is dropped."""
    sites = sites_of(model)
    method = method or ("output" if any(site.target for site in sites) else "mse")
    for site in sites:
        if site.repairs.is_float:
            site.repair("left_float", 0)
        if site.repairs.gains is not None:
            site.repair("log_gains", 0)
    for site in (layer._sub_layers["weight_site"] for layer in compensated):
        if site.repairs.is_compensated:
            site.repair("compensation", 0)
    corrected = [x for x in model.sublayers(True) if "input_mean_site" in x._sub_layers]
    for layer in corrected:
        layer.input_mean_site.clear()
    ranges = Ranges(model, method)
    ranges.count(calls_with_progress(model, batches), sample)
    steps = Steps(model, sample.pieces, method, percentile)
    ranges.weigh(steps.fitting, steps.scores, [x for x in corrected if Widening.suits(x)])
    ranges.choose(percentile)
    return ranges, steps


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
