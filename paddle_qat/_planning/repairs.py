"""Giving sites room for what ``calibrate`` may decide, so that a checkpoint has keys for it."""

from __future__ import annotations

from collections import defaultdict

from paddle import nn

from .._runtime.input_mean import InputMean
from .._runtime.site import Site
from ..quantizers import IntGrid, Quantizer
from ..quantizers._ranges import StoredRange
from ..wrappers._catalog import is_in_dataflow
from ..wrappers._dense import TransposeWrapper
from ..wrappers._embedding import QuantizedEmbedding
from .plan import Plan


def make_room_for_repairs(
    plan: Plan, sites: list[Site], layers: dict[str, nn.Layer], with_means: bool
) -> None:
    readers: dict[Site, list[nn.Layer]] = defaultdict(list)
    for layer in (layers[name] for name in plan.weighted):
        for call in layer._ports.calls:
            readers[call.source].append(layer)
    of_ops = {index for step in plan.steps.values() for index in step.sources}
    of_ops |= {index for operands in plan.operands.values() for index in operands.values()}
    for index, (planned, site) in enumerate(zip(plan.sites, sites)):
        quantizer, settings = site.quantizer, planned.settings
        if not isinstance(quantizer, Quantizer):
            continue
        if not isinstance(quantizer.grid, IntGrid) or quantizer.mode != "fake_quant":
            continue
        if planned.role == "weight":
            is_chosen = settings.weight_quantize_layer is not None
            layer = layers[planned.ports[0].layer]
            if not (is_in_dataflow(layer) or isinstance(layer, QuantizedEmbedding)):
                continue
            if quantizer.bits < 8 and site.info.shards is None and layer._is_stock():
                _add_compensation(layer, site, with_means)
        else:
            is_chosen = settings.act_quantize_layer is not None
            is_stored = isinstance(quantizer.range, StoredRange) and not quantizer.per_channel
            if is_stored and index not in of_ops:
                _add_gains(site, readers[site])
        if quantizer.bits >= 8 and planned.role != "gate":
            site.add_repair("left_float", [1])
            site.is_chosen = is_chosen or planned.rule is not None or site.preprocess is not None


def _add_compensation(layer: nn.Layer, site: Site, with_mean: bool) -> None:
    site.add_repair("compensation", list(layer.weight.shape))
    has_mean = with_mean and is_in_dataflow(layer) and not isinstance(layer, TransposeWrapper)
    if has_mean and "input_mean_site" not in layer._sub_layers:
        layer.input_mean_site = InputMean(layer)


def _add_gains(site: Site, readers: list[nn.Layer]) -> None:
    channels = {layer._channels(layer, "input", ()) for layer in readers}
    if len(channels) == 1 and all(map(_takes_gains, readers)):
        axis, size = channels.pop()
        if size > 1:
            site.gain_axis = axis
            site.add_repair("log_gains", [size])


def _takes_gains(layer: nn.Layer) -> bool:
    if not is_in_dataflow(layer) or isinstance(layer, TransposeWrapper) or not layer._is_stock():
        return False
    site, (call, *others) = layer.weight_site, layer._ports.calls
    if site is None or site.info.shards is not None or layer._is_aqt_mode() or others:
        return False
    return call.affines is None or call.affines.before is None
