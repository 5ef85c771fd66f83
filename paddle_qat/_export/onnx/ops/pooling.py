"""Max, average and adaptive pooling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...walk import Unsupported, require
from ..graph import (
    Graph,
    Int,
    Ints,
    Tensor,
)
from ..registry import converts
from ._padding import Pads, onnx_order, pad_attribute, window_pads


@converts("pool2d", "pool3d", "max_pool2d_with_index", "max_pool3d_with_index", "lp_pool2d")
def pool(
    g: Graph,
    x: Tensor,
    kernel_operand: Ints = (),
    *,
    strides: list[int],
    paddings: list[int],
    ceil_mode: bool,
    global_pooling: bool,
    adaptive: bool,
    kernel_size: Sequence[int] = (),
    pooling_type: str = "max",
    exclusive: bool = True,
    padding_algorithm: str = "EXPLICIT",
    data_format: str = "NCHW",
    norm_type: float = 0,
) -> Tensor | tuple[Tensor, Tensor]:
    x = g.to_channels_first(x, data_format)
    kernel = g.entries(kernel_size or kernel_operand)
    if global_pooling or adaptive:
        require(pooling_type in ("max", "avg"), f"adaptive {pooling_type} pooling")
        y = _adaptive(g, x, [1] * len(kernel) if global_pooling else kernel, pooling_type)
        return g.from_channels_first(y, x.rank, data_format)
    widths = g.known_ints(kernel, "the kernel size")
    pads = window_pads(x.shape[2:], widths, strides, paddings, padding_algorithm)
    ceil_mode = ceil_mode and pads is not None
    if pads is not None:
        # Paddle gives one result for a window that is larger than all there is, and ONNX none.
        sizes = (size and size + sum(pad) for size, pad in zip(x.shape[2:], pads))
        widths = [min(width, size or width) for width, size in zip(widths, sizes)]
        _refuse_empty_windows(x, widths, strides, pads, ceil_mode)
    window = {"kernel_shape": widths, "strides": strides, "ceil_mode": int(ceil_mode)}
    if g.op.endswith("with_index") and g.used_results > 1:
        # Apart, since a rounding of the maxima moves in front of their node, and would make ties.
        y = g.emit("MaxPool", x, **window, **pad_attribute(pads))
        _, indices = g.emit_many(2, "MaxPool", x, **window, **pad_attribute(pads))
        indices.dtype = np.dtype("int64")  # ONNX counts through the whole tensor, Paddle by plane.
        return y, g.emit("Mod", indices, g.emit("ReduceProd", g.sizes(x)[2:], keepdims=0))
    if pooling_type == "max":
        y = g.emit("MaxPool", x, **window, **pad_attribute(pads))
    elif pooling_type == "lp":
        # ONNX takes absolute values first, and Paddle does not.
        require(norm_type > 0 and norm_type % 2 == 0, f"norm_type {norm_type}")
        y = g.emit("LpPool", x, p=int(norm_type), **window, **pad_attribute(pads))
    elif exclusive:
        y = g.emit("AveragePool", x, **window, **pad_attribute(pads))
    else:
        y = _average_with_padding(g, x, window, pads)
    return g.from_channels_first(y, x.rank, data_format)


@converts("unpool", "unpool3d", ignoring=["data_format"])
def unpool(
    g: Graph,
    x: Tensor,
    indices: Tensor,
    size_operand: Ints = (),
    *,
    ksize: list[int],
    strides: list[int],
    padding: Sequence[int] = (),
    paddings: Sequence[int] = (),
    output_size: Sequence[int] = (),
) -> Tensor:
    """As a scatter into each plane, since few runtimes have MaxUnpool."""
    sizes = g.entries(output_size or size_operand)[2 - x.rank :]
    for axis, (width, stride, pad) in enumerate(zip(ksize, strides, padding or paddings)):
        if isinstance(size := sizes[axis], int) and size <= 0:  # It follows from a dynamic size.
            steps = g.emit("Mul", g.scalar(g.size(x, 2 + axis)), stride)
            sizes[axis] = g.emit("Add", steps, width - stride - 2 * pad)
    zeros = g.emit("Expand", g.constant(0, x.dtype), [*g.sizes(x)[:2], *sizes])
    planes = (g.emit("Reshape", each, [0, 0, -1]) for each in (zeros, indices, x))
    return g.emit("Reshape", g.emit("ScatterElements", *planes, axis=2), g.emit("Shape", zeros))


def _refuse_empty_windows(
    x: Tensor, widths: list[int], strides: list[int], pads: Pads, ceil_mode: bool
) -> None:
    """ONNX drops a window that holds only padding; Paddle keeps it and gives NaN or -3e38."""
    for size, width, stride, (before, after) in zip(x.shape[2:], widths, strides, pads):
        overhang = stride - 1 if size is None else -(size + before + after - width) % stride
        require(
            max(before, after + overhang * ceil_mode) < width,
            "a window can lie wholly in the padding",
        )


def _average_with_padding(g: Graph, x: Tensor, window: dict[str, Any], pads: Pads | None) -> Tensor:
    if pads is None:
        raise Unsupported("exclusive=False with SAME padding, a stride and a dynamic size")
    if not window["ceil_mode"] and all(after <= before for before, after in pads):
        return g.emit("AveragePool", x, count_include_pad=1, **window, **pad_attribute(pads))
    # On either side, Paddle counts only as much padding as there is before the data.
    require(
        not window["ceil_mode"] or all(after >= before for before, after in pads),
        "exclusive=False with ceil_mode and less padding after the data than before it",
    )
    counted = [(before, min(before, after)) for before, after in pads]
    uncounted = [(0, max(after - before, 0)) for before, after in pads]
    padded = x
    if any(map(any, counted)):
        # ONNX Runtime would merge the two, and its integer kernel then counts the overhang too.
        padded = g.emit("Sum", g.emit("Pad", x, onnx_order([(0, 0), (0, 0), *counted])))
    return g.emit("AveragePool", padded, **window, **pad_attribute(uncounted))


def _adaptive(g: Graph, x: Tensor, targets: list[Int], pooling_type: str) -> Tensor:
    op_type = "MaxPool" if pooling_type == "max" else "AveragePool"
    if all(target == 1 for target in targets):
        return g.emit(f"Global{op_type}", x)
    # An output size of None on a dynamic axis arrives as -1.
    widths = [
        size // target if size and target > 0 else 1
        for size, target in zip(x.shape[2:], targets)
        if isinstance(target, int) and (target == -1 or (size and size % target == 0))
    ]
    if len(widths) == len(targets):
        return x if max(widths) == 1 else g.emit(op_type, x, kernel_shape=widths, strides=widths)
    y = x
    for axis, target in enumerate(targets, start=2):
        if target not in (-1, x.shape[axis]):
            size, trailing = g.scalar(g.size(x, axis)), x.rank - 1 - axis
            y = _uneven_windows(g, y, axis, trailing, size, g.scalar(target), pooling_type)
    return y


def _uneven_windows(
    g: Graph, x: Tensor, axis: int, trailing: int, size: Tensor, count: Tensor, pooling_type: str
) -> Tensor:
    """Pool one axis: window i covers floor(i * size / count) up to ceil((i + 1) * size / count)."""
    scaled = g.emit("Unsqueeze", g.emit("Mul", g.emit("Range", 0, count, 1), size), [1])
    first = g.emit("Div", scaled, count)
    last = g.emit("Div", g.emit("Add", scaled, g.emit("Sub", size, 1)), count)
    lengths = g.emit("Add", g.emit("Sub", last, first), 1)
    steps = g.emit("Range", 0, g.emit("ReduceMax", lengths, keepdims=0), 1)
    # Short windows repeat their last element, which the average then leaves out.
    windows = g.emit("Gather", x, g.emit("Min", g.emit("Add", first, steps), last), axis=axis)
    if pooling_type == "max":
        return g.emit("ReduceMax", windows, [axis + 1], keepdims=0)
    inside = g.cast(g.emit("Less", steps, lengths), x.dtype)
    weights = g.emit("Div", inside, g.cast(lengths, x.dtype))
    weights = g.emit("Reshape", weights, [0, 0] + [1] * trailing)
    return g.emit("ReduceSum", g.emit("Mul", windows, weights), [axis + 1], keepdims=0)
