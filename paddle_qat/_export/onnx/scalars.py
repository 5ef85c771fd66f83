"""Scales and shifts by a scalar between two grids, as the integer ops that runtimes have."""

from __future__ import annotations

import numpy as np
from onnx import NodeProto, helper

from .editing import Editor

_RELABEL_SLACK = 0.01
"""In steps. Float32 scales are this far from their exact ratio at most."""


def scalar_affine(editor: Editor, node: NodeProto) -> tuple[str, float, float] | None:
    """The tensor ``x`` and the two numbers, if the node computes ``gain * x + shift``."""
    if node.op_type not in ("Add", "Div", "Mul", "Sub"):
        return None
    values = [editor.value(name) for name in node.input]
    index = int(values[0] is not None)
    constant = values[1 - index]
    if constant is None or constant.shape != () or constant.dtype != np.float32:
        return None
    number = constant.item()
    if not np.isfinite(number) or (node.op_type == "Div" and (index or number == 0)):
        return None
    gain, shift = {
        "Add": (1.0, number),
        "Div": (1 / (number or 1), 0.0),
        "Mul": (number, 0.0),
        "Sub": (-1.0, number) if index else (1.0, -number),
    }[node.op_type]
    return node.input[index], gain, shift


def expand_hard_sigmoid(editor: Editor, node: NodeProto) -> None:
    """As a scale, a shift and a clip, it becomes one saturating integer addition."""
    attributes = {a.name: helper.get_attribute_value(a) for a in node.attribute}
    slope, offset, zero, one = (
        editor.constant(f"{node.doc_string}.gate", np.array(number, np.float32))
        for number in (attributes["alpha"], attributes["beta"], 0, 1)
    )
    scaled = editor.add("Mul", [node.input[0], slope], node).output[0]
    shifted = editor.add("Add", [scaled, offset], node).output[0]
    editor.replace(node, editor.add("Clip", [shifted, zero, one], node))


def keep_on_integers(editor: Editor, quantize: NodeProto) -> None:
    """Rewrite the scalar arithmetic, if any, between a DequantizeLinear and this node."""
    name, gain, shift = quantize.input[0], 1.0, 0.0
    while (node := editor.producers.get(name)) and editor.is_private(name):
        if (affine := scalar_affine(editor, node)) is None:
            break
        name, gain, shift = affine[0], gain * affine[1], gain * affine[2] + shift
    if node is None or node.op_type != "DequantizeLinear" or name == quantize.input[0]:
        return
    parameters = [editor.value(each) for each in (*node.input[1:], *quantize.input[1:])]
    values = [value for value in parameters if value is not None and value.shape == ()]
    if [value.dtype for value in values] != [np.float32, np.uint8] * 2:
        return
    scale, zero_point, new_scale, new_zero_point = (value.item() for value in values)
    ends = np.array([0, 255])
    new_ends = (gain * scale * (ends - zero_point) + shift) / new_scale + new_zero_point
    if np.abs(new_ends - ends).max() < _RELABEL_SLACK:  # The integers stay as they are.
        editor.redirect(quantize.output[0], node.input[0], editor.readers(quantize.output[0]))
        return

    def dequantized(integers: str, step: float, zero: int) -> str:
        names = [
            editor.constant(f"{quantize.doc_string}.scale", np.array(step, np.float32)),
            editor.constant(f"{quantize.doc_string}.zero_point", np.array(zero, np.uint8)),
        ]
        return str(editor.add("DequantizeLinear", [integers, *names], quantize).output[0])

    level = editor.constant(f"{quantize.doc_string}.shift", np.array(1 + np.sign(shift), np.uint8))
    operands = [
        dequantized(node.input[0], gain * scale, zero_point),
        dequantized(level, abs(shift) or new_scale, 1),
    ]
    total = editor.add("Add", operands, quantize).output[0]
    editor.set_inputs(quantize, [total, *quantize.input[1:]])
