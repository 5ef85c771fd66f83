"""What Paddle's own layers keep to themselves, above all its five kinds of BatchNorm."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import paddle
from paddle import Tensor, nn
from paddle.nn import functional

from .attributes import set_own
from .hooks import add_hook

STOCK_BATCH_NORMS = (nn.SyncBatchNorm, nn.BatchNorm1D, nn.BatchNorm2D, nn.BatchNorm3D, nn.BatchNorm)


def is_batch_norm(layer: nn.Layer) -> bool:
    return isinstance(layer, STOCK_BATCH_NORMS)


def is_stock_batch_norm(layer: nn.Layer) -> bool:
    stock = next((cls for cls in STOCK_BATCH_NORMS if isinstance(layer, cls)), None)
    return stock is not None and not has_own_forward(layer, stock)


def is_channel_last(norm: nn.Layer) -> bool:
    layout = norm._data_layout if isinstance(norm, nn.BatchNorm) else norm._data_format
    return len(layout) > 2 and layout.endswith("C")


def ignores_statistics(norm: nn.Layer) -> bool:
    """Whether it normalises by the batch in evaluation too."""
    if isinstance(norm, nn.BatchNorm):
        return bool(norm._trainable_statistics)
    return norm._use_global_stats is False


def activation_of(norm: nn.Layer, y: Tensor) -> Tensor:
    """Only the old ``nn.BatchNorm`` can have an activation inside."""
    name = getattr(norm, "_act", None)
    return y if name is None else getattr(functional, name)(y)


def held_settings(norm: nn.Layer) -> dict[str, Any]:
    if isinstance(norm, nn.SyncBatchNorm):  # It has no other switch.
        return {"training": False}
    return {"_use_global_stats": True, "_trainable_statistics": False}


def _hold(norm: nn.Layer, args: Any, kwargs: Any = None) -> None:
    vars(norm).update(held_settings(norm))


def freeze_statistics(norm: nn.Layer) -> None:
    """Use and keep the moving statistics from now on, whatever ``model.train()`` says."""
    _hold(norm, ())
    if isinstance(norm, nn.SyncBatchNorm):
        add_hook(norm, _hold, pre=True, first=True)


def has_own_forward(layer: nn.Layer, stock: type) -> bool:
    """Whether the layer may compute something else than ``stock`` does."""
    cls: Any = getattr(type(layer), "_float_class", type(layer))
    return cls.forward is not stock.forward  # type: ignore[attr-defined]


@contextmanager
def with_backward(model: nn.Layer) -> Iterator[None]:
    """Fused recurrent layers have a backward pass only in training mode."""
    layers = [layer for layer in model.sublayers(True) if isinstance(layer, nn.layer.rnn.RNNBase)]
    dropouts = [layer.dropout for layer in layers]
    try:
        for layer in layers:
            set_own(layer, training=True, dropout=0.0)
        with paddle.enable_grad():
            yield
    finally:
        for layer, dropout in zip(layers, dropouts):
            set_own(layer, training=False, dropout=dropout)
