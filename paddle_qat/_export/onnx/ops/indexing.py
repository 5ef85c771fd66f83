"""Slices, gathers, and writes to part of a tensor."""

from __future__ import annotations

import functools
import sys

import numpy as np

from ...walk import require
from ..graph import (
    Graph,
    Int,
    Ints,
    Tensor,
    channels_last,
)
from ..registry import converts


@converts("slice", ignoring=["infer_flags"])
def plain_slice(
    g: Graph, x: Tensor, starts: Ints, ends: Ints, *, axes: list[int], decrease_axis: list[int]
) -> Tensor:
    first, last = g.entries(starts), g.entries(ends)
    if x.rank == 1 and isinstance(first[0], int) and isinstance(last[0], int):
        is_sizes = x.entries is not None or (x.data is not None and x.dtype.kind == "i")
        if is_sizes and (picked := g.entries(x)[first[0] : last[0]]):
            return _entry(g, picked[0]) if decrease_axis else g.vector(picked)
    last = [
        _past(g, start) if axis in decrease_axis and isinstance(start, Tensor) else end
        for axis, start, end in zip(axes, first, last)
    ]
    y = g.emit("Slice", x, first, last, axes)
    return g.emit("Squeeze", y, decrease_axis) if decrease_axis else y


def _past(g: Graph, index: Tensor) -> Tensor:
    """The end of the slice that holds only ``index``: for -1 that is not 0."""
    index = g.scalar(index)
    return g.emit("Where", g.emit("Equal", index, -1), sys.maxsize, g.emit("Add", index, 1))


def _entry(g: Graph, entry: Int) -> Tensor:
    return entry if isinstance(entry, Tensor) and entry.rank == 0 else g.scalar(entry)


@converts("strided_slice")
def strided_slice(
    g: Graph, x: Tensor, starts: Ints, ends: Ints, steps: Ints, *, axes: list[int]
) -> Tensor:
    return g.emit("Slice", x, g.vector(starts), g.vector(ends), axes, g.vector(steps))


@converts("flip")
def flip(g: Graph, x: Tensor, *, axis: list[int]) -> Tensor:
    count = len(axis)
    return g.emit("Slice", x, [-1] * count, [np.iinfo(np.int64).min] * count, axis, [-1] * count)


@converts("roll")
def roll(g: Graph, x: Tensor, shifts: Ints, *, axis: list[int]) -> Tensor:
    y = x if axis else g.emit("Reshape", x, [-1])
    for along, shift in zip(axis or [0], g.entries(shifts)):
        size = g.scalar(g.size(x, along)) if axis else g.emit("Size", x)
        cut = g.emit("Mod", g.emit("Neg", g.scalar(shift)), size)
        tail, head = (g.emit("Slice", y, [a], [b], [along]) for a, b in ((cut, size), (0, cut)))
        y = g.emit("Concat", tail, head, axis=along)
    return y if axis else g.emit("Reshape", y, g.emit("Shape", x))


@converts("gather")
def gather(g: Graph, x: Tensor, index: Tensor, axis: Tensor) -> Tensor:
    if index.rank == 2:  # Paddle takes a column as a vector.
        index = g.emit("Squeeze", index, [1])
    return g.emit("Gather", x, index, axis=g.known_axis(axis, x.rank))


@converts("index_select")
def index_select(g: Graph, x: Tensor, index: Tensor, *, axis: int) -> Tensor:
    return g.emit("Gather", x, index, axis=axis)


@converts("gather_nd")
def gather_nd(g: Graph, x: Tensor, index: Tensor) -> Tensor:
    return g.emit("GatherND", x, g.cast(index, "int64"))


@converts("take_along_axis", "index_sample")
def take_along_axis(g: Graph, x: Tensor, index: Tensor, *, axis: int = 1) -> Tensor:
    return g.emit("GatherElements", x, index, axis=axis)


@converts("repeat_interleave", ignoring=["output_size"])
def repeat_interleave(g: Graph, x: Tensor, *, repeats: int, axis: int) -> Tensor:
    count = g.emit("Mul", g.scalar(g.size(x, axis)), repeats)
    return g.emit("Gather", x, g.emit("Div", g.emit("Range", 0, count, 1), repeats), axis=axis)


