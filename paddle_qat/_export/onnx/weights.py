"""Quantized weights in an ONNX graph."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ..emitters import WeightMark
from ..integers import IntegerWeight
from .editing import Editor


class Storage(NamedTuple):
    signed: bool
    packed: bool
    """Whether two weights of 4 bits or fewer share a byte."""
    moves_zero: bool = True
    """Whether a zero point may make lopsided levels fit a smaller type."""


class WeightWriter:
    def __init__(self, editor: Editor, storage: Storage) -> None:
        self._editor, self._storage = editor, storage
        self._tensors: dict[int, tuple[ir.Value, np.generic]] = {}
        self.layers: dict[ir.Value, str] = {}
        """The layer that each tensor of integers belongs to."""

    def write(self, marker: ir.Node, mark: WeightMark, for_integer_op: bool) -> None:
        """Replace the marker by DequantizeLinear, or by plain ops on the same integers.

        The runtime works plain ops out once, when it loads. It would repeat a DequantizeLinear on
        each run, or take it as leave to quantize the float operand of a product too.
        """
        editor, weight = self._editor, mark.weight
        integers, zero_point = self._store(marker, mark)
        if integers.const_value is not None and integers.const_value.dtype == ir.DataType.INT4:
            # The runtime unpacks these when it loads; DQ on int4 has no integer kernels.
            integers = editor.add("Cast", [integers], marker, to=int(ir.DataType.INT8))
        self.layers[integers] = mark.layer
        if not for_integer_op or weight.float8:
            values = editor.add("Cast", [integers], marker, to=int(ir.DataType.FLOAT))
            if zero_point:
                offset = editor.constant(marker, "weight_zero_point", np.array(zero_point, "f4"))
                values = editor.add("Sub", [values, offset], marker)
            scale = editor.constant(marker, "weight_scale", weight.along(weight.scale))
            editor.change(marker, "Mul", [values, scale])
            return
        scales = weight.scale.reshape(()) if weight.axis is None else weight.scale
        inputs = [
            integers,
            editor.constant(marker, "weight_scale", scales),
            editor.constant(marker, "weight_zero_point", np.full(scales.shape, zero_point)),
        ]
        editor.change(marker, "DequantizeLinear", inputs, axis=weight.axis)

    def _store(self, marker: ir.Node, mark: WeightMark) -> tuple[ir.Value, np.generic]:
        key = id(mark.weight)
        if key not in self._tensors:
            stored, zero_point = _stored(mark.weight, self._storage)
            self._tensors[key] = self._editor.constant(marker, "weight", stored), zero_point
        return self._tensors[key]


def _stored(weight: IntegerWeight, storage: Storage) -> tuple[ir.Tensor, np.integer]:
    """The weight in the smallest type that holds it, and the zero point.

    Up to 7 bits it is always signed: those cannot saturate a sum of two products.
    """
    if weight.float8:
        return ir.Tensor(weight.levels.astype(ir.DataType[weight.float8].numpy())), np.int8(0)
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
    packed = ir.DataType.INT4 if last == 7 and storage.packed else None
    return ir.Tensor((levels + zero_point).astype(dtype), packed), dtype(zero_point)
