"""What can be said of a model without data: its sites, its folds and what stays float."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import numpy as np
from paddle import Tensor, nn

from .._kernels import kernel_name, plain
from .._paddle.attributes import get_own
from .._planning.plan import FLOAT_IS_FASTER, FUSED_STATES, NOT_REACHED
from .._runtime.op_specs import OpQuantSpec
from .._runtime.ports import ports_of
from .._runtime.site import Site
from ..preprocess import PACT
from ..quantizers import DSQ, Quantizer
from ..quantizers._paddle_quanter import PaddleQuanter
from ..quantizers._ranges import StoredRange
from ..wrappers._catalog import wrapper_for
from ..wrappers._operands import KernelMath
from ..wrappers._weighted import WeightedWrapper
from .inventory import bits_of, granularity_of, has_int_grid, named_sites, steps_of, weights_of


def describe_site(name: str, layer: nn.Layer, site: Site) -> dict[str, Any]:
    quantizer, preprocess = site.quantizer, site.preprocess
    is_composed = isinstance(quantizer, Quantizer)
    return {
        "layer": name,
        "role": site.info.role,
        "weight": next((w.name for w in weights_of(layer) if w.site is site), None),
        "bits": bits_of(site),
        "preprocess": None if preprocess is None else type(preprocess).__name__,
        "alpha": preprocess.alpha.item() if isinstance(preprocess, PACT) else None,
        "quantizer": getattr(quantizer, "scheme", type(quantizer).__name__),
        "grid": repr(quantizer.grid) if is_composed else None,
        "granularity": granularity_of(quantizer),
        "range": _range(layer, site),
        "unseen": _is_unseen(site) and not site.repairs.is_float,
        "repair": _repair(site),
        "call": 0,
        "op": None,
        "reason": "built directly",
        "rule": None,
    } | site.notes


def _repair(site: Site) -> str | None:
    repairs, gains = site.repairs, site.repairs.gains
    if repairs.is_float:
        return "float is faster" if repairs.float_is_faster else "left float"
    ratio = 1 if gains is None else (gains.max() / gains.min()).item()
    said = {
        f"channel gains of up to {ratio:.0f} times": gains is not None,
        "an offset for each channel": repairs.offsets is not None,
        "rounded with error compensation": repairs.is_compensated,
        "training keeps the BatchNorm statistics": repairs.holds_statistics,
    }
    return "; ".join(words for words, holds in said.items() if holds) or None


def _is_unseen(site: Site) -> bool:
    quantizer = site.quantizer
    if isinstance(quantizer, PaddleQuanter):
        return quantizer.lacks_a_range()
    if isinstance(quantizer, DSQ):
        return site.info.role != "weight" and not quantizer.has_started()
    return isinstance(quantizer, Quantizer) and not quantizer.range.is_known()


def _range(layer: nn.Layer, site: Site) -> list[float] | None:
    """The ends of the grid, over all channels, if they are known without data."""
    quantizer, weight = site.quantizer, None
    if not has_int_grid(quantizer) or not quantizer._prepared:
        return None
    if isinstance(quantizer.range, StoredRange) and not quantizer.range.has_seen_data():
        return None
    if site.info.role == "weight":
        weight = _unrounded_weight(layer, site)
    if weight is None and (quantizer.range.dynamic or site.info.role == "weight"):
        return None
    scale, low, high = (part.numpy() for part in quantizer.qparams(plain, weight))
    return [float(np.min(scale * low)), float(np.max(scale * high))] if scale.any() else None


def _unrounded_weight(layer: nn.Layer, site: Site) -> Tensor | None:
    if KernelMath(layer).weight_factor() is not None or site.repairs.is_compensated:
        return KernelMath(layer).weights(site).unrounded
    weight = next(w.parameter for w in weights_of(layer) if w.site is site)
    return weight if weight is None or site.preprocess is None else site.preprocess(weight)


def folds(layers: dict[str, nn.Layer]) -> list[dict[str, str]]:
    names = {id(layer): name for name, layer in layers.items()}
    return [
        {"layer": name, "batch_norm": names.get(id(layer._fold.norm), layer._fold.norm_name)}
        for name, layer in layers.items()
        if isinstance(layer, WeightedWrapper) and layer._fold is not None
    ]


def ops(layers: dict[str, nn.Layer]) -> dict[OpQuantSpec, dict[str, Any]]:
    """The functional ops that a target runs on integers or folds, and each functional matmul."""
    folded_into: dict[OpQuantSpec, list[str]] = defaultdict(list)
    for name, layer in layers.items():
        calls = ports_of(layer).calls if isinstance(layer, WeightedWrapper) else []
        for affines in filter(None, (call.affines for call in calls)):
            for chain in filter(None, (affines.before, affines.after)):
                for step in chain.steps:
                    folded_into[step].append(name)
    return {
        step: {
            "name": step.name,
            "op": step.op,
            "integer": step.is_integer,
            "operand_bits": [bits_of(source) for source in step.sources if source],
            "folded_into": folded_into[step],
        }
        for layer in layers.values()
        for step in steps_of(layer)
    }


def _is_wrapped(layer: nn.Layer | None) -> bool:
    return isinstance(layer, WeightedWrapper)


def _lacks_weight_sites(layer: nn.Layer) -> bool:
    return {weight.site for weight in weights_of(layer)} == {None}


def skipped(layers: dict[str, nn.Layer]) -> list[dict[str, str]]:
    notes: dict[tuple[str, str], None] = {}
    for prefix, layer in layers.items():
        for skip in get_own(layer, "_left_float", ()):
            name = ".".join(part for part in (prefix, skip.layer) if part)
            # A later call of ``quantize`` may have taken a layer that an earlier one skipped.
            if skip.reason in (NOT_REACHED, FUSED_STATES) or not _is_wrapped(layers.get(name)):
                notes[name, skip.reason] = None
    for name, site in named_sites(layers):
        if site.repairs.float_is_faster:
            notes[name, FLOAT_IS_FASTER] = None
        elif site.repairs.is_float:
            notes[name, f"calibrate left {site.info} float, since it did outsize harm"] = None
    explained = {name for name, _ in notes}
    for name, layer in layers.items():
        if name in explained:
            continue
        if wrapper_for(layer) and not _is_wrapped(layer):
            notes[name, "quantize was not called on it"] = None
        elif isinstance(layer, WeightedWrapper) and _lacks_weight_sites(layer):
            notes[name, "its weight stays float: weight_bits is None"] = None
    return [{"layer": name, "reason": reason} for name, reason in notes]


def kernel(model: nn.Layer) -> str | None:
    parameters = model.parameters()
    return kernel_name(parameters[0]) if parameters else None
