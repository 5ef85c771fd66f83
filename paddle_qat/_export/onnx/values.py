"""Reading a graph: what makes a value, who reads it, and its shape and grid."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from ..emitters import AffineParams

_ROUNDING = ("QuantizeLinear", "DequantizeLinear", "Clip")


def layer_of(node: ir.Node) -> str:
    layer, slash, _ = (node.name or "").partition("/")
    return layer if slash else ""


def operand(node: ir.Node, index: int = 0) -> ir.Value:
    value = node.inputs[index]
    assert value is not None
    return value


def array_of(value: ir.Value | None) -> np.ndarray | None:
    return None if value is None or value.const_value is None else value.const_value.numpy()


def constant_of(value: ir.Value) -> np.ndarray:
    """Through ``np.asarray``, NumPy 1 would make a float of a scalar."""
    assert value.const_value is not None
    return value.const_value.numpy()


def shape_of(value: ir.Value) -> tuple[int | None, ...]:
    """As Paddle knew it, so an activation's is without padded channels. Empty if unknown."""
    while "shape" not in value.meta and (node := value.producer()) and node.op_type in _ROUNDING:
        value = operand(node)
    return value.meta.get("shape", getattr(array_of(value), "shape", ()))


def grid_of(value: ir.Value | None) -> AffineParams | None:
    """That of a dequantized activation. Its scale carries it, so each copy of the node does too."""
    source = producer_of(value, "DequantizeLinear")
    return operand(source, 1).meta.get("grid") if source else None


def attributes_of(node: ir.Node) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in node.attributes.items()}


def producer_of(value: ir.Value | None, op_type: str) -> ir.Node | None:
    node = None if value is None else value.producer()
    return node if node is not None and node.op_type == op_type else None


def is_private(value: ir.Value) -> bool:
    """Whether exactly one node needs it, and that is not inside a further branch or loop."""
    uses = value.uses()
    return (
        len(uses) == 1
        and not value.is_graph_output()
        and next(iter(uses)).node.graph is value.graph
    )


def redirect(old: ir.Value, new: ir.Value, readers: Sequence[ir.Node]) -> None:
    for node in readers:
        for index, value in enumerate(node.inputs):
            if value is old:
                node.replace_input_with(index, new)


def with_outputs(model: ir.Model, names: Sequence[str]) -> ir.Model:
    """A copy that gives those tensors, without what they do not need. It shares the weights."""
    copy = model.clone()
    values = ir.convenience.create_value_mapping(copy.graph)
    copy.graph.outputs[:] = [values[name] for name in dict.fromkeys(names)]
    return RemoveUnusedNodesPass()(copy).model
