"""Matrix products and embeddings."""

from __future__ import annotations

from ...._config.ops import KEEPS_GRID, onnx_types
from ..builder import MARKER_OP
from ..graph import (
    BiasSlot,
    Graph,
    Tensor,
)
from ..registry import converts


@converts("matmul", "bmm", "mv")
def matmul(
    g: Graph, x: Tensor, y: Tensor, *, transpose_x: bool = False, transpose_y: bool = False
) -> Tensor:
    if x.rank > 1 == y.rank:  # ONNX Runtime would make one small product for each row.
        rows = _swap_last(g, x) if transpose_x else x
        return g.emit("Squeeze", g.emit("MatMul", rows, g.emit("Unsqueeze", y, [1])), [-1])
    product = g.emit(
        "MatMul", _swap_last(g, x) if transpose_x else x, _swap_last(g, y) if transpose_y else y
    )
    if x.rank == y.rank == 2 and x.is_float:
        flags = {"transA": int(transpose_x), "transB": int(transpose_y)}
        product.bias_slot = BiasSlot(1, g.layer, lambda bias: g.emit("Gemm", x, y, bias, **flags))
    elif x.rank > 2 == y.rank and not (transpose_x or transpose_y) and _are_quantized(x, y):
        product.bias_slot = BiasSlot(x.rank - 1, g.layer, lambda bias: _by_rows(g, x, y, bias))
    return product


def _are_quantized(x: Tensor, weight: Tensor) -> bool:
    while x.op_type in onnx_types(*KEEPS_GRID):
        x = x.operands[0]
    return x.op_type == weight.op_type == MARKER_OP and x.operands[0].op_type == MARKER_OP


def _by_rows(g: Graph, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Only Gemm has the bias inside its integer kernel."""
    rows = g.emit("Gemm", g.emit("Reshape", x, [-1, weight.shape[0]]), weight, bias)
    leading = g.sizes(x)[:-1]
    is_open = [isinstance(size, Tensor) for size in leading]
    if sum(is_open) == 1:
        leading[is_open.index(True)] = -1
    return g.emit("Reshape", rows, [*leading, weight.shape[1]])


def _swap_last(g: Graph, x: Tensor) -> Tensor:
    return x if x.rank < 2 else g.transpose(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])


@converts("addmm")
def addmm(g: Graph, addend: Tensor, x: Tensor, y: Tensor, *, alpha: float, beta: float) -> Tensor:
    return g.emit("Gemm", x, y, addend, alpha=alpha, beta=beta)


@converts("dot")
def dot(g: Graph, x: Tensor, y: Tensor) -> Tensor:
    return g.emit("ReduceSum", g.emit("Mul", x, y), [-1], keepdims=0)


@converts("einsum")
def einsum(g: Graph, factors: list[Tensor], *, equation: str) -> Tensor:
    return g.emit("Einsum", *factors, equation=equation)


@converts("embedding", ignoring=["sparse"])
def embedding(g: Graph, ids: Tensor, table: Tensor, *, padding_idx: int) -> Tensor:
    ids = g.cast(ids, "int64")
    rows = g.emit("Gather", table, ids)
    if padding_idx == -1:
        return rows
    # Paddle gives zeros for the padding id, whatever its row holds.
    return g.emit("Where", g.emit("Unsqueeze", g.emit("Equal", ids, padding_idx), [-1]), 0, rows)


@converts("linear_v2")
def linear(
    g: Graph, x: Tensor, weight: Tensor, bias: Tensor, *, transpose_weight: bool = False
) -> Tensor:
    return g.emit("Add", matmul(g, x, weight, transpose_y=transpose_weight), bias)
