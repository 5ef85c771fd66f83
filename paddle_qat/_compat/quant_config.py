"""Paddle 3's ``QuantConfig``, and what it says of each layer of a model."""

from __future__ import annotations

import warnings
from typing import Any, NamedTuple

from paddle import nn, quantization
from paddle.nn.quant.qat import QuantedConv2D, QuantedLinear

from .._checks import first_few, shown
from .._paddle.quanters import configs_by_name_and_type
from .._planning.scope import children, named_layers
from ..wrappers._catalog import WEIGHTED_WRAPPERS

_STANDS_FOR: dict[type, type] = {
    QuantedConv2D: nn.Conv2D,
    QuantedLinear: nn.Linear,
    nn.quant.stub.QuanterStub: nn.quant.Stub,
    **{wrapper: wrapper._stock for wrapper in WEIGHTED_WRAPPERS},
}
"""The quantized classes that a layer mapping may name, and the layers that each is for."""


class QuantConfig(quantization.QuantConfig):
    """Paddle's class of this name: which quanters ``QAT`` and ``PTQ`` give to which layers.

    A layer takes the config of its ``full_name()``, or else that of its exact type, or else its
    parent's. The model's own is the global one.

    Args:
        activation, weight: The global config. Each is the factory of a quanter or an observer,
            anything else that a quantize slot of ``paddle_qat.quantize`` takes, or ``None``.

    Examples:
        >>> from paddle.quantization.quanters import FakeQuanterWithAbsMaxObserver
        >>> config = QuantConfig(activation=None, weight=None)
        >>> config.add_type_config(paddle.nn.Linear, weight=FakeQuanterWithAbsMaxObserver())
    """

    def add_name_config(self, layer_name: Any, activation: Any = None, weight: Any = None) -> None:
        """``layer_name`` is a layer's ``full_name()``, or a list of them."""
        for name in layer_name if isinstance(layer_name, (list, tuple)) else [layer_name]:
            if not isinstance(name, str):
                raise TypeError(f"layer_name must be a layer's full_name(), got {name!r}.")
            super().add_name_config(name, activation, weight)

    def add_type_config(self, layer_type: Any, activation: Any = None, weight: Any = None) -> None:
        """``layer_type`` is a Layer class, or a list of them. Subclasses are not meant."""
        for cls in layer_type if isinstance(layer_type, (list, tuple)) else [layer_type]:
            if not (isinstance(cls, type) and issubclass(cls, nn.Layer)):
                raise TypeError(f"layer_type must be a paddle.nn.Layer class, got {cls!r}.")
            super().add_type_config(cls, activation, weight)


class Choice(NamedTuple):
    """The quanters of one layer."""

    activation: Any
    weight: Any


def choices(config: quantization.QuantConfig, model: nn.Layer) -> dict[str, Choice | None]:
    """For each layer by name, parents first. It is ``None`` where no config reaches."""
    by_name, by_type = configs_by_name_and_type(config)
    layers, found = named_layers(model), {"": config.global_config}
    for name, layer in list(layers.items())[1:]:
        inherited = found.get(name.rpartition(".")[0], config.global_config)
        found[name] = by_name.get(layer.full_name(), by_type.get(type(layer), inherited))
    _warn_of_unused_names(by_name, layers)
    return {name: each and Choice(each.activation, each.weight) for name, each in found.items()}


def _warn_of_unused_names(by_name: dict[str, Any], layers: dict[str, nn.Layer]) -> None:
    known = {layer.full_name() for name, layer in layers.items() if name}
    if unused := [name for name in by_name if name not in known]:
        warnings.warn(
            f"The config for {first_few(map(repr, unused))} has no effect, as in Paddle: no "
            "sublayer of the model has that full_name(). Pass the sublayer to add_layer_config.",
            stacklevel=5,
        )


def is_mapped(config: quantization.QuantConfig, name: str, layer: nn.Layer) -> bool:
    """Whether Paddle would replace the layer by a quantized one."""
    cls = type(layer)
    if cls.__module__.startswith("paddle_qat."):  # Those of a loaded model are stock layers.
        cls = next(base for base in cls.__mro__ if not base.__module__.startswith("paddle_qat."))
    quantized = config.qat_layer_mappings.get(cls)
    if quantized is not None and not issubclass(cls, _STANDS_FOR.get(quantized, ())):
        raise ValueError(
            f"add_qat_layer_mapping({cls.__name__}, {quantized.__name__}) cannot be honoured for "
            f"{shown(name)}: paddle_qat runs each layer's own forward, and no other quantized "
            "class. Remove the mapping. For a convolution, a Linear or an Embedding, "
            "map to its class in paddle_qat.wrappers. For a layer of your own that calls F.conv2d "
            "or F.linear, pass example_inputs and a target. The model is unchanged."
        )
    return quantized is not None


def observed_layers(config: quantization.QuantConfig, model: nn.Layer) -> set[str]:
    """The leaves, whose inputs Paddle quantizes: layers without sublayers, and customized ones."""
    leaves: set[str] = set()
    inside: set[str] = set()
    for name, layer in list(named_layers(model).items())[1:]:
        parent = name.rpartition(".")[0]
        if parent in leaves or parent in inside:
            inside.add(name)
        elif type(layer) in config.customized_leaves or not children(layer):
            leaves.add(name)
    return leaves
