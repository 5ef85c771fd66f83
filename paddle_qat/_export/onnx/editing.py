"""What the rewrites of a finished graph share, beyond what ``onnx_ir`` has."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from ..._paddle.programs import Names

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
    """As Paddle knew it, before any padding of channels. It is empty if that cannot be told."""
    while "shape" not in value.meta and (node := value.producer()) and node.op_type in _ROUNDING:
        value = operand(node)
    return value.meta.get("shape", ())


def attributes_of(node: ir.Node) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in node.attributes.items()}


def made_by(value: ir.Value | None, op_type: str) -> ir.Node | None:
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


class Editor:
    """Adds and changes nodes, with names that say which layer they belong to.

    Nodes are added out of order, which ``finish`` mends.
    """

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        nodes = (node.name or "" for node in model.graph.all_nodes())
        self._names = Names([*ir.convenience.create_value_mapping(model.graph), *nodes])

    def nodes(self, *op_types: str) -> list[ir.Node]:
        return [node for node in self.model.graph.all_nodes() if node.op_type in op_types]

    def constant(self, like: ir.Node, role: str, values: Any) -> ir.Value:
        name = self._names.claim(f"{layer_of(like)}.{role}")
        value = ir.Value(name=name, const_value=ir.tensor(values))
        self.model.graph.register_initializer(value)
        return value

    def add(
        self,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        like: ir.Node,
        graph: ir.Graph | None = None,
        **attributes: Any,
    ) -> ir.Value:
        """The result of a new node in the layer, and by default in the branch, of ``like``."""
        name = self._names.claim(f"{layer_of(like)}/{op_type}")
        result = ir.val(self._names.claim(f"{name}:0"))
        ir.node(op_type, inputs, attributes, outputs=[result], graph=graph or like.graph, name=name)
        return result

    def emit(
        self, op_type: str, inputs: Sequence[Any], like: ir.Node, **attributes: Any
    ) -> ir.Value:
        """``add``, for inputs that may be arrays, or Python's integers or lists of them."""

        def value(x: Any) -> ir.Value:
            if isinstance(x, ir.Value):
                return x
            is_array = isinstance(x, (np.ndarray, np.generic))
            return self.constant(like, "constant", np.array(x, None if is_array else np.int64))

        return self.add(op_type, [*map(value, inputs)], like, **attributes)

    def fence(self, x: ir.Value, like: ir.Node) -> ir.Value:
        """A copy that ONNX Runtime neither moves a rounding across, nor fuses one through."""
        return self.add("Sum", [x], like)

    def change(
        self, node: ir.Node, op_type: str, inputs: Sequence[ir.Value | None], **attributes: Any
    ) -> ir.Value:
        """Let another op make the node's result."""
        node.name = self._names.claim(f"{layer_of(node)}/{op_type}")
        node.op_type, node.domain = op_type, ""
        node.resize_inputs(len(inputs))
        for index, value in enumerate(inputs):
            node.replace_input_with(index, value)
        node.attributes.clear()
        for attribute in ir.convenience.convert_attributes(attributes):
            node.attributes.add(attribute)
        return node.outputs[0]

    def bypass(self, node: ir.Node) -> ir.Value:
        """Take out an identity, and return what its readers now read."""
        source, result = operand(node), node.outputs[0]
        if result.is_graph_output():
            return self.change(node, "Identity", [source])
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
                value.name = self._names.claim(f"t{index}")
