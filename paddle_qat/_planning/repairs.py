"""Giving sites room for what ``calibrate`` may decide, so that a checkpoint has keys for it."""

from __future__ import annotations

from collections import defaultdict

import numpy as np
from paddle import nn

from .._runtime.input_mean import InputMean
from .._runtime.modes import is_large
from .._runtime.repairs import GainGroup, TiedChannels
from .._runtime.site import Site
from ..quantizers import IntGrid, Quantizer
from ..quantizers._ranges import StoredRange
from ..wrappers._catalog import is_in_dataflow
from ..wrappers._dense import TransposeWrapper
from ..wrappers._embedding import QuantizedEmbedding
from .gain_groups import GainTies, takes_gains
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
    suitable: set[Site] = set()
    is_small = not is_large(layers[""])  # Compensation takes as much memory as the weights.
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
            is_worth_it = quantizer.bits < 8 or (
                is_small and "input_mean_site" in layer._sub_layers
            )
            if is_worth_it and site.info.shards is None and layer._is_stock():
                _add_compensation(layer, site, with_means)
        else:
            is_chosen = settings.act_quantize_layer is not None
            is_stored = isinstance(quantizer.range, StoredRange) and not quantizer.per_channel
            if is_stored and index not in of_ops:
                _add_gains(site, readers[site], planned.tensor is None)
            if is_stored:
                suitable.add(site)
        if quantizer.bits >= 8 and planned.role != "gate":
            site.add_repair("left_float", [1])
            site.is_chosen = is_chosen or planned.rule is not None or site.preprocess is not None
    GainTies(plan, sites, suitable, layers).tie()
    for site in (site for site in sites if site.tied):
        grid, window = site.quantizer.grid, site.quantizer.window
        if window is not None:
            window.site = site
        if site.target is None and 1 < grid.bits < 8 and not grid.symmetric:
            site.add_repair("offsets", site.log_gains.shape)
    # A preprocess needs the true values. Its group has the keys all the same.
    barred = {site.tied.group for site in sites if site.tied and site.preprocess is not None}
    for site in (site for site in sites if site.tied and site.tied.group in barred):
        site.tied = None


def _add_compensation(layer: nn.Layer, site: Site, with_mean: bool) -> None:
    site.add_repair("compensation", list(layer.weight.shape))
    has_mean = with_mean and is_in_dataflow(layer) and not isinstance(layer, TransposeWrapper)
    if has_mean and "input_mean_site" not in layer._sub_layers:
        layer.input_mean_site = InputMean(layer)
    if "input_mean_site" in layer._sub_layers:
        site.add_repair("bias_shift", [layer._channels(layer, "output", ())[1]])


def _add_gains(site: Site, readers: list[nn.Layer], is_untraced: bool) -> None:
    channels = {layer._channels(layer, "input", ()) for layer in readers}
    if len(channels) == 1 and all(takes_gains(x) and x._affines.before is None for x in readers):
        axis, size = channels.pop()
        if size > 1:
            site.gain_axis = axis
            site.add_repair("log_gains", [size])
        if size > 1 and is_untraced:
            site.tied = TiedChannels(GainGroup(size, float_ops=1), np.arange(size))
