"""Scales and shifts by a scalar between two grids, as the integer ops that runtimes have."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from .builder import Builder
from .values import array_of, attributes_of, is_private, operand, producer_of

_RELABEL_SLACK = 0.01
"""In steps. Float32 scales are this far from their exact ratio at most."""


def scalar_affine(node: ir.Node) -> tuple[ir.Value, float, float] | None:
    """The tensor ``x`` and the two numbers, if the node computes ``gain * x + shift``."""
    if node.op_type not in ("Add", "Div", "Mul", "Sub"):
        return None
    values = [array_of(value) for value in node.inputs]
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
    return operand(node, index), gain, shift


def expand_hard_sigmoid(builder: Builder, node: ir.Node) -> None:
    """As a scale, a shift and a clip, it becomes one saturating integer addition."""
    attributes = attributes_of(node)
    scaled = builder.add("Mul", operand(node), np.float32(attributes["alpha"]))
    shifted = builder.add("Add", scaled, np.float32(attributes["beta"]))
    builder.change(node, "Clip", shifted, np.float32(0), np.float32(1))


def keep_on_integers(builder: Builder, quantize: ir.Node) -> None:
    """Rewrite the scalar arithmetic, if any, between a DequantizeLinear and this node."""
    x, gain, shift = operand(quantize), 1.0, 0.0
    while (node := x.producer()) and is_private(x) and (affine := scalar_affine(node)):
        x, gain, shift = affine[0], gain * affine[1], gain * affine[2] + shift
    source = producer_of(x, "DequantizeLinear")
    if source is None or x is operand(quantize):
        return
    parameters = [array_of(each) for each in (*source.inputs[1:], *quantize.inputs[1:])]
    values = [value for value in parameters if value is not None and value.shape == ()]
    if [value.dtype for value in values] != [np.float32, np.uint8] * 2:
        return
    scale, zero_point, new_scale, new_zero_point = (value.item() for value in values)
    ends = np.array([0, 255])
    new_ends = (gain * scale * (ends - zero_point) + shift) / new_scale + new_zero_point
    if np.abs(new_ends - ends).max() < _RELABEL_SLACK:  # The integers stay as they are.
        quantize.outputs[0].replace_all_uses_with(operand(source))
        return
    level, step = np.uint8(1 + np.sign(shift)), np.float32(abs(shift) or new_scale)
    operands = (
        builder.add(
            "DequantizeLinear", operand(source), np.float32(gain * scale), np.uint8(zero_point)
        ),
        builder.add("DequantizeLinear", level, step, np.uint8(1)),
    )
    quantize.replace_input_with(0, builder.add("Add", *operands))