@converts("masked_select")
def masked_select(g: Graph, x: Tensor, mask: Tensor) -> Tensor:
    mask = g.emit("Expand", mask, g.emit("Shape", x))
    x = g.emit("Expand", x, g.emit("Shape", mask))
    return g.emit("Compress", x, g.emit("Reshape", mask, [-1]))


@converts("nonzero")
def nonzero(g: Graph, x: Tensor) -> Tensor:
    require(x.rank, "a 0-D input")
    return g.emit("Transpose", g.emit("NonZero", g.cast(x, bool)), perm=[1, 0])


@converts("scatter_nd_add")
def scatter_nd_add(g: Graph, x: Tensor, index: Tensor, updates: Tensor) -> Tensor:
    return g.emit("ScatterND", x, g.cast(index, "int64"), updates, reduction="add")


@converts("scatter", "scatter_")
def scatter(g: Graph, x: Tensor, index: Tensor, updates: Tensor, *, overwrite: bool) -> Tensor:
    rows = g.emit("Reshape", g.cast(index, "int64"), [-1, 1])
    updates = updates if index.rank else g.emit("Unsqueeze", updates, [0])
    if overwrite:
        return g.emit("ScatterND", x, rows, updates)
    zeros = g.emit("Expand", g.constant(0, x.dtype), g.emit("Shape", updates))
    return g.emit("ScatterND", g.emit("ScatterND", x, rows, zeros), rows, updates, reduction="add")


_SCATTER_REDUCTIONS = {"add": "add", "amax": "max", "amin": "min", "mul": "mul", "multiply": "mul"}


@converts("put_along_axis", "put_along_axis_")
def put_along_axis(
    g: Graph,
    x: Tensor,
    index: Tensor,
    values: Tensor,
    *,
    axis: int,
    reduce: str,
    include_self: bool,
) -> Tensor:
    require(
        reduce == "assign" or (reduce in _SCATTER_REDUCTIONS and include_self), f"this {reduce}"
    )
    values = g.emit("Slice", values, [0] * index.rank, g.emit("Shape", index))
    reduction = _SCATTER_REDUCTIONS.get(reduce, "none")
    return g.emit("ScatterElements", x, index, values, axis=axis, reduction=reduction)


@converts("index_put", "index_put_")
def index_put(
    g: Graph, x: Tensor, indices: list[Tensor], value: Tensor, *, accumulate: bool
) -> Tensor:
    mask = indices[0]
    if len(indices) == 1 and mask.dtype == np.bool_ and set(value.shape) <= {1} and not accumulate:
        if trailing := list(range(mask.rank, x.rank)):
            mask = g.emit("Unsqueeze", mask, trailing)
        return g.emit("Where", mask, g.scalar(value, x.dtype), x)
    columns = [column for index in indices for column in _positions(g, index)]
    shape = g.emit("Shape", functools.reduce(functools.partial(g.emit, "Add"), columns))
    stacked = (g.emit("Unsqueeze", g.emit("Expand", column, shape), [-1]) for column in columns)
    rest = g.emit("Slice", g.emit("Shape", x), [len(columns)], [x.rank])
    updates = g.emit("Expand", g.cast(value, x.dtype), g.emit("Concat", shape, rest, axis=0))
    reduction = "add" if accumulate else "none"
    return g.emit("ScatterND", x, g.emit("Concat", *stacked, axis=-1), updates, reduction=reduction)


def _positions(g: Graph, index: Tensor) -> list[Tensor]:
    """For each axis that an index covers. A mask covers as many as it has."""
    if index.dtype != np.bool_:
        return [g.cast(index, "int64")]
    require(index.rank, "a 0-D mask")
    found = g.emit("NonZero", index)
    return [g.emit("Gather", found, np.array(axis)) for axis in range(index.rank)]


