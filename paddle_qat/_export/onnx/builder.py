"""The one way to add to an ONNX graph, for the converters and for the rewrites after them."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx_ir as ir

from ..._paddle.programs import Names
from .values import layer_of, operand

MARKER_DOMAIN, MARKER_OP = "paddle_qat", "Marker"


class Builder:
    """New nodes are named after ``layer`` and go to the end of ``block``, so sort them later.

    A rewrite of one node gets the builder that is ``at`` that node.
    """

    def __init__(self, model: ir.Model, reserved: Iterable[str] = ()) -> None:
        self.model, self.block, self.layer = model, model.graph, ""
        self._float_type = np.dtype("float32")
        nodes = (node.name or "" for node in model.graph.all_nodes())
        self.names = Names([*reserved, *ir.convenience.create_value_mapping(model.graph), *nodes])

    def at(self, node: ir.Node, on_top: bool = False) -> Builder:
        """One that builds in the node's layer and, unless ``on_top``, in its branch or loop."""
        other = copy.copy(self)
        other.layer, other._float_type = layer_of(node), node.meta.get("dtype", np.dtype("float32"))
        other.block = self.model.graph if on_top or node.graph is None else node.graph
        return other

    def nodes(self, *op_types: str) -> list[ir.Node]:
        return [node for node in self.model.graph.all_nodes() if node.op_type in op_types]

    def store(self, values: Any, role: str = "constant") -> ir.Value:
        return self._initializer(f"{self.layer}.{role}", values)

    def _initializer(self, name: str, values: Any) -> ir.Value:
        value = ir.Value(name=self.names.claim(name), const_value=ir.tensor(values))
        self.model.graph.register_initializer(value)
        return value

    def _value(self, x: Any) -> ir.Value | None:
        if x is None or isinstance(x, ir.Value):
            return x
        is_typed = isinstance(x, (np.ndarray, np.generic))
        dtype = x.dtype if is_typed else self._float_type if isinstance(x, float) else np.int64
        return self.store(np.array(x, dtype))

    def _node(self, op_type: str, inputs: Iterable[Any], attributes: Any, count: int) -> ir.Node:
        name = self.names.claim(f"{self.layer}/{op_type}")
        return ir.node(
            op_type,
            [*map(self._value, inputs)],
            attributes,
            domain=MARKER_DOMAIN if op_type == MARKER_OP else "",
            outputs=[ir.val(self.names.claim(f"{name}:{index}")) for index in range(count)],
            graph=self.block,
            name=name,
        )

    def add(self, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        """A new node's result. An input may be an array, a number, or a list of integers."""
        return self._node(op_type, inputs, attributes, 1).outputs[0]

    def fence(self, x: ir.Value) -> ir.Value:
        """A copy that ONNX Runtime neither moves a rounding across, nor fuses one through."""
        return self.add("Sum", x)

    def change(self, node: ir.Node, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        """Let another op make the node's result."""
        node.name = self.names.claim(f"{layer_of(node)}/{op_type}")
        node.op_type, node.domain = op_type, ""
        node.resize_inputs(len(inputs))
        for index, x in enumerate(inputs):
            node.replace_input_with(index, self._value(x))
        node.attributes.clear()
        for attribute in ir.convenience.convert_attributes(attributes):
            node.attributes.add(attribute)
        return node.outputs[0]

    def bypass(self, node: ir.Node) -> ir.Value:
        """Take out an identity, and return what its readers now read."""
        source, result = operand(node), node.outputs[0]
        if result.is_graph_output():
            return self.change(node, "Identity", source)
        result.replace_all_uses_with(source)
        assert node.graph is not None
        node.graph.remove(node, safe=True)
        return source

    def finish(self, named: set[ir.Value]) -> None:
        """Other tensors between nodes get short names: long ones show in a small model's size."""
        graph = self.model.graph
        graph.sort()
        made = (value for node in graph.all_nodes() for value in node.outputs)
        for index, value in enumerate(made):
            if value.name and value not in named and not value.is_graph_output():
                value.name = self.names.claim(f"t{index}")
