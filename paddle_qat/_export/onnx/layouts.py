"""Pools, resizes, gates, grouped convolutions and attention, in forms that ONNX Runtime runs fast.

The runtime keeps integer tensors with their channels last. It cancels each transpose that is
written here against one of its own.
"""

from __future__ import annotations

import math
from typing import Any, cast

import numpy as np
import onnx_ir as ir

from .builder import Builder
from .padding import channel_operands, integer_shape
from .values import array_of, attributes_of, operand, producer_of, redirect, shape_of

_QUANTIZE, _DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"
_ELEMENTWISE = (_QUANTIZE, _DEQUANTIZE, "Add", "Clip", "LeakyRelu", "Mul", "Sigmoid")
_DEPTHWISE, _LARGEST_WINDOW, _LONG_ROW, _FEW_PIXELS = 16, 16, 256, 100
_LEAST_PROBABILITY = np.float32(1e-20)


def shape_for_kernels(builder: Builder) -> None:
    for node in builder.nodes("Conv"):
        _repeat_channels_first(builder.at(node), node)
    for node in builder.nodes("Add", "Mul"):
        _repeat_gate_along_rows(builder.at(node), node)
    for node in builder.nodes("Softmax"):
        _avoid_denormals(builder.at(node), node)
    for node in builder.nodes("Resize", "AveragePool", "MaxPool"):
        source, readers = producer_of(node.inputs[0], _DEQUANTIZE), node.outputs[0].consumers()
        is_rounded = [each.op_type for each in readers] == [_QUANTIZE]
        if source is None or not is_rounded or node.outputs[0].is_graph_output():
            continue
        if node.op_type == "Resize":
            _copy_whole_pixels(builder.at(node), node, source)
        elif node.op_type == "AveragePool":
            _average_as_convolution(builder.at(node), node)
        elif not _has_channels_last(node):
            # With channels first, its kernel for bytes is 25 times as slow as that for floats.
            for each in (node, *readers):
                each.replace_input_with(0, builder.at(node).fence(operand(each)))


def _avoid_denormals(builder: Builder, softmax: ir.Node) -> None:
    """Masked scores become denormal floats, on which Intel's products take 50 times as long."""
    source, y = operand(softmax).producer(), softmax.outputs[0]
    while source is not None and source.op_type == "Reshape":
        source = operand(source).producer()
    products = [node for node in y.consumers() if node.op_type == "MatMul"]
    is_masked = source is not None and source.op_type in ("Add", "Sub", "Where")
    if products and is_masked and softmax.meta.get("dtype") == np.float32:
        redirect(y, builder.add("Clip", y, _LEAST_PROBABILITY), products)


def _constant_weight(builder: Builder, levels: np.ndarray, scale: float) -> ir.Value:
    return builder.add(_DEQUANTIZE, levels.astype(np.int8), np.float32(scale), np.int8(0))


