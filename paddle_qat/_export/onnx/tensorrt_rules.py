"""NVIDIA's rules for explicit quantization, checked on a finished graph.

They are from "Explicit Quantization" in TensorRT's manual, and onnx-tensorrt's operators.md.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import onnx
from onnx import NodeProto, helper, numpy_helper

from .converter import UnsupportedOpsError
from .editing import all_nodes, layer_of

_PAIR = ("QuantizeLinear", "DequantizeLinear")
_NOT_PARSED = ("Col2Im", "Compress")
_BYTES_OR_LESS = ("int4", "int8", "uint4", "uint8")


def check_tensorrt_rules(model: onnx.ModelProto) -> None:
    problems: dict[tuple[str, str], list[str]] = defaultdict(list)
    for node, rule in broken_rules(model):
        problems[node.op_type, rule].append(layer_of(node))
    if problems:
        raise UnsupportedOpsError(
            {key: list(dict.fromkeys(layers)) for key, layers in problems.items()},
            "TensorRT cannot run these ops:",
            "Rewrite them with other ops, or move them out of the exported model.",
        )


def broken_rules(model: onnx.ModelProto) -> Iterator[tuple[NodeProto, str]]:
    constants = {t.name: numpy_helper.to_array(t) for t in model.graph.initializer}
    nodes = list(all_nodes(model.graph))
    makers = {name: node for node in nodes for name in node.output}
    integers = {name for name, array in constants.items() if array.dtype.name in _BYTES_OR_LESS}
    integers |= {node.output[0] for node in nodes if node.op_type == "QuantizeLinear"}
    for node in nodes:
        if node.op_type in _PAIR:
            yield from ((node, rule) for rule in _pair_faults(node, constants))
        elif not integers.isdisjoint(node.input):
            yield node, "only DequantizeLinear may read quantized integers"
        if node.op_type in _NOT_PARSED:
            yield node, "its parser lacks this op"
        if node.op_type == "MaxPool" and len(node.output) > 1:
            yield node, "it gives no indices"
        weight = makers.get(node.input[1]) if len(node.input) > 1 else None
        if weight is not None and weight.op_type == "DequantizeLinear":
            axis, scale = _output_axis(node), constants.get(weight.input[1], np.zeros(()))
            if axis is not None and scale.size > 1 and _attribute(weight, "axis", 1) != axis:
                yield node, "a weight's scales must run over the output channels"


def _pair_faults(node: NodeProto, constants: dict[str, np.ndarray]) -> Iterator[str]:
    scale, zero_point = (constants.get(name) for name in [*node.input[1:], ""][:2])
    if scale is None or not (np.isfinite(scale) & (scale > 0)).all():
        yield "its scale must be a positive constant"
    elif scale.size > 1 and node.input[0] not in constants:
        yield "an activation has one scale"
    if zero_point is None or zero_point.dtype != np.int8:
        yield "its integers must be int8"
    elif zero_point.any():
        yield "its zero point must be 0"


def _output_axis(node: NodeProto) -> int | None:
    axes = {"Conv": 0, "ConvTranspose": 1, "Gemm": 1 - _attribute(node, "transB", 0), "MatMul": 1}
    return axes.get(node.op_type)


def _attribute(node: NodeProto, name: str, default: int) -> int:
    return next((helper.get_attribute_value(a) for a in node.attribute if a.name == name), default)
