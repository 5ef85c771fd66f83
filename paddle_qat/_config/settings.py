"""The settings: one vocabulary for ``quantize``, ``Rule`` and ``ImperativeQuantAware``."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, Union

from paddle import nn
from paddle.quantization import BaseQuanter
from paddle.quantization.factory import QuanterFactory

from .._checks import check_bits

LayerSpec = Union[nn.Layer, QuanterFactory, Callable[..., Union[nn.Layer, QuanterFactory]], None]


@dataclass(frozen=True)
class Settings:
    weight_bits: int | None = 8
    activation_bits: int | None = 8
    weight_preprocess_layer: LayerSpec = None
    act_preprocess_layer: LayerSpec = None
    weight_quantize_layer: LayerSpec = None
    act_quantize_layer: LayerSpec = None

    def __post_init__(self) -> None:
        for name in SETTING_NAMES:
            value = getattr(self, name)
            if value is None:
                continue
            if name.endswith("_bits"):
                object.__setattr__(self, name, check_bits(name, value))
            else:
                _check_layer_spec(name, value)


SETTING_NAMES = tuple(field.name for field in fields(Settings))


def takes_a_layer(spec: Any) -> bool:
    """Whether it is a Paddle quanter's class that needs the layer, as its factory passes it."""
    if not (isinstance(spec, type) and issubclass(spec, BaseQuanter)):
        return False
    return (
        sum(
            p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD
            for p in inspect.signature(spec).parameters.values()
        )
        == 1
    )


def _check_layer_spec(name: str, spec: Any) -> None:
    kinds = nn.Layer, QuanterFactory
    if isinstance(spec, kinds) or takes_a_layer(spec):
        return
    if not callable(spec) or (isinstance(spec, type) and not issubclass(spec, kinds)):
        raise TypeError(
            f"{name} must be a paddle.nn.Layer class, a Layer instance, a callable without "
            f"arguments that returns a Layer, a Paddle quanter's factory, or None; got {spec!r}."
        )
    try:
        inspect.signature(spec).bind()
    except TypeError as error:
        raise TypeError(
            f"{name} is called without arguments, but {spec!r} is {error}. Pass an instance, "
            "which is copied for each site, or a lambda that builds one."
        ) from None
    except ValueError:  # It has no signature to check.
        pass
