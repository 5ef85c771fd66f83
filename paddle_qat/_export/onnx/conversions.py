"""Where a graph that the runtime has optimised goes from integers to float, or back."""

from __future__ import annotations

from collections import Counter, defaultdict

import onnx
from onnx import NodeProto

from .editing import layer_of
from .qdq import keeps_grid


def count_conversions(graph: onnx.GraphProto) -> dict[str, int]:
    """For each float op, the conversions beside it. The most come first."""
    makers = {name: node for node in graph.node for name in node.output}
    readers: dict[str, list[NodeProto]] = defaultdict(list)
    for node in graph.node:
        for name in node.input:
            readers[name].append(node)
    constants = {tensor.name for tensor in graph.initializer}
    causes: Counter[str] = Counter()
    for node in graph.node:
        if constants.issuperset(filter(None, node.input)):
            constants.update(node.output)
        elif node.op_type == "QuantizeLinear":
            cause = makers.get(node.input[0])
            while cause is not None and keeps_grid(cause):
                cause = makers.get(cause.input[0])
            causes[_named(cause) if cause else "the input"] += 1
        elif node.op_type == "DequantizeLinear":
            cause = next(iter(readers[node.output[0]]), None)
            while cause is not None and keeps_grid(cause):
                cause = next(iter(readers[cause.output[0]]), None)
            causes[_named(cause) if cause else "the output"] += 1
    return dict(causes.most_common())


def _named(node: NodeProto) -> str:
    layer = layer_of(node)
    op = "a change of grid" if node.op_type.endswith("uantizeLinear") else node.op_type
    return f"{op} in {layer}" if layer else op
