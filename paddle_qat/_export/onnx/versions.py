"""Which versions of ONNX Runtime load a file. The one that deploys it is seldom this one."""

from __future__ import annotations

import onnx_ir as ir

from .editing import made_by

_SINCE_OPSET = {21: 18, 20: 17, 19: 16}
"""The minor version that reads each opset. Earlier opsets were tried from 1.15 on."""
_OLDEST_TRIED = 15
_BLOCKS_SINCE = {4: 19, 8: 22}
_INTEGER_MATMUL_IN_21 = 21


def has_integer_matmul(model: ir.Model) -> bool:
    """Older runtimes fuse such a product into a kernel that they lack for opset 21."""
    return any(
        node.op_type == "MatMul" and all(made_by(x, "DequantizeLinear") for x in node.inputs)
        for node in model.graph.all_nodes()
    )


def oldest_runtime(model: ir.Model) -> str:
    opset = model.opset_imports[""]
    minors = [_SINCE_OPSET.get(opset, _OLDEST_TRIED)]
    if opset == 21 and has_integer_matmul(model):
        minors.append(_INTEGER_MATMUL_IN_21)
    blocks = (node for node in model.graph.all_nodes() if node.op_type == "MatMulNBits")
    minors += [_BLOCKS_SINCE[node.attributes["bits"].as_int()] for node in blocks]
    return f"ONNX Runtime 1.{max(minors)}"
