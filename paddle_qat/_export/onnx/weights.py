"""Quantized weights in an ONNX graph."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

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
        self._tensors: dict[int, tuple[str, np.generic]] = {}
        self.layers: dict[str, str] = {}
        """The layer that each tensor of integers belongs to."""

    def write(self, marker: NodeProto, mark: WeightMark, for_integer_op: bool) -> None:
        """Replace the marker by DequantizeLinear, or by plain ops on the same integers.

        The runtime works plain ops out once, when it loads. It would repeat a DequantizeLinear on
        each run, or take it as leave to quantize the float operand of a product too.
        """
        editor, weight = self._editor, mark.weight
        name, zero_point = self._store(marker, mark)
        if not for_integer_op or weight.float8:
            values = editor.add("Cast", [name], marker, to=TensorProto.FLOAT)
            if zero_point:
                offset = editor.constant(
                    f"{mark.layer}.weight_zero_point", np.array(zero_point, "f4")
                )
                values = editor.add("Sub", [values.output[0], offset], marker)
            scale = editor.constant(f"{mark.layer}.weight_scale", weight.along(weight.scale))
            editor.replace(marker, editor.add("Mul", [values.output[0], scale], marker))
            return
        scales = weight.scale.reshape(()) if weight.axis is None else weight.scale
        inputs = [
            name,
            editor.constant(f"{mark.layer}.weight_scale", scales),
            editor.constant(f"{mark.layer}.weight_zero_point", np.full(scales.shape, zero_point)),
        ]
        axis = {} if weight.axis is None else {"axis": weight.axis}
        editor.replace(marker, editor.add("DequantizeLinear", inputs, marker, **axis))

    def _store(self, marker: NodeProto, mark: WeightMark) -> tuple[str, np.generic]:
        editor, weight = self._editor, mark.weight
        if id(weight) not in self._tensors:
            stored, zero_point = _stored(weight, self._storage)
            name = editor.constant(f"{mark.layer}.weight", stored)
            if stored.data_type == TensorProto.INT4:
                # The runtime unpacks these when it loads; DQ on int4 has no integer kernels.
                name = editor.add("Cast", [name], marker, to=TensorProto.INT8).output[0]
            self.layers[name] = mark.layer
            self._tensors[id(weight)] = name, zero_point
        return self._tensors[id(weight)]


def _stored(weight: IntegerWeight, storage: Storage) -> tuple[TensorProto, np.integer]:
    """The weight in the smallest type that holds it, and the zero point.

    Up to 7 bits it is always signed: those cannot saturate a sum of two products.
    """
    if weight.float8:
        float8 = helper.tensor_dtype_to_np_dtype(getattr(TensorProto, weight.float8))
        return numpy_helper.from_array(weight.levels.astype(float8)), np.int8(0)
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
    stored = (levels + zero_point).astype(dtype)
    if last > 7 or not storage.packed:
        return numpy_helper.from_array(stored), dtype(zero_point)
    nibbles = np.append(stored.ravel(), [0] * (stored.size % 2)).astype(np.uint8) & 0xF
    packed = (nibbles[::2] | nibbles[1::2] << 4).tobytes()
    tensor = TensorProto(data_type=TensorProto.INT4, dims=stored.shape, raw_data=packed)
    return tensor, dtype(zero_point)
