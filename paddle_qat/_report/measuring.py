"""One walk over the batches, which feeds every measurement of a report."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from paddle import nn

from .._calibration.batches import calls_from, repeatable
from .._calibration.sample import Sample
from .._paddle.attributes import set_own
from .._paddle.overrides import overriding
from .._paddle.snapshot import Snapshot
from .._runtime.input_mean import InputMean
from .._runtime.modes import sites_of
from .._runtime.op_specs import OpQuantSpec
from .._runtime.site import Site
from .cost import CostCounter
from .float_reads import read_in_float
from .inventory import Switch
from .probing import OutputError, Prober, check_comparable, progress_bar
from .sensitivity import Metric, ranking, score
from .statistics import SiteStatistics

_MEASURED = 8
"""So many of the worst layers are also run alone, since harm is an estimate for small errors."""


class Measurements(NamedTuple):
    sites: dict[Site, dict[str, Any]]
    model: dict[str, Any]
    values_of: Callable[[OpQuantSpec], float]
    """How many values a functional op makes for one example."""


def measure(
    layers: dict[str, nn.Layer],
    groups: dict[str, list[Switch]],
    batches: Any,
    metric: Metric | None,
) -> Measurements:
    """The model, ``layers[""]``, must be in ``probe_mode``."""
    prober, costs = Prober(layers[""]), CostCounter(layers)
    statistics = {site: SiteStatistics(site) for site in sites_of(prober.model)}
    model_error = OutputError()
    float_reads: set[Site] = set()
    scores, batches = None, repeatable(prober.model, batches)
    output_errors = _estimated(prober, groups, batches)
    worst = sorted(groups, key=lambda name: -output_errors.get(name, math.inf))
    errors = {name: OutputError() for name in worst[: _MEASURED + len(groups) - len(output_errors)]}
    metric_calls = len(groups) + 2 if metric else 0
    with progress_bar("summary", batches, len(errors) + 1, metric_calls) as progress:
        for index, call in enumerate(calls_from(prober.model, batches)):
            reference = prober.outputs(index, call, ())
            if groups and metric is None:
                check_comparable(reference, index, ", or pass a metric")
            with costs.counting(call), overriding("prepare_and_quantize", statistics):
                model_error.add(prober.outputs(index, call, prober.switches), reference)
            if index == 0 and groups:
                float_reads = read_in_float(prober, layers, call)
            progress.update()
            with _without_drift(prober.model):
                for name, error in errors.items():
                    error.add(prober.outputs(index, call, groups[name]), reference)
                    progress.update()
        harms = output_errors = output_errors | {name: x.value for name, x in errors.items()}
        if metric is not None:
            harms, scores = {}, _scores(prober, metric)
            progress.update(2)
            for name, switches in groups.items():
                with _without_drift(prober.model):
                    harms[name] = scores["float"] - score(prober, metric, switches)
                progress.update()
    return Measurements(
        {
            site: s.result() | {"read_in_float": site in float_reads}
            for site, s in statistics.items()
        },
        {
            "cost": costs.result(),
            "output_error": model_error.value,
            "metric": scores,
            "sensitivity": ranking(harms, output_errors),
        },
        costs.values_per_example,
    )


def _estimated(prober: Prober, groups: dict[str, list[Switch]], batches: Any) -> dict[str, float]:
    """Of the layers for which it can be done, if there are more than are measured anyway."""
    if len(groups) <= _MEASURED:
        return {}
    harms = prober.harms(Sample(prober.model, batches, keeps_odd=True), prober.switches)
    return {
        name: sum(harms[site] for site in sites if isinstance(site, Site))
        for name, sites in groups.items()
        if any(harms.values()) and all(site in harms for site in sites)
    }


@contextmanager
def _without_drift(model: nn.Layer) -> Iterator[None]:
    """A layer that is quantized alone has no earlier layers' errors to make up for."""
    means = [layer for layer in model.sublayers() if isinstance(layer, InputMean)]
    sites = [site for site in sites_of(model) if site.repairs.bias_shift is not None]
    kept = Snapshot(sites, [mean.drift for mean in means])
    for site in sites:
        set_own(site, _repairs=site.repairs._replace(bias_shift=None))
    for mean in means:
        mean.drift.zero_()
    try:
        yield
    finally:
        kept.restore()


def _scores(prober: Prober, metric: Metric) -> dict[str, float]:
    in_float = score(prober, metric, ())
    if not math.isfinite(in_float):
        raise ValueError(
            f"metric(model) is {in_float} in float, so no layer can be compared with it. "
            "Return a finite number, higher if better."
        )
    return {"float": in_float, "quantized": score(prober, metric, prober.switches)}
