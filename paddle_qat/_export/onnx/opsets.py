"""Writing a finished graph in an earlier opset.

ONNX's own version converter has no way down for most of the ops that changed since 13.
"""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx import defs, helper

from .converter import UnsupportedOpsError
from .editing import Editor, attributes_of, constant_of, layer_of, operand
from .graph import OPSET

# The opset from which on an attribute may have a value, where the schemas do not tell.
_VALUES_SINCE = {
    ("Pad", "mode", "wrap"): 19,
    ("ScatterElements", "reduction", "max"): 18,
    ("ScatterElements", "reduction", "min"): 18,
}
_TYPES_SINCE = {
    **dict.fromkeys((ir.DataType.FLOAT8E4M3FN, ir.DataType.FLOAT8E5M2), 19),
    **dict.fromkeys((ir.DataType.INT16, ir.DataType.UINT16), 21),
}
_GRID_SAMPLE_MODES = {"linear": "bilinear", "cubic": "bicubic"}


def lower_opset(model: ir.Model, opset: int) -> None:
    """Change ``model`` in place, or name all that ``opset`` cannot hold."""
    if opset == OPSET:
        return
    editor = Editor(model)
    for node in list(model.graph.all_nodes()):
        if defs.has(node.op_type, opset):
            _respell(node, opset)
        elif expand := getattr(_Expansion(editor, node), node.op_type.lower(), None):
            editor.change(node, *expand(*node.inputs, **attributes_of(node)))
    model.graph.sort()
    problems: dict[tuple[str, str], list[str]] = defaultdict(list)
    for node in model.graph.all_nodes():
        least = next((v for v in range(opset, OPSET) if _fits(node, v)), OPSET)
        if least > opset:
            layers = problems[node.op_type, f"it needs opset {least}"]
            layers += [] if layer_of(node) in layers else [layer_of(node)]
    if problems:
        heading, fix = f"Opset {opset} cannot hold these ops:", "Pass a higher opset."
        raise UnsupportedOpsError(dict(problems), heading, fix)
    model.opset_imports[""] = opset
    model.ir_version = helper.find_min_ir_version_for([helper.make_opsetid("", opset)])


def _fits(node: ir.Node, opset: int) -> bool:
    if not defs.has(node.op_type, opset):
        return False
    schema, attributes = defs.get_schema(node.op_type, opset), attributes_of(node)
    since = [
        _VALUES_SINCE.get((node.op_type, key, value), 0)
        for key, value in attributes.items()
        if isinstance(value, str)
    ]
    for kind in (x.const_value.dtype for x in node.inputs if x and x.const_value is not None):
        is_cast_of_integers = node.op_type == "Cast" and kind == ir.DataType.INT16
        since.append(0 if is_cast_of_integers else _TYPES_SINCE.get(kind, 0))
    has_inputs = len(node.inputs) <= schema.max_input
    return (
        has_inputs and set(attributes) <= set(schema.attributes) and max(since, default=0) <= opset
    )


def _respell(node: ir.Node, opset: int) -> None:
    """The same node, as the earlier opset spells it."""
    known, attributes = defs.get_schema(node.op_type, opset).attributes, attributes_of(node)
    for name, later in defs.get_schema(node.op_type, OPSET).attributes.items():
        default = later.default_value
        is_default = (
            default.name and attributes.get(name) == ir.serde.deserialize_attribute(default).value
        )
        # Without num_outputs an earlier Split makes equal parts, as Paddle does.
        if name not in known and (name == "num_outputs" or is_default):
            node.attributes.pop(name, None)
    if "axes" in known and node.op_type.startswith("Reduce") and len(node.inputs) > 1:
        node.attributes.add(ir.AttrInt64s("axes", constant_of(operand(node, 1)).tolist()))
        node.resize_inputs(1)
    if node.op_type == "DFT" and opset < 20:  # The default was the second axis.
        node.attributes.add(ir.AttrInt64("axis", -2))
    if node.op_type == "GridSample" and opset < 20 and attributes.get("mode") in _GRID_SAMPLE_MODES:
        node.attributes.add(ir.AttrString("mode", _GRID_SAMPLE_MODES[attributes["mode"]]))


class _Expansion:
    """Ops in terms of older ones. Each method returns the last op and its inputs."""

    def __init__(self, editor: Editor, node: ir.Node) -> None:
        self._editor, self._node = editor, node

    def _emit(self, op_type: str, *inputs: ir.Value | float, **attributes: Any) -> ir.Value:
        editor, node = self._editor, self._node
        values = [
            x
            if isinstance(x, ir.Value)
            else editor.constant(node, "constant", np.array(x, node.meta["dtype"]))
            for x in inputs
        ]
        return editor.add(op_type, values, node, **attributes)

    def hardswish(self, x: ir.Value) -> tuple[str, list[ir.Value]]:
        return "Mul", [x, self._emit("HardSigmoid", x, alpha=1 / 6, beta=0.5)]

    def gelu(self, x: ir.Value, approximate: str = "none") -> tuple[str, list[ir.Value]]:
        emit = self._emit
        if approximate == "none":
            curve = emit("Erf", emit("Div", x, math.sqrt(2)))
        else:
            cubic = emit("Add", x, emit("Mul", emit("Pow", x, 3), 0.044715))
            curve = emit("Tanh", emit("Mul", cubic, math.sqrt(2 / math.pi)))
        half = self._editor.constant(self._node, "half", np.array(0.5, self._node.meta["dtype"]))
        return "Mul", [emit("Mul", x, emit("Add", curve, 1)), half]

    def layernormalization(
        self, x: ir.Value, gain: ir.Value, shift: ir.Value, *, axis: int, epsilon: float
    ) -> tuple[str, list[ir.Value]]:
        emit, axes = self._emit, list(range(axis, 0))
        centred = emit("Sub", x, emit("ReduceMean", x, axes=axes))
        variance = emit("ReduceMean", emit("Pow", centred, 2), axes=axes)
        normal = emit("Div", centred, emit("Sqrt", emit("Add", variance, epsilon)))
        return "Add", [emit("Mul", normal, gain), shift]
