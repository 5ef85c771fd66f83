"""Writing a finished graph in an earlier opset.

ONNX's own version converter has no way down for most of the ops that changed since 13.
"""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, defs, helper, numpy_helper

from .converter import OPSET, UnsupportedOpsError
from .editing import all_nodes, layer_of

# The opset from which on an attribute may have a value, where the schemas do not tell.
_VALUES_SINCE = {
    ("Pad", "mode", b"wrap"): 19,
    ("ScatterElements", "reduction", b"max"): 18,
    ("ScatterElements", "reduction", b"min"): 18,
}
_TYPES_SINCE: dict[int, int] = {
    **dict.fromkeys((TensorProto.FLOAT8E4M3FN, TensorProto.FLOAT8E5M2), 19),
    **dict.fromkeys((TensorProto.INT16, TensorProto.UINT16), 21),
}
_GRID_SAMPLE_MODES = {b"linear": "bilinear", b"cubic": "bicubic"}


def lower_opset(model: onnx.ModelProto, opset: int) -> None:
    """Change ``model`` in place, or name all that ``opset`` cannot hold."""
    if opset == OPSET:
        return
    _Lowering(model, opset).lower(model.graph)
    types = {tensor.name: tensor.data_type for tensor in model.graph.initializer}
    problems: dict[tuple[str, str], list[str]] = defaultdict(list)
    for node in all_nodes(model.graph):
        least = next(v for v in range(opset, OPSET + 1) if _fits(node, v, types))
        if least > opset:
            layers = problems[node.op_type, f"it needs opset {least}"]
            layers += [] if layer_of(node) in layers else [layer_of(node)]
    if problems:
        heading, fix = f"Opset {opset} cannot hold these ops:", "Raise opset, or rewrite them."
        raise UnsupportedOpsError(dict(problems), heading, fix)
    model.opset_import[0].version = opset
    model.ir_version = helper.find_min_ir_version_for(model.opset_import)


def _attributes(node: NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def _has(op_type: str, opset: int) -> bool:
    return bool(defs.has(op_type, opset))


def _fits(node: NodeProto, opset: int, types: dict[str, int]) -> bool:
    if opset == OPSET:
        return True
    if not _has(node.op_type, opset):
        return False
    schema, attributes = defs.get_schema(node.op_type, opset), _attributes(node)
    since = [
        _VALUES_SINCE.get((node.op_type, k, v), 0)
        for k, v in attributes.items()
        if type(v) is bytes
    ]
    for kind in (types.get(name, 0) for name in node.input):
        is_cast_of_integers = node.op_type == "Cast" and kind == TensorProto.INT16
        since.append(0 if is_cast_of_integers else _TYPES_SINCE.get(kind, 0))
    has_inputs = len(node.input) <= schema.max_input
    return (
        has_inputs and set(attributes) <= set(schema.attributes) and max(since, default=0) <= opset
    )


class _Lowering:
    def __init__(self, model: onnx.ModelProto, opset: int) -> None:
        self._model, self._opset = model, opset
        self._constants = {tensor.name: tensor for tensor in model.graph.initializer}
        self._types: dict[str, int] = {}
        self._made: list[NodeProto] = []
        if any(not _has(node.op_type, opset) for node in all_nodes(model.graph)):
            inferred = onnx.shape_inference.infer_shapes(model).graph
            values = (*inferred.input, *inferred.value_info, *inferred.output)
            self._types = {value.name: value.type.tensor_type.elem_type for value in values}

    def lower(self, graph: onnx.GraphProto) -> None:
        lowered = []
        for node in graph.node:
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    self.lower(attribute.g)
            if node.op_type == "Identity" and node.input[0] in self._constants:
                self._constants[node.output[0]] = self._constants[node.input[0]]
            self._node, self._made = node, []
            expand = getattr(self, f"_{node.op_type.lower()}", None)
            if expand is not None and not _has(node.op_type, self._opset):
                expand(*node.input, **_attributes(node))
                self._made[-1].output[0] = node.output[0]
            elif _has(node.op_type, self._opset):
                self._respell(node)
            lowered += self._made or [node]
        graph.CopyFrom(
            helper.make_graph(lowered, graph.name, graph.input, graph.output, graph.initializer)
        )

    def _respell(self, node: NodeProto) -> None:
        """The same node, as the earlier opset spells it."""
        known, attributes = defs.get_schema(node.op_type, self._opset).attributes, _attributes(node)
        for name, later in defs.get_schema(node.op_type, OPSET).attributes.items():
            default = (
                helper.get_attribute_value(later.default_value)
                if later.default_value.name
                else None
            )
            # Without num_outputs an earlier Split makes equal parts, as Paddle does.
            if name not in known and (name == "num_outputs" or attributes.get(name) == default):
                attributes.pop(name, None)
        if "axes" in known and node.op_type.startswith("Reduce") and len(node.input) > 1:
            attributes["axes"] = numpy_helper.to_array(self._constants[node.input.pop()]).tolist()
        if node.op_type == "GridSample" and self._opset < 20 and "mode" in attributes:
            attributes["mode"] = _GRID_SAMPLE_MODES.get(attributes["mode"], attributes["mode"])
        if attributes.keys() != _attributes(node).keys() or node.op_type == "GridSample":
            node.ClearField("attribute")
            node.attribute.extend(helper.make_attribute(*item) for item in attributes.items())

    def _emit(self, op_type: str, *inputs: str | float, **attributes: Any) -> str:
        kind = self._types.get(self._node.input[0]) or TensorProto.FLOAT
        dtype = helper.tensor_dtype_to_np_dtype(kind)
        names = [
            x
            if isinstance(x, str)
            else self._emit("Constant", value=numpy_helper.from_array(np.array(x, dtype)))
            for x in inputs
        ]
        name = f"{self._node.name}/{op_type}_{len(self._made)}"
        self._made.append(helper.make_node(op_type, names, [name], name, **attributes))
        return name

    def _hardswish(self, x: str) -> None:
        self._emit("Mul", x, self._emit("HardSigmoid", x, alpha=1 / 6, beta=0.5))

    def _gelu(self, x: str, approximate: bytes = b"none") -> None:
        emit = self._emit
        if approximate == b"none":
            curve = emit("Erf", emit("Div", x, math.sqrt(2)))
        else:
            cubic = emit("Add", x, emit("Mul", emit("Pow", x, 3), 0.044715))
            curve = emit("Tanh", emit("Mul", cubic, math.sqrt(2 / math.pi)))
        emit("Mul", emit("Mul", x, emit("Add", curve, 1)), 0.5)

    def _layernormalization(
        self, x: str, gain: str, shift: str, *, axis: int, epsilon: float
    ) -> None:
        emit, axes = self._emit, list(range(axis, 0))
        centred = emit("Sub", x, emit("ReduceMean", x, axes=axes))
        variance = emit("ReduceMean", emit("Pow", centred, 2), axes=axes)
        normal = emit("Div", centred, emit("Sqrt", emit("Add", variance, epsilon)))
        emit("Add", emit("Mul", normal, gain), shift)
