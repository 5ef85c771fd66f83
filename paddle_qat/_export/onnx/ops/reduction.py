"""Reductions, norms, running sums and sorting."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ...walk import require
from ..graph import (
    Graph,
    Int,
    Ints,
    Tensor,
)
from ..registry import converts

_REDUCTIONS = {
    "amax": "ReduceMax",
    "amin": "ReduceMin",
    "frobenius_norm": "ReduceL2",
    "logsumexp": "ReduceLogSumExp",
    "max": "ReduceMax",
    "mean": "ReduceMean",
    "mean_all": "ReduceMean",
    "min": "ReduceMin",
    "prod": "ReduceProd",
    "sum": "ReduceSum",
}


def _reduce(g: Graph, op_type: str, x: Tensor, axes: Sequence[int], keepdim: bool) -> Tensor:
    """No axes means all of them, in Paddle as in ONNX."""
    return g.emit(op_type, x, *([list(axes)] if axes else []), keepdims=int(keepdim))


def _positive(axes: Sequence[int], x: Tensor) -> list[int]:
    return sorted(axis % x.rank for axis in axes) if x.rank else []


@converts(*_REDUCTIONS, ignoring=["dtype"])
def reduce(
    g: Graph,
    x: Tensor,
    axis_operand: Ints = (),
    *,
    axis: Sequence[int] = (),
    keepdim: bool = False,
    keep_dim: bool = False,
    reduce_all: bool = False,
) -> Tensor:
    axes = [] if reduce_all else _positive(g.known_ints(axis or axis_operand, "the axes"), x)
    keepdim = keepdim or keep_dim
    if g.op == "mean" and x.rank == 4 and axes == [2, 3] and x.is_float:
        pooled = g.emit("GlobalAveragePool", x)
        return pooled if keepdim else g.emit("Flatten", pooled)
    dtype = np.dtype("int32") if g.result_dtype == np.bool_ else g.result_dtype
    return _reduce(g, _REDUCTIONS[g.op], g.cast(x, dtype), axes, keepdim)


@converts("var", "std", ignoring=["unbiased"])
def deviation(g: Graph, x: Tensor, *, axis: list[int], keepdim: bool, correction: float) -> Tensor:
    """As a model that the CUDA build saved has them."""
    axes = _positive(axis, x)
    centred = g.emit("Sub", x, _reduce(g, "ReduceMean", x, axes, True))
    sizes = [g.size(x, each) for each in axes or range(x.rank)]
    count = g.cast(g.emit("ReduceProd", sizes, keepdims=0), x.dtype)
    squares = _reduce(g, "ReduceSumSquare", centred, axes, keepdim)
    variance = g.emit("Div", squares, g.emit("Max", g.emit("Sub", count, correction), 0))
    return variance if g.op == "var" else g.emit("Sqrt", variance)


@converts("all", "any")
def reduce_logical(g: Graph, x: Tensor, *, axis: list[int], keepdim: bool) -> Tensor:
    # Counting also gives the right answer for an empty tensor.
    flags = g.cast(x, bool) if g.op == "any" else g.emit("Not", g.cast(x, bool))
    count = _reduce(g, "ReduceSum", g.cast(flags, "int64"), _positive(axis, x), keepdim)
    return g.emit("Greater" if g.op == "any" else "Equal", count, 0)


@converts("p_norm", ignoring=["epsilon"])  # Only the gradient uses epsilon.
def p_norm(
    g: Graph, x: Tensor, *, porder: float, axis: int, keepdim: bool, asvector: bool
) -> Tensor:
    axes = [] if asvector else _positive([axis], x)
    if porder in (1, 2):
        return _reduce(g, f"ReduceL{int(porder)}", x, axes, keepdim)
    magnitudes = g.emit("Abs", x)
    if math.isinf(porder):
        return _reduce(g, "ReduceMax" if porder > 0 else "ReduceMin", magnitudes, axes, keepdim)
    if porder == 0:
        return _reduce(g, "ReduceSum", g.emit("Sign", magnitudes), axes, keepdim)
    total = _reduce(g, "ReduceSum", g.emit("Pow", magnitudes, porder), axes, keepdim)
    return g.emit("Pow", total, 1 / porder)


@converts("argmax", "argmin", ignoring=["dtype"])
def arg_extreme(g: Graph, x: Tensor, axis: Tensor, *, keepdims: bool, flatten: bool) -> Tensor:
    op_type = "ArgMax" if g.op == "argmax" else "ArgMin"
    if flatten or not x.rank:
        index = g.emit(op_type, g.emit("Reshape", x, [-1]), keepdims=0)
        return g.emit("Reshape", index, [1] * x.rank) if keepdims else index
    return g.emit(op_type, x, axis=g.known_axis(axis, x.rank), keepdims=int(keepdims))


@converts("cumsum")
def cumsum(
    g: Graph, x: Tensor, axis: Tensor, *, flatten: bool, exclusive: bool, reverse: bool
) -> Tensor:
    if flatten:
        x = g.emit("Reshape", x, [-1])
    return g.emit("CumSum", x, g.scalar(axis), exclusive=int(exclusive), reverse=int(reverse))


@converts("topk", ignoring=["sorted"])  # Sorted is one of the orders that sorted=False allows.
def topk(g: Graph, x: Tensor, k: Int, *, axis: int, largest: bool) -> tuple[Tensor, Tensor]:
    require(x.rank, "a 0-D input")
    values, indices = g.emit_many(2, "TopK", x, [k], axis=axis, largest=int(largest))
    indices.dtype = np.dtype("int64")
    return values, indices


@converts("argsort", ignoring=["stable"])  # TopK is always stable.
def argsort(g: Graph, x: Tensor, *, axis: int, descending: bool) -> tuple[Tensor, Tensor]:
    require(x.rank, "a 0-D input")
    return topk(g, x, g.size(x, axis), axis=axis, largest=descending)
