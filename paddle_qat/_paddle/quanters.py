"""What the quanters, factories and configs of ``paddle.quantization`` keep to themselves."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.quantization import BaseObserver, BaseQuanter, QuantConfig
from paddle.quantization.factory import QuanterFactory
from paddle.quantization.observers.abs_max import AbsmaxObserverLayer
from paddle.quantization.observers.groupwise import GroupWiseWeightObserverLayer
from paddle.quantization.quanters.abs_max import FakeQuanterWithAbsMaxObserverLayer

from .snapshot import Snapshot

_STOCK = (FakeQuanterWithAbsMaxObserverLayer, AbsmaxObserverLayer, GroupWiseWeightObserverLayer)


class Stock(NamedTuple):
    """The settings of one of Paddle's own quanters and observers."""

    bits: Any
    """A number, or the exponent and fraction bits of a float format."""
    moving_rate: float | None
    """``None`` for an observer."""
    group_size: int | None


def stock_settings(source: Any) -> Stock | None:
    """Of a quanter or its factory. A subclass may do anything, so it is no stock one."""
    if isinstance(source, QuanterFactory) and source._get_class() in _STOCK:
        source = source._instance(None)
    if type(source) not in _STOCK:
        return None
    own = vars(source)
    return Stock(source.bit_length(), own.get("_moving_rate"), own.get("group_size"))


def is_observer(source: Any) -> bool:
    """Of a quanter, its class or its factory."""
    cls = source._get_class() if isinstance(source, QuanterFactory) else source
    return issubclass(cls if isinstance(cls, type) else type(cls), BaseObserver)


def quanter_for(source: Any, layer: nn.Layer) -> nn.Layer:
    """From a factory or a class. Paddle hands each a float layer that is no longer in the model."""
    twin = object.__new__(getattr(type(layer), "_float_class", type(layer)))
    for name, value in vars(layer).items():
        is_hook_table = isinstance(value, dict) and "hook" in name
        vars(twin)[name] = type(value)() if is_hook_table else value
    vars(twin)["_sub_layers"] = copy.copy(layer._sub_layers)
    quanter = source._instance(twin) if isinstance(source, QuanterFactory) else source(twin)
    pending = [quanter] if isinstance(quanter, nn.Layer) else []
    while pending:  # As a sublayer, the twin would be quantized, and saved a second time.
        part = pending.pop()
        for key in [key for key, child in part._sub_layers.items() if child is twin]:
            vars(part)[key] = part._sub_layers.pop(key)
        pending += part.children()
    return quanter


def _set_scalar(parameter: Tensor, value: Any) -> None:
    value = value.reshape(parameter.shape) if isinstance(value, (Tensor, np.ndarray)) else value
    type(parameter).set_value(parameter, value)


@contextmanager
def with_old_scalars(quanter: nn.Layer) -> Iterator[None]:
    """PaddleSlim's LSQ+ sets a parameter of shape [1] to a maximum, which once had that shape."""
    parameters = quanter.parameters() if isinstance(quanter, BaseQuanter) else ()
    scalars = [parameter for parameter in parameters if parameter.shape == [1]]
    for parameter in scalars:
        vars(parameter)["set_value"] = _set_scalar.__get__(parameter)
    try:
        yield
    finally:
        for parameter in scalars:
            del vars(parameter)["set_value"]


@contextmanager
def untouched(quanter: nn.Layer) -> Iterator[None]:
    """In eval mode, and as it was afterwards. Many learn in any mode, or cache their scales."""
    layers = quanter.sublayers(include_self=True)
    tensors = [x for x in (*quanter.parameters(), *quanter.buffers()) if x._is_initialized()]
    snapshot = Snapshot(layers, tensors)
    for layer in layers:
        layer.training = False
    try:
        with with_old_scalars(quanter):
            yield
    finally:
        with paddle.no_grad():
            snapshot.restore()


def configs_by_name_and_type(config: QuantConfig) -> tuple[dict[str, Any], dict[type, Any]]:
    return config._prefix2config, config._type2config


def stub_observer(layer: nn.Layer) -> Any:
    return layer._observer if type(layer) is nn.quant.Stub else None
