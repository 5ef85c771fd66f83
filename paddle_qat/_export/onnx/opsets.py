"""Writing a finished graph in an earlier opset.

ONNX's own version converter has no way down for most of the ops that changed since 13.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
from onnx import defs, helper

from .builder import Builder
from .converter import UnsupportedOpsError
from .graph import OPSET
from .values import attributes_of, constant_of, layer_of, operand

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
_Add = Callable[..., ir.Value]


def lower_opset(model: ir.Model, opset: int) -> None:
    """Change ``model`` in place, or name all that ``opset`` cannot hold."""
    if opset == OPSET:
        return
    builder = Builder(model)
    for node in list(model.graph.all_nodes()):
        if defs.has(node.op_type, opset):
            _respell(node, opset)
        elif expand := _EXPANSIONS.get(node.op_type):
            here = builder.at(node)
            here.change(node, *expand(here.add, *node.inputs, **attributes_of(node)))
    model.graph.sort()
    refusals = []
    for node in model.graph.all_nodes():
        if (least := next((v for v in range(opset, OPSET) if _fits(node, v)), OPSET)) > opset:
            refusals.append((node.op_type, f"it needs opset {least}", layer_of(node)))
    if refusals:
        heading, fix = f"Opset {opset} cannot hold these ops:", "Pass a higher opset."
        raise UnsupportedOpsError(refusals, heading, fix)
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


def _hardswish(add: _Add, x: ir.Value) -> tuple[Any, ...]:
    return "Mul", x, add("HardSigmoid", x, alpha=1 / 6, beta=0.5)


def _gelu(add: _Add, x: ir.Value, approximate: str = "none") -> tuple[Any, ...]:
    if approximate == "none":
        curve = add("Erf", add("Div", x, math.sqrt(2)))
    else:
        cubic = add("Add", x, add("Mul", add("Pow", x, 3.0), 0.044715))
        curve = add("Tanh", add("Mul", cubic, math.sqrt(2 / math.pi)))
    return "Mul", add("Mul", x, add("Add", curve, 1.0)), 0.5


def _layer_norm(
    add: _Add, x: ir.Value, gain: ir.Value, shift: ir.Value, *, axis: int, epsilon: float
) -> tuple[Any, ...]:
    axes = list(range(axis, 0))
    centred = add("Sub", x, add("ReduceMean", x, axes=axes))
    variance = add("ReduceMean", add("Pow", centred, 2.0), axes=axes)
    normal = add("Div", centred, add("Sqrt", add("Add", variance, epsilon)))
    return "Add", add("Mul", normal, gain), shift


_EXPANSIONS: dict[str, Any] = {
    "Gelu": _gelu,
    "HardSwish": _hardswish,
    "LayerNormalization": _layer_norm,
}
"""Ops in terms of older ones. Each returns the last op and its inputs."""
