"""Rewriting a finished ONNX graph."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, helper, numpy_helper

from ..capture import Names
from .graph import CAPTURE


def _captures(node: NodeProto) -> list[NodeProto]:
    inner = (each for attribute in node.attribute for each in attribute.g.node)
    return [each for each in inner if each.doc_string == CAPTURE]


def all_nodes(graph: onnx.GraphProto) -> Iterator[NodeProto]:
    """Those in branches and loops too."""
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from all_nodes(attribute.g)


def layer_of(node: NodeProto) -> str:
    layer = node.name.partition("/")[0] if "/" in node.name else ""
    return "" if layer == "model" else str(layer)


class Editor:
    """The nodes of a graph by the tensors that they make and read. ``finish`` restores order."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.model = model
        self.nodes = list(model.graph.node)
        for node in self.nodes:  # Until ``finish``, what a subgraph reads counts as an input.
            node.input.extend(capture.input[0] for capture in _captures(node))
        self.outputs = [output.name for output in model.graph.output]
        self.initializers = {tensor.name: tensor for tensor in model.graph.initializer}
        self.producers = {name: node for node in self.nodes for name in node.output}
        self._readers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in self.nodes:
            for name in node.input:
                self._readers[name].append(node)
        named = (each.name for each in (*self.nodes, *model.graph.input))
        self._names = Names([*self.producers, *self.initializers, *self._readers, *named])

    def readers(self, name: str) -> list[NodeProto]:
        return list(self._readers[name])

    def is_private(self, name: str) -> bool:
        """Whether exactly one node needs the tensor."""
        return len(self._readers[name]) == 1 and name not in self.outputs

    def value(self, name: str) -> np.ndarray | None:
        return numpy_helper.to_array(self.initializers[name]) if name in self.initializers else None

    def fresh_name(self, name: str) -> str:
        return self._names.claim(name)

    def constant(self, name: str, values: np.ndarray | onnx.TensorProto) -> str:
        is_proto = isinstance(values, onnx.TensorProto)
        tensor: Any = values if is_proto else numpy_helper.from_array(np.asarray(values))
        tensor.name = self.fresh_name(name)
        self.initializers[tensor.name] = tensor
        return str(tensor.name)

    def add(self, op_type: str, inputs: list[str], like: NodeProto, **attributes: Any) -> NodeProto:
        """A node of the same layer as ``like``."""
        name = self.fresh_name(f"{like.doc_string or 'model'}/{op_type}")
        output = self.fresh_name(f"{name}_output")
        node = helper.make_node(op_type, inputs, [output], name, like.doc_string, **attributes)
        self.nodes.append(node)
        self.producers[output] = node
        for read in inputs:
            self._readers[read].append(node)
        return node

    def set_inputs(self, node: NodeProto, inputs: list[str]) -> None:
        for name in node.input:
            self._readers[name] = [other for other in self._readers[name] if other is not node]
        node.input[:] = inputs
        for name in inputs:
            self._readers[name].append(node)

    def redirect(self, old: str, new: str, readers: list[NodeProto]) -> None:
        for node in readers:
            self.set_inputs(node, [new if name == old else name for name in node.input])

    def replace(self, old: NodeProto, new: NodeProto) -> None:
        """Let ``new``, which nothing reads yet, make the tensor that ``old`` made."""
        new.output[0] = old.output[0]
        self.producers[new.output[0]] = new
        self.set_inputs(old, [])

    def bypass(self, node: NodeProto) -> str:
        """Take out an identity, and return the name that its tensor now has."""
        source, result = node.input[0], node.output[0]
        if result not in self.outputs:
            self.redirect(result, source, self.readers(result))
            self.set_inputs(node, [])
            return str(source)
        self.replace(node, self.add("Identity", [source], node))
        return str(result)

    def finish(self, probes: list[str], kept_names: set[str]) -> onnx.ModelProto:
        """The model with the nodes that its outputs and ``probes`` need, in an order that runs.

        Other tensors between nodes get short names: long ones show in a small model's size.
        """
        ordered, visited = [], set()
        pending = [(name, False) for name in reversed([*self.outputs, *probes])]
        while pending:
            name, is_ready = pending.pop()
            node = self.producers.get(name)
            if node is not None and is_ready:
                ordered.append(node)
            elif node is not None and id(node) not in visited:
                visited.add(id(node))
                pending += [(name, True), *((read, False) for read in reversed(node.input))]
        read = dict.fromkeys(name for node in ordered for name in node.input)
        made = (name for node in ordered for name in node.output)
        kept_names = {"", *kept_names, *probes, *self.outputs}
        short = {
            name: self.fresh_name(f"t{i}") for i, name in enumerate(made) if name not in kept_names
        }
        for node in ordered:
            node.ClearField("doc_string")
            for names in (node.input, node.output):
                names[:] = [short.get(name, name) for name in names]
            for capture in reversed(_captures(node)):
                capture.input[0] = node.input.pop()
        old = self.model
        graph = helper.make_graph(
            ordered,
            old.graph.name,
            old.graph.input,
            old.graph.output,
            [self.initializers[name] for name in read if name in self.initializers],
        )
        return helper.make_model(
            graph,
            opset_imports=[opset for opset in old.opset_import if not opset.domain],
            ir_version=old.ir_version,
            producer_name=old.producer_name,
        )


def with_outputs(model: onnx.ModelProto, more: Iterable[str] = ()) -> onnx.ModelProto:
    """A copy that also gives those tensors, without the nodes that no output needs."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    graph = copy.graph
    needed = {output.name for output in graph.output}
    extra = [name for name in dict.fromkeys(more) if name not in needed]
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in extra)
    needed.update(extra)
    for index in reversed(range(len(graph.node))):
        if needed.isdisjoint(graph.node[index].output):
            del graph.node[index]
        else:
            node = graph.node[index]
            needed.update(name for each in (node, *_captures(node)) for name in each.input)
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in needed:
            del graph.initializer[index]
    return copy
