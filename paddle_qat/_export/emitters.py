"""How quantized tensors are written into a traced program, for each file format."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Union

import numpy as np
import paddle
from numpy import ndarray
from paddle import Tensor

from .._kernels import plain
from .capture import Marker
from .integers import Bias, IntegerWeight


@dataclass(frozen=True)
class AffineParams:
    """An activation's values: ``scale`` times the integers from ``low`` to ``high``."""

    scale: float
    low: int
    high: int
    half_up: bool = False

    def times(self, gain: float) -> AffineParams:
        low, high = (self.low, self.high) if gain > 0 else (-self.high, -self.low)
        return AffineParams(float(np.float32(self.scale * abs(gain))), low, high)


@dataclass(frozen=True)
class WeightMark:
    layer: str
    weight: IntegerWeight


@dataclass(frozen=True)
class BiasMark:
    bias: Bias
    weight: IntegerWeight


Marks = dict[str, Union[AffineParams, WeightMark, BiasMark]]


class PlainEmitter:
    """Plain ops on integer parameters: the Paddle format.

    The methods run before the trace. What they return runs inside it.
    """

    stores_kernels = False
    """Whether a Linear's weight is stored as in a ``.pdmodel``, so that the two can share it."""

    def activation(self, grid: AffineParams) -> Callable[[Tensor], Tensor]:
        scale = paddle.to_tensor(grid.scale, "float32")

        def quantize(x: Tensor) -> Tensor:
            steps = paddle.clip(x / scale, grid.low, grid.high)
            return (
                paddle.floor(steps + 0.5) if grid.half_up else plain.round_to_even(steps)
            ) * scale

        return quantize

    def floats(self, values: ndarray) -> Callable[[], Tensor]:
        constant = paddle.to_tensor(values)
        return lambda: constant.detach()

    def weight(self, layer: str, weight: IntegerWeight) -> Callable[[], Tensor]:
        scale = paddle.to_tensor(weight.along(weight.scale))
        if weight.float8:  # Half precision holds each value exactly.
            halves = paddle.to_tensor(weight.levels.astype(np.float16))
            return lambda: paddle.cast(halves, "float32") * scale
        levels, low, high = weight.levels, int(weight.levels.min()), int(weight.levels.max())
        for dtype in (np.int8, np.int16, np.int32):
            limits = np.iinfo(dtype)
            if high - low <= limits.max - limits.min:
                break
        offset = max(high - limits.max, 0) + min(low - limits.min, 0)
        is_kernel = self.stores_kernels and levels.ndim == 2 and weight.axis != 0
        levels = levels.T[:, :, None, None] if is_kernel else levels
        stored = paddle.to_tensor(np.ascontiguousarray(levels - offset, dtype))

        def dequantize() -> Tensor:
            values = paddle.cast(stored, "float32")
            values = values.flatten(1).transpose([1, 0]) if is_kernel else values
            return (values + offset if offset else values) * scale

        return dequantize

    def bias(self, bias: Bias, weight: IntegerWeight) -> Callable[[], Tensor]:
        return self.floats(bias.values)


class MarkedEmitter(PlainEmitter):
    """Markers, which become QuantizeLinear and DequantizeLinear nodes in ONNX."""

    def __init__(self) -> None:
        self.marks: Marks = {}

    def _marker(self, mark: AffineParams | WeightMark | BiasMark) -> Marker:
        marker = Marker()
        self.marks[marker.key] = mark
        return marker

    def activation(self, grid: AffineParams) -> Callable[[Tensor], Tensor]:
        return self._marker(grid)

    def weight(self, layer: str, weight: IntegerWeight) -> Callable[[], Tensor]:
        marker = self._marker(WeightMark(layer, weight))
        stand_in = self.floats(np.zeros(weight.levels.shape, np.float32))
        return lambda: marker(stand_in())

    def bias(self, bias: Bias, weight: IntegerWeight) -> Callable[[], Tensor]:
        marker, values = self._marker(BiasMark(bias, weight)), self.floats(bias.values)
        return lambda: marker(values())