@converts("index_add", "index_add_")
def index_add(g: Graph, x: Tensor, index: Tensor, values: Tensor, *, axis: int) -> Tensor:
    order = list(range(x.rank))
    order[0], order[axis] = order[axis], 0
    rows = g.emit("Unsqueeze", g.cast(index, "int64"), [-1])
    x, values = g.transpose(x, order), g.transpose(values, order)
    y = g.emit("ScatterND", x, rows, values, reduction="add")
    y.shape = x.shape
    return g.transpose(y, order)


@converts("temporal_shift")
def temporal_shift(
    g: Graph, x: Tensor, *, seg_num: int, shift_ratio: float, data_format: str
) -> Tensor:
    """The first channels come from the frame before, and as many from the frame after."""
    axis = 4 if channels_last(data_format) else 2
    (channels,) = g.known_ints([g.size(x, axis - 1)], "the number of channels")
    ends = [0, *(int(np.float32(shift_ratio) * np.float32(channels * n)) for n in (1, 2)), channels]
    clips = g.emit("Reshape", x, [-1, seg_num, *g.sizes(x)[1:]])
    padded = g.emit("Pad", clips, [0, 1, 0, 0, 0] * 2)
    parts = (
        g.emit("Slice", padded, [first, start], [first + seg_num, stop], [1, axis])
        for first, start, stop in zip((0, 2, 1), ends, ends[1:])
        if start < stop
    )
    return g.emit("Reshape", g.emit("Concat", *parts, axis=axis), g.emit("Shape", x))


@converts("set_value", "set_value_")
def set_constant(
    g: Graph,
    x: Tensor,
    starts: Ints,
    ends: Ints,
    steps: Ints,
    *,
    axes: list[int],
    decrease_axes: list[int],
    none_axes: list[int],
    shape: list[int],
    values: list[float],
) -> Tensor:
    update = g.constant(np.reshape(values, shape), x.dtype)
    return set_slice(
        g,
        x,
        update,
        starts,
        ends,
        steps,
        axes=axes,
        decrease_axes=decrease_axes,
        none_axes=none_axes,
    )


@converts("set_value_with_tensor", "set_value_with_tensor_")
def set_slice(
    g: Graph,
    x: Tensor,
    update: Tensor,
    starts: Ints,
    ends: Ints,
    steps: Ints,
    *,
    axes: list[int],
    decrease_axes: list[int],
    none_axes: list[int],
) -> Tensor:
    require(not none_axes, "None in the index of an assignment")
    limits = [n for each in (starts, ends, steps) for n in g.entries(each) if isinstance(n, int)]
    if len(axes) == 1 and not decrease_axes and len(limits) == 3 and update.rank <= x.rank:
        span = range(x.shape[axes[0]] or 0)[slice(*limits)]
        if span and span.step == 1:
            return _with_span(g, x, g.cast(update, x.dtype), axes[0] % x.rank, span)
    # Slicing the positions of x tells where the update goes in the flattened x.
    shape = g.emit("Shape", x)
    positions = g.emit("Reshape", g.emit("Range", 0, g.emit("Size", x), 1), shape)
    if axes:
        positions = strided_slice(g, positions, starts, ends, steps, axes=axes)
    if decrease_axes:
        positions = g.emit("Squeeze", positions, decrease_axes)
    update = g.emit("Expand", g.cast(update, x.dtype), g.emit("Shape", positions))
    flat = (g.emit("Reshape", tensor, [-1]) for tensor in (x, positions, update))
    return g.emit("Reshape", g.emit("ScatterElements", *flat), shape)


def _with_span(g: Graph, x: Tensor, update: Tensor, axis: int, span: range) -> Tensor:
    """A concat copies whole rows, where a scatter takes one value at a time."""
    sizes = g.sizes(x)
    size, sizes[axis] = sizes[axis], len(span)
    head = [g.emit("Slice", x, [0], [span.start], [axis])] if span.start else []
    tail = [g.emit("Slice", x, [span.stop], [size], [axis])] if span.stop != size else []
    return g.emit("Concat", *head, g.emit("Expand", update, sizes), *tail, axis=axis)
