"""Which versions of ONNX Runtime load a file. The one that deploys it is seldom this one."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from .files import MissingKernelError
from .runtime import onnxruntime
from .values import producer_of

_SINCE_OPSET = {21: 18, 20: 17, 19: 16}
"""The minor version that reads each opset. Earlier opsets were tried from 1.15 on."""
_OLDEST_TRIED = 15
_BLOCKS_SINCE = {4: 19, 8: 23}
_INTEGER_MATMUL_IN_21 = 21
_SHORT_INTEGERS = "INT8 INT16 UINT8"
_KERNELS_SINCE = {
    (op, ir.DataType[kind]): minor
    for minor, ops, kinds in (
        (20, "ArgMax ArgMin ReduceMean", "INT64"),
        (20, "ArgMin", "INT8 UINT8"),
        (20, "ReduceL1 ReduceL2 ReduceProd", "DOUBLE"),
        (21, "Add Div Equal Greater GreaterOrEqual Less LessOrEqual Mul Sub", _SHORT_INTEGERS),
        (21, "DepthToSpace", "UINT8"),
        (21, "Neg", "INT16"),
        (24, "Max Min", "INT8 UINT8"),
        (26, "TopK", _SHORT_INTEGERS),
        (28, "DepthToSpace SpaceToDepth", "INT8"),
        (28, "SpaceToDepth", "UINT8"),
        (31, "Where", "INT8"),
    )
    for op in ops.split()
    for kind in kinds.split()
}
"""From the kernels that each release from 1.16 to 1.32 lists for the CPU."""


def has_integer_matmul(model: ir.Model) -> bool:
    """Older runtimes fuse such a product into a kernel that they lack for opset 21."""
    return any(
        node.op_type == "MatMul" and all(producer_of(x, "DequantizeLinear") for x in node.inputs)
        for node in model.graph.all_nodes()
    )


def _needs(model: ir.Model) -> Iterator[tuple[int, str]]:
    """Minor versions, and what needs each."""
    opset = model.opset_imports[""]
    yield _SINCE_OPSET.get(opset, _OLDEST_TRIED), f"opset {opset}"
    if opset == 21 and has_integer_matmul(model):
        yield _INTEGER_MATMUL_IN_21, "an integer MatMul in opset 21"
    for node in ShapeInferencePass(False, False, False)(model.clone()).model.graph.all_nodes():
        if node.op_type == "MatMulNBits":
            bits = node.attributes["bits"].as_int()
            yield _BLOCKS_SINCE[bits], f"{bits}-bit weights in blocks"
        x = node.inputs[node.op_type == "Where"] if node.inputs else None
        if x is not None and x.dtype and (minor := _KERNELS_SINCE.get((node.op_type, x.dtype))):
            yield minor, f"{node.op_type} on {x.dtype.name.lower()}"


def oldest_runtime(model: ir.Model) -> str:
    """Raises if the installed one is older still, since it could not check the file."""
    minor, cause = max(_needs(model))
    if tuple(map(int, onnxruntime.__version__.split(".")[:2])) < (1, minor):
        raise MissingKernelError(
            f"This file needs ONNX Runtime 1.{minor} or later, for {cause}, but "
            f"{onnxruntime.__version__} is installed. Nothing was written. Run: "
            "pip install --upgrade onnxruntime"
        )
    return f"ONNX Runtime 1.{minor}"
