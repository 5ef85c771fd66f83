"""How quantized tensors are written into a traced program, for each file format."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Union

import numpy as np
import paddle
from numpy import ndarray
from paddle import Tensor

from .._calibration.batches import Spool
from .._kernels import plain
from ..quantizers._layouts import Groups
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


@dataclass(frozen=True)
class BlockWeight:
    """A matrix with a scale for each block of an output's weights, as its kernel stores it."""

    layer: str
    packed: Callable[[], ndarray]
    """Reads ``[outputs, blocks, bytes]`` from disk. Levels count from the lowest, and a byte's low
    half is first."""
    scales: ndarray
    bits: int
    block: int
    inputs: int
    is_table: bool
    """Whether its rows are the outputs."""

    @classmethod
    def pack(cls, layer: str, weight: IntegerWeight, groups: Groups, spool: Spool) -> BlockWeight:
        bits = 4 if weight.levels.min() >= -8 and weight.levels.max() <= 7 else 8
        outputs, inputs = groups.shape[groups.axis], groups.shape[1 - groups.axis]
        levels = weight.levels.astype(np.uint8).reshape(outputs, -1, groups.size)
        levels += 2 ** (bits - 1)
        spool.append(levels[..., ::2] + 16 * levels[..., 1::2] if bits == 4 else levels)
        packed = functools.partial(spool.__getitem__, len(spool) - 1)
        scales = weight.scale.reshape(outputs, -1)
        return cls(layer, packed, scales, bits, groups.size, inputs, groups.axis == 0)


@dataclass(frozen=True)
class BlockInput:
    """A tensor that the kernel which reads it rounds by itself."""


Mark = Union[AffineParams, WeightMark, BiasMark, BlockWeight, BlockInput]
Marks = dict[str, Mark]


class PlainEmitter:
    """Plain ops on integer parameters: the Paddle format.

    The methods run before the trace. What they return runs inside it.
    """

    has_block_kernel = False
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

    @functools.cached_property
    def _spool(self) -> Spool:
        return Spool()

    def _marker(self, mark: Mark) -> Marker:
        marker = Marker()
        self.marks[marker.key] = mark
        return marker

    def activation(self, grid: AffineParams) -> Callable[[Tensor], Tensor]:
        return self._marker(grid)

    def weight(self, layer: str, weight: IntegerWeight) -> Callable[[], Tensor]:
        return self._stand_in(WeightMark(layer, weight), weight.levels.shape)

    def block_weight(
        self, layer: str, weight: IntegerWeight, groups: Groups
    ) -> Callable[[], Tensor]:
        return self._stand_in(BlockWeight.pack(layer, weight, groups, self._spool), groups.shape)

    def block_input(self) -> Callable[[Tensor], Tensor]:
        return self._marker(BlockInput())

    def _stand_in(self, mark: Mark, shape: tuple[int, ...]) -> Callable[[], Tensor]:
        marker = self._marker(mark)
        return lambda: marker(paddle.zeros([1], "float32").expand(list(shape)))

    def bias(self, bias: Bias, weight: IntegerWeight) -> Callable[[], Tensor]:
        marker, values = self._marker(BiasMark(bias, weight)), self.floats(bias.values)
        return lambda: marker(values())
