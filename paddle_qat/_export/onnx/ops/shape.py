"""Ops that move data without changing it: reshapes, joins, splits, repeats and padding."""

from __future__ import annotations

import itertools
import math

import numpy as np

from ...walk import require
from ..graph import (
    Graph,
    Ints,
    Tensor,
    channels_last,
)
from ..registry import converts

_PAD_MODES = {"circular": "wrap", "constant": "constant", "reflect": "reflect", "replicate": "edge"}


@converts("builtin.combine")
def combine(g: Graph, *tensors: Tensor) -> list[Tensor]:
    return list(tensors)


@converts("builtin.split")
def take_apart(g: Graph, tensors: list[Tensor]) -> tuple[Tensor, ...]:
    return tuple(tensors)


@converts("builtin.slice")
def take_one(g: Graph, tensors: list[Tensor], *, index: int) -> Tensor:
    return tensors[index]


@converts("shape", "shape64")
def shape(g: Graph, x: Tensor) -> Tensor:
    sizes = g.sizes(x)
    if None not in x.shape:
        return g.vector(sizes)
    result = g.emit("Shape", x)
    result.entries = sizes
    return result


@converts("numel")
def numel(g: Graph, x: Tensor) -> Tensor:
    return g.emit("Size", x)


@converts("reshape")
def reshape(g: Graph, x: Tensor, target: Ints) -> Tensor:
    # A constant target lets runtimes infer shapes, and fuse across the Reshape.
    # In Paddle as in ONNX, 0 copies the input's size and -1 takes what is left.
    sizes = [
        0 if isinstance(size, Tensor) and size.size_of == (x, axis) else size
        for axis, size in enumerate(g.entries(target))
    ]
    dynamic = [axis for axis, size in enumerate(sizes) if isinstance(size, Tensor)]
    if len(dynamic) == 1 and -1 not in sizes and 0 not in sizes:
        sizes[dynamic[0]] = -1
    return g.emit("Reshape", x, sizes)


@converts("flatten")
def flatten(g: Graph, x: Tensor, *, start_axis: int, stop_axis: int) -> Tensor:
    if x.rank == 0:
        return g.emit("Reshape", x, [1])
    start, stop = start_axis % x.rank, stop_axis % x.rank + 1
    if stop - start == 1:
        return x
    merged = [size for size in x.shape[start:stop] if size is not None]
    # -1 cannot be resolved for an empty batch, so it is the second choice.
    size = math.prod(merged) if len(merged) == stop - start else -1
    return g.emit("Reshape", x, [*[0] * start, size, *g.sizes(x)[stop:]])


@converts("squeeze")
def squeeze(g: Graph, x: Tensor, axis: Ints) -> Tensor:
    if x.rank == 0:
        return x
    listed = sorted({entry % x.rank for entry in g.known_ints(axis, "the axes")})
    # Paddle skips an axis whose size is not 1, so at run time the rank could be either.
    axes = [entry for entry in listed or range(x.rank) if x.shape[entry] == 1]
    axes = sorted(axes + [entry for entry in listed if x.shape[entry] is None])
    require(listed or None not in x.shape, "dynamic sizes and no axis; name the axes to squeeze")
    require(x.rank - len(axes) == g.result_rank, "an axis of dynamic size")
    if x.op_type == "Unsqueeze" and g.entries(x.operands[1]) == axes:
        return x.operands[0]
    return g.emit("Squeeze", x, axes) if axes else x


@converts("unsqueeze")
def unsqueeze(g: Graph, x: Tensor, axis: Ints) -> Tensor:
    # Paddle inserts the axes one after the other; ONNX wants their final positions.
    is_new = [False] * x.rank
    for entry in g.known_ints(axis, "the axes"):
        is_new.insert(entry % (len(is_new) + 1), True)
    axes = [position for position, new in enumerate(is_new) if new]
    return g.emit("Unsqueeze", x, axes) if axes else x


@converts("transpose")
def transpose(g: Graph, x: Tensor, *, perm: list[int]) -> Tensor:
    return g.transpose(x, [axis % x.rank for axis in perm])


@converts("concat")
def concat(g: Graph, tensors: list[Tensor], axis: Tensor) -> Tensor:
    return g.emit("Concat", *tensors, axis=g.known_axis(axis, tensors[0].rank))


