"""Ranking layers by the harm that each does when it alone is quantized."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
from paddle import Tensor, nn

from .._checks import add_context
from .._runtime.ports import has_ports, ports_of
from .inventory import Switch, named_sites, op_name, precisions, weight_sites
from .probing import Prober

Metric = Callable[[nn.Layer], Any]


def sites_by_layer(layers: dict[str, nn.Layer]) -> dict[str, list[Switch]]:
    """A weighted layer answers for its weights and for its input, wherever that is quantized.

    Those are the sites that a rule for the layer changes.
    """
    groups: dict[str, list[Switch]] = {}
    for name, layer in layers.items():
        calls = ports_of(layer).calls if has_ports(layer) else []
        sources = [call.source for call in calls if call.source is not None]
        groups[name] = list(dict.fromkeys([*weight_sites(layer), *sources, *precisions(layer)]))
    taken = {site for sites in groups.values() for site in sites}
    for name, site in named_sites(layers):
        if site not in taken:
            groups.setdefault(op_name(name, site.notes.get("op")), []).append(site)
    return {name: sites for name, sites in groups.items() if sites}


def score(prober: Prober, metric: Metric, switches: Collection[Switch]) -> float:
    prober.model.eval()  # A validation function often ends by switching training back on.
    with prober.trial(switches):
        return value_of(metric, prober.model)


def value_of(metric: Metric, model: nn.Layer) -> float:
    try:
        value = metric(model)
    except Exception as error:
        add_context(error, "This came from metric(model). The model is unchanged.")
        raise
    if isinstance(value, (Tensor, np.ndarray)) and math.prod(value.shape) == 1:
        value = value.item()
    if not isinstance(value, numbers.Real):
        raise TypeError(f"metric(model) must return one number, higher if better, got {value!r}.")
    return float(value)


def ranking(harms: dict[str, float], output_errors: dict[str, float]) -> list[dict[str, Any]]:
    """Worst first. A coarse metric such as accuracy has ties, which the output error breaks."""
    rows = [
        {"layer": name, "harm": math.inf if math.isnan(harm) else harm}
        | {"output_error": output_errors[name]}
        for name, harm in harms.items()
    ]
    return sorted(rows, key=lambda row: (row["harm"], row["output_error"]), reverse=True)
