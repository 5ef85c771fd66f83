"""Where a graph that the runtime has optimised goes from integers to float, or back."""

from __future__ import annotations

from collections import Counter

import onnx_ir as ir

from .qdq import keeps_grid
from .values import layer_of, operand


def count_conversions(graph: ir.Graph) -> dict[str, int]:
    """For each float op, the conversions beside it. The most come first."""
    constants: set[ir.Value] = set()
    causes: Counter[str] = Counter()
    for node in graph.all_nodes():
        if all(x is None or x.is_initializer() or x in constants for x in node.inputs):
            constants.update(node.outputs)
        elif node.op_type == "QuantizeLinear":
            cause = operand(node).producer()
            while cause is not None and keeps_grid(cause):
                cause = operand(cause).producer()
            causes[_named(cause) if cause else "the input"] += 1
        elif node.op_type == "DequantizeLinear":
            cause = _first_reader(node)
            while cause is not None and keeps_grid(cause):
                cause = _first_reader(cause)
            causes[_named(cause) if cause else "the output"] += 1
    return dict(causes.most_common())


def _first_reader(node: ir.Node) -> ir.Node | None:
    return next(iter(node.outputs[0].consumers()), None)


def _named(node: ir.Node) -> str:
    layer = layer_of(node)
    op = "a change of grid" if node.op_type.endswith("uantizeLinear") else node.op_type
    return f"{op} in {layer}" if layer else op
