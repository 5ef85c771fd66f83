"""NVIDIA's rules for explicit quantization, checked on a finished graph.

They are from "Explicit Quantization" in TensorRT's manual, and onnx-tensorrt's operators.md.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from .converter import UnsupportedOpsError
from .values import array_of, layer_of, operand, producer_of

_PAIR = ("QuantizeLinear", "DequantizeLinear")
_NOT_PARSED = (
    *("AffineGrid", "BitShift", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor", "Col2Im"),
    *("Compress", "DFT", "Det", "MaxUnpool", "Unique"),
)
_LARGEST_K = 3839
_BYTES_OR_LESS = ("int4", "int8", "uint4", "uint8")


def check_tensorrt_rules(model: ir.Model) -> None:
    if refusals := [(node.op_type, rule, layer_of(node)) for node, rule in broken_rules(model)]:
        raise UnsupportedOpsError(refusals, "TensorRT cannot run these ops:")


def broken_rules(model: ir.Model) -> Iterator[tuple[ir.Node, str]]:
    for node in model.graph.all_nodes():
        if node.op_type in _PAIR:
            yield from ((node, rule) for rule in _pair_faults(node))
        elif any(map(_is_quantized, node.inputs)):
            yield node, "only DequantizeLinear may read quantized integers"
        if node.op_type in _NOT_PARSED:
            yield node, "its parser lacks this op"
        if node.op_type == "MaxPool" and len(node.outputs) > 1:
            yield node, "it gives no indices"
        if node.op_type == "TopK" and (_bound(operand(node, 1)) or 0) > _LARGEST_K:
            yield node, f"it takes at most {_LARGEST_K} values; lower k, nms_top_k or keep_top_k"
        if node.op_type == "GridSample" and node.meta.get("rank", 4) != 4:
            yield node, "it takes only images, with four axes"
        if (
            node.op_type == "ScatterND"
            and node.attributes.get_string("reduction", "none") != "none"
        ):
            yield node, "it can only overwrite"
        axis = _output_axis(node)
        if axis is not None and (weight := producer_of(node.inputs[1], "DequantizeLinear")):
            scale = array_of(weight.inputs[1])
            if (
                scale is not None
                and scale.size > 1
                and weight.attributes.get_int("axis", 1) != axis
            ):
                yield node, "a weight's scales must run over the output channels"


def _bound(count: ir.Value) -> int | None:
    """The most that it can be, if the graph says."""
    if (values := array_of(count)) is not None:
        return int(values.max())
    node = count.producer()
    if node is None or node.op_type not in ("Cast", "Concat", "Min", "Reshape"):
        return None
    operands = node.inputs if node.op_type == "Min" else node.inputs[:1]
    return min(filter(None, (_bound(x) for x in operands if x is not None)), default=None)


def _is_quantized(value: ir.Value | None) -> bool:
    stored = array_of(value)
    is_small = stored is not None and stored.dtype.name in _BYTES_OR_LESS
    return is_small or producer_of(value, "QuantizeLinear") is not None


def _pair_faults(node: ir.Node) -> Iterator[str]:
    scale, zero_point = map(array_of, [*node.inputs[1:], None][:2])
    if scale is None or not (np.isfinite(scale) & (scale > 0)).all():
        yield "its scale must be a positive constant"
    elif scale.size > 1 and not operand(node).is_initializer():
        yield "an activation has one scale"
    if zero_point is None or zero_point.dtype != np.int8:
        yield "its integers must be int8"
    elif zero_point.any():
        yield "its zero point must be 0"


def _output_axis(node: ir.Node) -> int | None:
    transposed = node.attributes.get_int("transB", 0)
    return {"Conv": 0, "ConvTranspose": 1, "Gemm": 1 - transposed, "MatMul": 1}.get(node.op_type)
