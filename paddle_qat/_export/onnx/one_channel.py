"""A convolution with one input channel runs in float. Its weights still ship as integers.

Integer kernels take four channels at a time, and are three times as slow as float with one.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from .editing import Editor, attributes_of, constant_of, is_private, operand
from .padding import integer_shape

_QUANTIZE, _DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"


def run_in_float(editor: Editor) -> None:
    for conv in editor.nodes("Conv"):
        shape = integer_shape(conv)
        if shape and shape[1] == attributes_of(conv).get("group", 1) == 1:
            _pool_before_rounding(editor, conv)
            for index in range(1, len(conv.inputs)):
                conv.replace_input_with(index, _worked_out(editor, conv, index, len(shape)))
            conv.replace_input_with(0, editor.fence(operand(conv), conv))


def _worked_out(editor: Editor, conv: ir.Node, index: int, rank: int) -> ir.Value:
    """A dequantized constant in plain ops, which the runtime computes once, when it loads."""
    source = operand(conv, index).producer()
    assert source is not None
    along = [-1, *[1] * (rank - 1 if index == 1 else 0)]
    scale, *zero = (
        constant_of(x).astype(np.float32).reshape(along) for x in source.inputs[1:] if x
    )
    values = editor.add("Cast", [operand(source)], conv, to=int(ir.DataType.FLOAT))
    if np.any(zero):
        values = editor.emit("Sub", [values, *zero], conv)
    return editor.emit("Mul", [values, scale], conv)


def _only_reader(x: ir.Value, op_type: str) -> ir.Node | None:
    readers = x.consumers()
    return readers[0] if is_private(x) and readers[0].op_type == op_type else None


def _pool_before_rounding(editor: Editor, conv: ir.Node) -> None:
    """Rounding keeps the order of values, so only the largest of each window need it."""
    (rounding,) = conv.outputs[0].consumers()
    levels = (_only_reader(rounding.outputs[0], "Clip") or rounding).outputs[0]
    values = _only_reader(levels, _DEQUANTIZE)
    pool = values and _only_reader(values.outputs[0], "MaxPool")
    again = pool and len(pool.outputs) == 1 and _only_reader(pool.outputs[0], _QUANTIZE)
    if pool and again and again.inputs[1:] == rounding.inputs[1:]:
        pool.replace_input_with(0, conv.outputs[0])
        rounding.replace_input_with(0, editor.fence(pool.outputs[0], pool))
        editor.change(again, "Identity", [levels])