@converts("stack")
def stack(g: Graph, tensors: list[Tensor], *, axis: int) -> Tensor:
    if all(x.rank == 0 and x.dtype.kind == "i" for x in tensors):
        return g.vector(tensors)
    return g.emit("Concat", *(g.emit("Unsqueeze", x, [axis]) for x in tensors), axis=axis)


@converts("split")
def split(g: Graph, x: Tensor, sections: Ints, axis: Tensor) -> list[Tensor]:
    along = g.known_axis(axis, x.rank)
    sizes = list(g.entries(sections))
    if -1 in sizes:
        # The sum of the sizes includes the -1.
        rest = g.emit("Sub", g.scalar(g.size(x, along)), g.emit("ReduceSum", sizes, keepdims=0))
        sizes[sizes.index(-1)] = g.emit("Sub", rest, 1)
    return g.emit_many(len(sizes), "Split", x, sizes, axis=along)


@converts("split_with_num")
def split_evenly(g: Graph, x: Tensor, axis: Tensor, *, num: int) -> list[Tensor]:
    return g.emit_many(num, "Split", x, axis=g.known_axis(axis, x.rank), num_outputs=num)


@converts("unbind", "unstack")
def unbind(g: Graph, x: Tensor, *, axis: int, num: int = 0) -> list[Tensor]:
    count = num or g.known_ints([g.size(x, axis)], "the size of the axis")[0]
    return [g.emit("Gather", x, np.array(index), axis=axis) for index in range(count)]


@converts("expand")
def expand(g: Graph, x: Tensor, target: Ints) -> Tensor:
    # Paddle's -1 keeps a size, as ONNX's 1 does.
    sizes = g.vector([1 if size == -1 else size for size in g.entries(target)])
    return g.emit("Expand", x, sizes if sizes.data is not None else g.emit("Abs", sizes))


@converts("expand_as")
def expand_as(g: Graph, x: Tensor, like: Tensor | None, *, target_shape: list[int]) -> Tensor:
    return expand(g, x, target_shape) if like is None else g.emit("Expand", x, shape(g, like))


@converts("broadcast_tensors")
def broadcast_tensors(g: Graph, tensors: list[Tensor]) -> list[Tensor]:
    results = list(tensors)
    for first, second in itertools.permutations(range(len(tensors)), 2):
        results[first] = g.emit("Expand", results[first], shape(g, tensors[second]))
    return results


@converts("tile")
def tile(g: Graph, x: Tensor, repeat_times: Ints) -> Tensor:
    repeats = g.entries(repeat_times)
    padded = [1] * (x.rank - len(repeats)) + repeats
    if len(repeats) > x.rank:
        x = g.emit("Unsqueeze", x, list(range(len(repeats) - x.rank)))
    return g.emit("Tile", x, padded)


@converts("pad")
def pad(g: Graph, x: Tensor, value: Tensor, *, paddings: list[int]) -> Tensor:
    return g.emit("Pad", x, paddings[::2] + paddings[1::2], g.scalar(value, x.dtype))


@converts("pad3d")
def pad3d(
    g: Graph, x: Tensor, paddings: Ints, *, mode: str, pad_value: float, data_format: str
) -> Tensor:
    require(mode in _PAD_MODES, f"mode {mode!r}")
    left, right, top, bottom, front, back = g.entries(paddings)
    first = 1 if channels_last(data_format) else 2
    pads = dict(enumerate([(front, back), (top, bottom), (left, right)], start=first))
    # Paddle lifts 1-D and 2-D inputs to 3-D; padding them as they were lets runtimes fuse the Pad.
    added = g.known_ints(x.operands[1], "the axes") if x.op_type == "Unsqueeze" else []
    if added and all(pads.get(axis) == (0, 0) for axis in added):
        x = x.operands[0]
    else:
        added = []
    kept = [pads.get(axis, (0, 0)) for axis in range(5) if axis not in added]
    amounts = [before for before, _ in kept] + [after for _, after in kept]
    padded = g.emit("Pad", x, amounts, pad_value, mode=_PAD_MODES[mode])
    return g.emit("Unsqueeze", padded, added) if added else padded
