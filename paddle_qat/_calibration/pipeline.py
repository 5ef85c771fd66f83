"""The steps of calibration, in their order. ``finetune`` adds gradient steps to them."""

from __future__ import annotations

import warnings

from paddle import Tensor, nn

from .._checks import first_few
from .._runtime.modes import sites_of
from .._runtime.seen_inputs import keep_inputs
from .._runtime.training_watch import begin_anew
from ..wrappers._weighted import WeightedWrapper
from .bias_correction import BiasCorrection, hold_corrections
from .distance import FloatDistance
from .float_sites import leave_float
from .layer_rounding import offset_of
from .moments import Moments
from .observer import Observer
from .pieces import joined
from .ranges import Ranges
from .refitting import refit
from .sample import Sample

_COST_TO_CORRECT = 1e8
_NEAR = 0.05
"""At this distance, solving for 8-bit weights is not worth its time."""
_MOST_INPUTS = 3072
"""Nor is it for a layer with more, whose moments would take a gigabyte."""


def run_steps(
    model: nn.Layer,
    sample: Sample,
    distance: FloatDistance,
    fitted: list[WeightedWrapper],
    method: str = "output",
    percentile: float = 100,
    is_optional: bool = False,
) -> float:
    """Returns the distance from float.

    The weights of the layers ``fitted`` are solved for, or with ``is_optional`` if that pays.
    """
    _forget(model, fitted)
    fitted = [x for x in fitted if not is_optional or Moments.sizes(x)[1] <= _MOST_INPUTS]
    ranges = Ranges(model, method)
    ranges.set(sample, distance, percentile)
    _warn_of_missing_ranges(model, ranges.observers)
    rare = {observer.quantizer for observer in ranges.observers if observer.is_rare}
    for site in sites_of(model):
        if site.quantizer in rare and site.can_repair("left_float"):
            site.repair("left_float", not site.quantizer.range.is_known())
    del ranges
    correction = BiasCorrection(
        model, joined(model, sample.uncut(sample.fitting), _COST_TO_CORRECT), distance
    )
    correction.apply_means()
    curable = [layer._sub_layers["weight_site"] for layer in fitted]
    reached = leave_float(model, sample.held_out, distance, distance.measure(), curable)
    if fitted and (reached > _NEAR or not is_optional):
        refit(model, fitted, sample.fitting)
        correction.apply_means()
        if (after := distance.measure()) < reached or not is_optional:
            reached = after
        else:
            _forget_fit(fitted)
        if any(site.can_repair("left_float") for site in curable):
            reached = leave_float(model, sample.held_out, distance, reached)
    reached = correction.apply_shifts(reached)
    hold_corrections(model)
    begin_anew(model)
    keep_inputs(model, sample.example, "calibration inputs")
    return reached


def _forget(model: nn.Layer, fitted: list[WeightedWrapper]) -> None:
    for site in sites_of(model):
        site.drop_repairs("bias_shift", "left_float", "log_gains", "offsets")
    _forget_fit(fitted)
    for layer in model.sublayers(include_self=True):
        if "input_mean_site" in layer._sub_layers:
            layer.input_mean_site.clear()


def _forget_fit(layers: list[WeightedWrapper]) -> None:
    for layer in layers:
        layer._sub_layers["weight_site"].drop_repairs("compensation")


def overwritten(layers: list[WeightedWrapper]) -> list[Tensor]:
    """The model's own parameters that solving for those layers writes to."""
    own = [x for x in layers if not x._sub_layers["weight_site"].can_repair("compensation")]
    return [x for layer in own for x in (layer.weight, offset_of(layer)) if x is not None]


def _warn_of_missing_ranges(model: nn.Layer, observers: list[Observer]) -> None:
    optional = {site.quantizer for site in sites_of(model) if site.is_optional or not site.is_on}
    missing = [
        str(observer.quantizer.site or "a quantizer")
        for observer in observers
        if not observer.quantizer.range.is_known() and observer.quantizer not in optional
    ]
    if missing:
        warnings.warn(
            f"calibrate found no range for {first_few(missing)}: the batches did not "
            "reach them in eval mode, or brought them only a few values, zeros, NaN or infinity. "
            "They pass values on in float. Calibrate on batches that reach them.",
            stacklevel=4,
        )