def _repeat_channels_first(builder: Builder, conv: ir.Node) -> None:
    """With several filters for each channel, the runtime makes one small product for each."""
    shape, groups = integer_shape(conv), attributes_of(conv).get("group", 1)
    if not shape or shape[1] > 1 or groups in (1, shape[0]) or shape[0] % _DEPTHWISE:
        return
    copies = np.eye(groups).repeat(shape[0] // groups, 0).reshape(-1, groups, *[1] * len(shape[2:]))
    grid = list(operand(conv).producer().inputs[1:])  # type: ignore[union-attr]
    x = builder.add("Conv", operand(conv), _constant_weight(builder, copies, 1))
    x = builder.add(_DEQUANTIZE, builder.add(_QUANTIZE, x, *grid), *grid)
    conv.replace_input_with(0, x)
    conv.attributes["group"] = ir.AttrInt64("group", shape[0])


def _repeat_gate_along_rows(builder: Builder, node: ir.Node) -> None:
    """The runtime calls its kernel once for each pixel, unless the gate is as long as a row."""
    operands = sorted(channel_operands(node), key=lambda x: {*shape_of(x)[2:]} != {1})
    sources = [producer_of(x, _DEQUANTIZE) for x in operands]
    if len(operands) != 2 or not all(sources) or not _channels(operands[1], "Concat"):
        return
    (gate, other), (small, large) = cast("list[ir.Node]", sources), map(shape_of, operands)
    if {*small[2:]} != {1} or len(small) != len(large) or large[-1] == 1:
        return
    if small[1] != large[1] or (large[1] or _LONG_ROW) >= _LONG_ROW:
        return
    if None not in large[2:] and math.prod(filter(None, large[2:])) < _FEW_PIXELS:
        return

    rank, last = len(large), [0, *range(2, len(large)), 1]
    row: Any = [large[-1], 1]
    if large[-1] is None:
        row = builder.add("Gather", builder.add("Shape", operand(other)), [rank - 1, 1])
    repeated = builder.add("Expand", builder.add("Transpose", operand(gate), perm=last), row)
    repeated = builder.add("Transpose", repeated, perm=np.argsort(last).tolist())
    redirect(operands[0], builder.add(_DEQUANTIZE, repeated, *gate.inputs[1:]), [node])


def _has_channels_last(pool: ir.Node) -> bool:
    """Integer convolutions bring that layout, and it does not reach back past a float op."""
    node: ir.Node | None = pool
    while node is not None and node.op_type in (_QUANTIZE, _DEQUANTIZE, "Clip", "MaxPool"):
        node = operand(node).producer()
    if node is None or not any(producer_of(x, _DEQUANTIZE) for x in node.inputs):
        return False
    return node.op_type == "Conv" or _leads_to_convolution(pool.outputs[0])


def _leads_to_convolution(x: ir.Value) -> bool:
    pending, seen = list(x.consumers()), set()
    while pending:
        seen.add(node := pending.pop())
        if node.op_type in (*_ELEMENTWISE, "Concat", "MaxPool"):
            pending += [each for each in node.outputs[0].consumers() if each not in seen]
    return any(node.op_type == "Conv" for node in seen)


def _copy_whole_pixels(builder: Builder, node: ir.Node, source: ir.Node) -> None:
    """The runtime's nearest Resize copies one byte at a time, and its Gather whole rows."""
    scales, attributes = array_of(node.inputs[2]), attributes_of(node)
    if attributes.get("mode") != "nearest" or scales is None or len(scales) != 4:
        return
    if (scales % 1).any() or (scales[:2] != 1).any():
        return

    add = builder.add
    y = add("Transpose", operand(source), perm=[0, 2, 3, 1])
    sizes = add("Shape", y)
    for axis, scale in ((2, int(scales[3])), (1, int(scales[2]))):
        places = add("Range", 0, add("Mul", add("Gather", sizes, axis), scale), 1)
        y = add("Gather", y, add("Div", places, scale), axis=axis)
    y = add("Transpose", y, perm=[0, 3, 1, 2])
    (rounding,) = node.outputs[0].consumers()
    if rounding.inputs[1:] == source.inputs[1:]:
        builder.change(rounding, "Identity", y)
    else:
        builder.change(node, _DEQUANTIZE, y, *source.inputs[1:])


def _channels(x: ir.Value, *also_through: str) -> int:
    """The most that an integer convolution in front gives it, or 0 if that cannot be told."""
    pending, seen, found = [x], set(), [0]
    while pending:
        node = pending.pop().producer()
        if node is not None and node not in seen:
            seen.add(node)
            if node.op_type in (*_ELEMENTWISE, "MaxPool", *also_through):
                pending += [each for each in node.inputs if each is not None]
            elif node.op_type == "Conv" and (shape := integer_shape(node)):
                found.append(shape[0])
    return max(found)


def _average_as_convolution(builder: Builder, node: ir.Node) -> None:
    """The depthwise kernel is several times as fast as the one for averages."""
    attributes, channels = attributes_of(node), _channels(operand(node))
    kernel, pads = attributes["kernel_shape"], attributes.get("pads", [])
    is_plain = not any(pads) or attributes.get("count_include_pad")
    if not is_plain or attributes.get("ceil_mode") or not channels or channels % _DEPTHWISE:
        return
    if np.prod(kernel) > _LARGEST_WINDOW:
        return
    weight = _constant_weight(builder, np.ones((channels, 1, *kernel)), 1 / np.prod(kernel))
    kept = {key: attributes[key] for key in ("pads", "strides", "auto_pad") if key in attributes}
    builder.change(node, "Conv", operand(node), weight, group=channels, **kept)
