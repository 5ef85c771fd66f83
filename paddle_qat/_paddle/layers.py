"""What Paddle's own layers keep to themselves, above all its five kinds of BatchNorm."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import paddle
from paddle import Tensor, nn
from paddle.nn import functional

from .attributes import set_own
from .hooks import add_hook

STOCK_BATCH_NORMS = (nn.SyncBatchNorm, nn.BatchNorm1D, nn.BatchNorm2D, nn.BatchNorm3D, nn.BatchNorm)


class ConvSettings(NamedTuple):
    in_channels: int
    out_channels: int
    groups: int
    kernel_size: list[int]
    stride: list[int]
    dilation: list[int]
    channel_dim: int


def conv_settings(conv: nn.Layer) -> ConvSettings:
    return ConvSettings(*(getattr(conv, f"_{name}") for name in ConvSettings._fields))


def groups_of(layer: nn.Layer) -> int | None:
    """``None`` for a layer that is no convolution."""
    return getattr(layer, "_groups", None)


def zero_padding(conv: nn.Conv2D) -> list[int] | None:
    """If it pads with a given number of zeros, and alike at both ends of each axis."""
    is_plain = conv._padding_mode == "zeros" and conv._padding_algorithm == "EXPLICIT"
    return conv._updated_padding if is_plain and len(conv._updated_padding) == 2 else None


def ungrouped(conv: nn.Layer) -> dict[str, Any]:
    """The attributes with which its ``forward`` computes one group."""
    return {"_groups": 1, "_op_type": conv._op_type.removeprefix("depthwise_")}


def moving_statistics(norm: nn.Layer) -> tuple[Tensor, Tensor]:
    """The mean and the variance."""
    return norm._mean, norm._variance


def epsilon_of(norm: nn.Layer) -> float:
    return norm._epsilon


def inner_activation(layer: nn.Layer) -> str | None:
    """Only the old ``nn.BatchNorm`` can have an activation inside."""
    return getattr(layer, "_act", None)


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
    name = inner_activation(norm)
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
