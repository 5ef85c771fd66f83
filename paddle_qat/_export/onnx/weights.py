"""Quantized weights in an ONNX graph."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ..emitters import WeightMark
from ..integers import IntegerWeight
from .builder import Builder

_FEWEST_TO_PACK = 2048
"""With fewer, the ops that unpack them take more bytes than it saves."""


class Storage(NamedTuple):
    signed: bool
    packed: bool
    """Whether two weights of 4 bits or fewer share a byte."""
    moves_zero: bool = True
    """Whether a zero point may make lopsided levels fit a smaller type."""


class WeightWriter:
    def __init__(self, builder: Builder, storage: Storage) -> None:
        self._builder, self._storage = builder, storage
        self._tensors: dict[int, tuple[ir.Value, np.generic]] = {}
        self.layers: dict[ir.Value, str] = {}
        """The layer that each tensor of integers belongs to."""

    def write(self, marker: ir.Node, mark: WeightMark, for_integer_op: bool) -> None:
        """Replace the marker by DequantizeLinear, or by plain ops on the same integers.

        The runtime works plain ops out once, when it loads. It would repeat a DequantizeLinear on
        each run, or take it as leave to quantize the float operand of a product too.
        """
        builder, weight = self._builder.at(marker), mark.weight
        integers, zero_point = self._store(marker, mark)
        self.layers[integers] = mark.layer
        if not for_integer_op or weight.float8:
            values = builder.add("Cast", integers, to=int(ir.DataType.FLOAT))
            values = builder.add("Sub", values, np.float32(zero_point)) if zero_point else values
            scales = builder.store(weight.along(weight.scale), "weight_scale")
            builder.change(marker, "Mul", values, scales)
            return
        scale = weight.scale.reshape(()) if weight.axis is None else weight.scale
        grid = builder.store(scale, "weight_scale"), np.full(scale.shape, zero_point)
        builder.change(marker, "DequantizeLinear", integers, *grid, axis=weight.axis)

    def _store(self, marker: ir.Node, mark: WeightMark) -> tuple[ir.Value, np.generic]:
        key = id(mark.weight)
        if key not in self._tensors:
            stored, zero_point = _stored(mark.weight, self._storage)
            is_small = stored.dtype == np.int8 and stored.min() >= -8 and stored.max() <= 7
            if is_small and self._storage.packed and stored.size >= _FEWEST_TO_PACK:
                self._tensors[key] = self._packed(marker, stored), zero_point
            else:
                self._tensors[key] = self._builder.at(marker).store(stored, "weight"), zero_point
        return self._tensors[key]

    def _packed(self, marker: ir.Node, levels: np.ndarray) -> ir.Value:
        """Two levels to a byte, and ops that unpack them, which a runtime works out when it loads.

        ONNX's own type for that cannot be cast in ONNX Runtime before 1.23.
        """
        builder, count, sixteen = self._builder.at(marker, on_top=True), levels.size, np.int32(16)
        halves = np.resize((levels.ravel() + 8).astype(np.uint8), (2, (count + 1) // 2))
        stored, add = builder.store(halves[0] * 16 + halves[1], "weight"), builder.add
        both = add("Cast", stored, to=int(ir.DataType.INT32))
        high = add("Div", both, sixteen)
        flat = add("Concat", high, add("Sub", both, add("Mul", high, sixteen)), axis=0)
        flat = add("Slice", flat, [0], [count]) if count % 2 else flat
        shifted = add("Sub", add("Reshape", flat, levels.shape), np.int32(8))
        return add("Cast", shifted, to=int(ir.DataType.INT8))


def _stored(weight: IntegerWeight, storage: Storage) -> tuple[np.ndarray, np.integer]:
    """The weight in the smallest type that holds it, and the zero point.

    Up to 7 bits it is always signed: those cannot saturate a sum of two products.
    """
    if weight.float8:
        return weight.levels.astype(ir.DataType[weight.float8].numpy()), np.int8(0)
    levels, low, high = weight.levels, int(weight.levels.min()), int(weight.levels.max())
    byte = (np.int8, -128, 127) if storage.signed else (np.uint8, 0, 255)
    choices = [(np.int8, -8, 7), (np.int8, -64, 63), byte, (np.int16, -(2**15), 2**15 - 1)]
    low, high = min(low, 0), max(high, 0)
    if not storage.moves_zero:
        choices = [choice for choice in choices if choice[1] <= low and high <= choice[2]]
    dtype, first, last = next(
        (choice for choice in choices if high - low <= choice[2] - choice[1]),
        (np.int32, -(2**31), 2**31 - 1),
    )
    zero_point = int(np.clip((first + last + 1) // 2, first - low, last - high))
    return (levels + zero_point).astype(dtype), dtype(zero_point)
