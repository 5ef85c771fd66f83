"""What the installed ONNX Runtime can do with the newest opset. Old ones lack some kernels."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import onnx_ir as ir

from . import files
from .graph import IR_VERSION, OPSET


@functools.cache
def can_unpack() -> bool:
    packed = ir.Tensor(np.ones(2, np.int8), ir.DataType.INT4)
    return _runs("Cast", [packed], ir.DataType.INT8, to=int(ir.DataType.INT8))


@functools.cache
def has_integer_matmul() -> bool:
    matrix, scale, zero = np.ones((1, 1), np.uint8), np.ones((), "f4"), np.zeros((), np.uint8)
    operands = [ir.Tensor(x) for x in (matrix, scale, zero, matrix, scale, zero, scale, zero)]
    return _runs("QLinearMatMul", operands, ir.DataType.UINT8)


def _runs(op_type: str, operands: list[ir.Tensor], result: ir.DataType, **attributes: Any) -> bool:
    inputs = [ir.val(f"x{i}", x.dtype, x.shape, const_value=x) for i, x in enumerate(operands)]
    y = ir.val("y", result, operands[0].shape)
    node = ir.node(op_type, inputs, attributes, outputs=[y])
    graph = ir.Graph(
        [], [y], nodes=[node], initializers=inputs, opset_imports={"": OPSET}, name="probe"
    )
    try:
        files.run(ir.Model(graph, ir_version=IR_VERSION), {})
    except files.MissingKernelError:
        return False
    return True
