"""A convolution with one input channel, rewritten to read neighbouring pixels as its channels.

Integer kernels take four channels at a time, so as written it is three times as slow as float.
Here each step along the last axis reads a block of pixels and makes several results.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from .editing import Editor, array_of, attributes_of, constant_of, operand, redirect

_CHANNELS = 4


def can_fold(conv: ir.Node, shape: tuple[int, ...]) -> bool:
    attributes, weight = attributes_of(conv), operand(conv, 1).producer()
    is_plain = attributes.get("group", 1) == attributes.get("dilations", [1])[-1] == 1
    is_stored = weight is not None and array_of(weight.inputs[0]) is not None
    return shape[1] == 1 and is_plain and is_stored and "auto_pad" not in attributes


def fold_width(editor: Editor, conv: ir.Node, layers: dict[str, str]) -> None:
    source, weight, *bias = (x.producer() for x in conv.inputs if x is not None)
    assert source is not None and weight is not None
    attributes, levels = attributes_of(conv), constant_of(operand(weight))
    rank, outputs, kernel = levels.ndim, len(levels), levels.shape[-1]
    strides = [*attributes.get("strides", [1] * (rank - 2))]
    pads = [*attributes.get("pads", [0] * 2 * (rank - 2))]
    stride, left, right = strides[-1], pads[rank - 3], pads[-1]
    block = math.lcm(stride, _CHANNELS)
    results = block // stride
    taps = math.ceil((kernel + block - stride) / block)

    def emit(op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        return editor.emit(op_type, inputs, conv, **attributes)

    width = emit("Gather", emit("Shape", operand(source)), [rank - 1])
    wanted = emit("Div", emit("Add", width, left + right - kernel + stride), stride)
    blocks = emit("Add", emit("Div", emit("Add", wanted, results - 1), results), taps - 1)
    more = emit("Sub", emit("Mul", blocks, block), emit("Add", width, left))
    ends = emit("Concat", [0] * (rank - 1) + [left] + [0] * (rank - 1), more, axis=0)
    x = emit("Pad", operand(source), ends, operand(source, 2))
    x = emit("Reshape", emit("Squeeze", x, [1]), [0] * (rank - 2) + [-1, block])
    to_first, to_last = [0, rank - 1, *range(1, rank - 1)], [0, *range(2, rank), 1]
    inputs = [emit("DequantizeLinear", emit("Transpose", x, perm=to_first), *source.inputs[1:])]

    zero = constant_of(operand(weight, 2)).flat[0]
    rows = np.full((results, outputs, *levels.shape[2:-1], taps * block), zero)
    for index, row in enumerate(rows):
        row[..., index * stride : index * stride + kernel] = levels[:, 0]
    rows = rows.reshape(results * outputs, *levels.shape[2:-1], taps, block).transpose(to_first)
    for node in (weight, *bias):
        assert node is not None
        parts: list[Any] = [constant_of(x) for x in node.inputs if x is not None]
        parts = [np.tile(x, results) if x.ndim == 1 else x for x in parts]
        parts[0] = editor.constant(conv, "weight", rows.copy()) if node is weight else parts[0]
        inputs.append(emit("DequantizeLinear", *parts, **attributes_of(node)))
    layers[str(operand(inputs[1].producer()).name)] = layers[str(operand(weight).name)]  # type: ignore[arg-type]

    strides[-1], pads[rank - 3], pads[-1] = 1, 0, 0
    attributes.pop("kernel_shape", None)
    editor.change(conv, "Conv", inputs, **attributes | {"strides": strides, "pads": pads})
    (rounding,) = conv.outputs[0].consumers()
    readers = rounding.outputs[0].consumers()
    y = emit("Transpose", rounding.outputs[0], perm=to_last)
    y = emit("Reshape", y, [0] * (rank - 2) + [-1, outputs])
    y = emit("Transpose", emit("Slice", y, [0], wanted, [rank - 2]), perm=to_first)
    redirect(rounding.outputs[0], y, readers)
