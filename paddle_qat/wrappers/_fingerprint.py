"""Telling that nothing has changed which a layer's quantized operands come from."""

from __future__ import annotations

import operator
from types import ModuleType
from typing import Any

from paddle import Tensor, nn

from .._plugin import Plugin
from ..quantizers._window import Window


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
        if isinstance(window := attributes.get("window"), Window):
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
