"""``calibrate``: ranges from unlabelled data."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterable
from typing import Any

from paddle import Tensor, nn

from .._checks import check_choice, check_flag, check_number, first_few
from .._paddle.compiling import forget_programs
from .._paddle.snapshot import one_thread_at_a_time, rollback_on_error
from .._planning.scope import named_layers
from .._runtime.modes import require_quantized, sites_of
from .._runtime.originals import float_values, keep_originals
from ..wrappers._adapters import adapters_merged
from .adapting import adaptable_layers, compensated_layers, drifted_layers, settle
from .distance import FloatDistance
from .harm import harm_by_site
from .held_statistics import hold_statistics
from .pipeline import overwritten, run_steps
from .ranges import plugins_of
from .sample import Sample

_FAR, _FAR_AT_LOW_BITS = 0.25, 0.5
"""Distances from float that get a warning."""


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
    they are, except that low-bit weights lose what training has added without changing a level.
    Activations get a range and a gain for each channel, and biases are corrected. Below 8 bits, and
    at 8 where it pays, weights are rounded so that their errors cancel. A model still far from
    float gets a few sites left float, which ``summary`` names. It prints one line, with the
    distance from float on a tenth of the data that it held out. A failed call changes nothing.
    Under several ranks, every rank calls it, and all get the ranges of all their batches.

    Args:
        batches: Each is a tensor, an array, or a tuple or dict of inputs. What ``forward`` has
            no parameter for is dropped, so a ``DataLoader`` of ``(input, label)`` works.
        adapt_weights: Round all 8-bit weights in that way. Without a target, that changes them and
            the biases a little.
        method: ``"output"``, the default, takes the range with the least error in the model's
            outputs. ``"mse"`` takes the one with the least squared error of the tensor itself,
            ``"minmax"`` the extremes, and ``"percentile"`` leaves out each end's rarest values.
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
    fitted = adapted or compensated_layers(model)
    is_optional = not adapted and all(x._sub_layers["weight_site"].info.bits >= 8 for x in fitted)
    drifted = drifted_layers(model)
    written = [*_own_state(model), *overwritten(adapted), *(layer.weight for layer in drifted)]
    with one_thread_at_a_time, rollback_on_error(model, written):
        settle(model, drifted)
        floats = float_values(
            model, [*named_layers(model).values()] if overwritten(adapted) else []
        )
        with adapters_merged(model):
            sample = Sample(model, batches, keeps_odd=method == "minmax")
            distance = FloatDistance(model, sample.uncut(sample.held_out))
            reached = run_steps(
                model, sample, distance, fitted, method or "output", percentile, is_optional
            )
            hold_statistics(model)
    keep_originals(floats)
    forget_programs()
    _report(model, sample, distance, reached)
    return model


def _own_state(model: nn.Layer) -> list[Tensor]:
    plugins = [tensor for layer in plugins_of(model) for tensor in layer.state_dict().values()]
    return [*plugins, *(tensor for site in sites_of(model) for tensor in site._buffers.values())]


def _report(model: nn.Layer, sample: Sample, distance: FloatDistance, reached: float) -> None:
    sites = sites_of(model)
    gained = sum(site.repairs.gains is not None for site in sites)
    floats = sum(site.repairs.is_float and not site.repairs.float_is_faster for site in sites)
    print(
        f"calibrate: {len(sites)} sites from {len(sample.batches)} batches, {gained} with gains, "
        f"{floats} left float. The error is {reached:.1%} of the spread of the float outputs.",
        file=sys.stderr,
    )
    if reached <= (_FAR_AT_LOW_BITS if any(site.info.bits < 8 for site in sites) else _FAR):
        return
    harms = harm_by_site(model, sample.held_out, distance)
    worst = [site for site in sites if harms[site] > sum(harms.values()) / 4]
    where = "No one site causes that. Call"
    if worst:
        where = (
            f"Most harm is done at {first_few(str(site.info) for site in worst)}. Give those "
            "more bits or skip them with a Rule, call"
        )
    warnings.warn(
        f"After calibrate, the model's error is still {reached:.0%} of the spread of its "
        f"float outputs. {where} paddle_qat.finetune(model, batches), or train it, before you "
        "ship it.",
        stacklevel=3,
    )
