"""Telling that nothing has changed which a layer's quantized operands come from."""

from __future__ import annotations

import operator
from collections.abc import Callable
from types import ModuleType
from typing import Any

import paddle
from paddle import Tensor, nn

from .._kernels import fused_kernel_for
from .._plugin import Plugin
from .._runtime.site import Site
from ..quantizers._saturation import SaturationBounds


class Fingerprint:
    """Layers' attributes by identity, since settings are immutable, and tensors by a hash."""

    def __init__(self, kernel: ModuleType) -> None:
        self._hash = kernel.fingerprint
        self._objects: list[Any] = []
        self._numbers: list[Any] = []
        self.is_steady = True
        """Whether no part of it collects data or trains, and so must run in every pass."""

    def add_values(self, *values: Any) -> None:
        self._numbers += [self._hash(x) if isinstance(x, Tensor) else x for x in values]

    def add_objects(self, *objects: Any) -> None:
        self._objects += objects

    def add_layer(self, layer: nn.Layer) -> None:
        attributes = vars(layer)
        if attributes.get("collector") or (attributes["training"] and isinstance(layer, Plugin)):
            self.is_steady = False
        self._objects += attributes.values()
        self.add_values(*attributes["_parameters"].values(), *attributes["_buffers"].values())
        if isinstance(window := attributes.get("window"), SaturationBounds):
            self.add_values(window.low, window.high, *(anchor() for anchor in window.anchors))

    def add_plugin(self, plugin: nn.Layer) -> None:
        self.add_layer(plugin)
        for part in plugin._sub_layers.values():
            if part is not None:
                self.add_plugin(part)

    def matches(self, other: Fingerprint) -> bool:
        return (
            self._numbers == other._numbers
            and len(self._objects) == len(other._objects)
            and all(map(operator.is_, self._objects, other._objects))
        )


def cached(layer: Any, site: Site, compute: Callable[[Site], Any]) -> Any:
    """In inference on the fused kernel, ``compute(site)`` is kept until its inputs change."""
    call = layer._ports.current
    keeps = layer._keeps_operands and not (layer.training or paddle.is_grad_enabled())
    fingerprint = _fingerprint(layer, site) if keeps else None
    if fingerprint is None:
        call.cached = None
        return compute(site)
    if call.cached is None or not fingerprint.matches(call.cached[0]):
        call.cached = fingerprint, compute(site)
    return call.cached[1]


def _fingerprint(layer: Any, site: Site) -> Fingerprint | None:
    weight, call, fold = layer.weight, layer._ports.current, layer._fold
    kernel = fused_kernel_for(weight)
    if kernel is None or site.training or not site.has_only_builtin_plugins():
        return None
    found, source, affines = Fingerprint(kernel), call.source, call.affines
    found.add_values(weight, getattr(layer, "bias", None), fold)
    for plugin in site._sub_layers.values():
        found.add_plugin(plugin)
    found.add_objects(site.repairs, source and source.repairs)
    if source is not None and (layer._rounds_bias or affines or layer._is_aqt_mode()):
        found.add_values(source.enabled)
        found.add_plugin(source._sub_layers["quantizer"])
    for part in (fold and fold.norm, layer._sub_layers.get("input_mean_site")):
        if part is not None:
            found.add_layer(part)
    for term in affines.before.terms if affines and affines.before else ():
        found.add_values(term.constant, term.bias, term.fits)
    return found if found.is_steady else None
