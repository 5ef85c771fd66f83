"""Constants, fills and ranges."""

from __future__ import annotations

import numpy as np

from ...walk import require
from ..graph import (
    Graph,
    Int,
    Ints,
    Tensor,
)
from ..registry import converts

# Larger fills are made at run time, to keep the file small.
_STORED_SIZE = 256


def _fill(g: Graph, value: Tensor, shape: Ints) -> Tensor:
    value, shape = g.scalar(value, g.result_dtype), g.vector(shape)
    if value.data is not None and shape.data is not None and shape.data.prod() <= _STORED_SIZE:
        return g.constant(np.full(shape.data, value.data), value.dtype)
    return g.emit("Expand", value, shape)


def _number(g: Graph, value: float) -> Tensor:
    if g.result_dtype.kind == "i":
        # The attribute is a double, which rounds the largest integers out of their range.
        limits = np.iinfo(g.result_dtype)
        value = int(min(max(value, limits.min), limits.max))
    return g.constant(value, g.result_dtype)


@converts("full", ignoring=["dtype"])
def full(g: Graph, *, shape: list[int], value: float) -> Tensor:
    require(min(shape, default=0) >= 0, "a size of -1; take sizes from paddle.shape")
    return _fill(g, _number(g, value), shape)


@converts("full_with_tensor", ignoring=["dtype"])
def full_with_tensor(g: Graph, value: Tensor, shape: Ints) -> Tensor:
    return _fill(g, value, shape)


@converts("full_like", ignoring=["dtype"])
def full_like(g: Graph, x: Tensor, value: Tensor) -> Tensor:
    return _fill(g, value, g.sizes(x))


@converts("empty", ignoring=["dtype"])
def empty(g: Graph, shape: Ints) -> Tensor:
    return _fill(g, _number(g, 0), shape)


@converts("empty_like", ignoring=["dtype"])
def empty_like(g: Graph, x: Tensor) -> Tensor:
    return empty(g, g.sizes(x))


@converts("full_batch_size_like", ignoring=["dtype"])
def full_batch_size_like(
    g: Graph, x: Tensor, *, shape: list[int], value: float, input_dim_idx: int, output_dim_idx: int
) -> Tensor:
    sizes: list[Int] = list(shape)
    sizes[output_dim_idx] = g.size(x, input_dim_idx)
    return _fill(g, _number(g, value), sizes)


@converts("full_int_array", ignoring=["dtype"])
def full_int_array(g: Graph, *, value: list[int]) -> Tensor:
    return g.constant(value, g.result_dtype)


@converts("assign_value", "assign_value_", ignoring=["dtype"])
def assign_value(
    g: Graph, target: Tensor | None = None, *, shape: list[int], values: list[float]
) -> Tensor:
    return g.constant(np.reshape(values, shape), g.result_dtype)


@converts("arange", ignoring=["dtype"])
def arange(g: Graph, start: Tensor, end: Tensor, step: Tensor) -> Tensor:
    bounds = (start, end, step)
    # Range adds the step up again and again, which drifts in single precision.
    dtype = "float64" if any(bound.is_float for bound in bounds) else "int64"
    return g.emit("Range", *(g.scalar(bound, dtype) for bound in bounds))


@converts("linspace", ignoring=["dtype"])
def linspace(g: Graph, start: Tensor, stop: Tensor, count: Tensor) -> Tensor:
    require(g.result_dtype.kind == "f", "an integer dtype")
    start, stop, count = (g.scalar(x, "float64") for x in (start, stop, count))
    step = g.emit("Div", g.emit("Sub", stop, start), g.emit("Max", g.emit("Sub", count, 1), 1))
    return g.emit("Add", start, g.emit("Mul", g.emit("Range", 0, count, 1), step))


@converts("eye", ignoring=["dtype"])
def eye(g: Graph, rows: Tensor, columns: Tensor) -> Tensor:
    return one_hot(g, g.emit("Range", 0, g.scalar(rows), 1), columns)


@converts("one_hot")
def one_hot(g: Graph, x: Tensor, classes: Tensor) -> Tensor:
    labels = g.emit("Unsqueeze", g.cast(x, "int64"), [-1])
    return g.emit("Equal", labels, g.emit("Range", 0, g.scalar(classes), 1))


@converts("meshgrid")
def meshgrid(g: Graph, vectors: list[Tensor]) -> list[Tensor]:
    shape = g.vector([g.size(x, 0) if x.rank else 1 for x in vectors])
    return [
        g.emit("Expand", g.emit("Reshape", x, [-1] + [1] * (len(vectors) - 1 - axis)), shape)
        for axis, x in enumerate(vectors)
    ]


@converts("tril", "triu")
def triangle(g: Graph, x: Tensor, *, diagonal: int) -> Tensor:
    x = x if x.is_float else g.cast(x, "int64")  # Older runtimes have no other kernels.
    return g.emit("Trilu", x, np.array(diagonal), upper=int(g.op == "triu"))
