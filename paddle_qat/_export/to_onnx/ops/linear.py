"""Matrix products and embeddings."""

from __future__ import annotations

from paddle_qat._export.to_onnx.graph import (
    BiasSlot,
    Graph,
    Tensor,
)
from paddle_qat._export.to_onnx.registry import converts


@converts("matmul", "bmm", "mv")
def matmul(
    g: Graph, x: Tensor, y: Tensor, *, transpose_x: bool = False, transpose_y: bool = False
) -> Tensor:
    product = g.emit(
        "MatMul", _swap_last(g, x) if transpose_x else x, _swap_last(g, y) if transpose_y else y
    )
    if x.rank == y.rank == 2 and x.is_float:
        flags = {"transA": int(transpose_x), "transB": int(transpose_y)}
        product.bias_slot = BiasSlot(1, g.layer, lambda bias: g.emit("Gemm", x, y, bias, **flags))
    return product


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
