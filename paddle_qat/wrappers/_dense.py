"""Wrappers for Linear and the convolutions."""

from __future__ import annotations

import warnings
from typing import Any

from paddle import Tensor, nn
from paddle.utils import flatten

from .._checks import shown
from .._paddle.attributes import get_own, has_own
from .._paddle.compiling import live
from .._paddle.layers import has_own_forward
from .._paddle.structure import Path, first_argument
from .._plugin import Role
from ._base import Wrapper
from ._weighted import WeightedWrapper


class QuantizedLinear(WeightedWrapper, nn.Linear):
    """``nn.Linear`` on a quantized input and weight.

    Examples:
        >>> layer = QuantizedLinear(paddle.nn.Linear(4, 2), weight_bits=4)
        >>> layer(paddle.rand([1, 4])).shape[1]
        2
    """

    _stock = _float_class = nn.Linear
    _weight_axis = 1

    @classmethod
    def _computes_as_stock(cls, layer: nn.Layer) -> bool:
        return has_own(layer, "_adapter") or not has_own_forward(layer, nn.Linear)

    def _run(self, args: Any, kwargs: Any) -> Any:
        adapter, ports = get_own(self, "_adapter"), self._ports
        if adapter is None:
            return WeightedWrapper._run(self, args, kwargs)
        is_whole = len(args) + len(kwargs) == 1 and (adapter.block is self or adapter.is_called)
        if adapter.is_inside or not is_whole:
            with adapter.unmerged():
                return Wrapper._float_forward(self, {}, args, kwargs)
        x = first_argument(args, kwargs)
        y = adapter.run(x, lambda: self._compute(*ports.quantize_inputs((x,), {})))
        if y is not None:
            return ports.quantize_outputs(y)
        warnings.warn(
            f"The adapters of {shown(ports.name)} are no longer a sum with its weight, so it "
            "computes in float.",
            stacklevel=2,
        )
        return adapter.in_float(x)

    def _float_forward(self, substitutes: dict[str, Any], args: Any, kwargs: Any) -> Any:
        if not has_own(self, "_adapter"):
            return Wrapper._float_forward(self, substitutes, args, kwargs)
        weight, bias = (
            live(substitutes.get(key, getattr(self, key))) for key in ("weight", "bias")
        )
        return nn.functional.linear(first_argument(args, kwargs), weight, bias)


def has_zero_padding(layer: nn.Layer) -> bool:
    if isinstance(layer, nn.Linear) or layer._padding_mode != "zeros":
        return False
    if isinstance(layer._padding, str):
        return layer._padding.upper() == "SAME" and max(layer._kernel_size) > 1
    return any(flatten(layer._padding))


class ConvolutionWrapper(WeightedWrapper):
    _weight_axis = 0

    @classmethod
    def _channels(cls, layer: nn.Layer, role: Role, path: Path) -> tuple[int, int]:
        axis = 1 if layer._channel_dim == 1 else -1
        return axis, layer._in_channels if role == "input" else layer._out_channels

    def _spread_over_inputs(self, per_channel: Tensor) -> Tensor:
        rows = per_channel.reshape([self._groups, 1, -1])
        rows = rows.tile([1, self._out_channels // self._groups, 1])
        return rows.reshape([self._out_channels, -1, *[1] * len(self._kernel_size)])


class TransposeWrapper(ConvolutionWrapper):
    """The weight is ``[in_channels, out_channels / groups, ...]``, its rows ordered by group."""

    _weight_axis = 1

    @property
    def _shares_scales(self) -> bool:  # type: ignore[override]
        return bool(self._groups > 1)

    def _spread(self, per_channel: Tensor) -> Tensor:
        if self._groups == 1:
            return super()._spread(per_channel)
        rows = per_channel.reshape([self._groups, 1, -1])
        rows = rows.tile([1, self._in_channels // self._groups, 1])
        return rows.reshape([self._in_channels, -1, *[1] * len(self._kernel_size)])


class QuantizedConv1D(ConvolutionWrapper, nn.Conv1D):
    """``nn.Conv1D`` on a quantized input and weight.

    Examples:
        >>> layer = QuantizedConv1D(paddle.nn.Conv1D(2, 3, 1), weight_bits=4)
        >>> layer(paddle.rand([1, 2, 4])).shape[1]
        3
    """

    _stock = _float_class = nn.Conv1D


class QuantizedConv1DTranspose(TransposeWrapper, nn.Conv1DTranspose):
    """``nn.Conv1DTranspose`` on a quantized input and weight.

    Examples:
        >>> layer = QuantizedConv1DTranspose(paddle.nn.Conv1DTranspose(2, 3, 1), weight_bits=4)
        >>> layer(paddle.rand([1, 2, 4])).shape[1]
        3
    """

    _stock = _float_class = nn.Conv1DTranspose


class QuantizedConv2D(ConvolutionWrapper, nn.Conv2D):
    """``nn.Conv2D`` on a quantized input and weight.

    Examples:
        >>> layer = QuantizedConv2D(paddle.nn.Conv2D(2, 3, 1), weight_bits=4)
        >>> layer(paddle.rand([1, 2, 4, 4])).shape[1]
        3
    """

    _stock = _float_class = nn.Conv2D


class QuantizedConv2DTranspose(TransposeWrapper, nn.Conv2DTranspose):
    """``nn.Conv2DTranspose`` on a quantized input and weight.

    Examples:
        >>> layer = QuantizedConv2DTranspose(paddle.nn.Conv2DTranspose(2, 3, 1), weight_bits=4)
        >>> layer(paddle.rand([1, 2, 4, 4])).shape[1]
        3
    """

    _stock = _float_class = nn.Conv2DTranspose


class QuantizedConv3D(ConvolutionWrapper, nn.Conv3D):
    """``nn.Conv3D`` on a quantized input and weight.

    Examples:
        >>> layer = QuantizedConv3D(paddle.nn.Conv3D(2, 3, 1), weight_bits=4)
        >>> layer(paddle.rand([1, 2, 4, 4, 4])).shape[1]
        3
    """

    _stock = _float_class = nn.Conv3D


class QuantizedConv3DTranspose(TransposeWrapper, nn.Conv3DTranspose):
    """``nn.Conv3DTranspose`` on a quantized input and weight.

    Examples:
        >>> layer = QuantizedConv3DTranspose(paddle.nn.Conv3DTranspose(2, 3, 1), weight_bits=4)
        >>> layer(paddle.rand([1, 2, 4, 4, 4])).shape[1]
        3
    """

    _stock = _float_class = nn.Conv3DTranspose
