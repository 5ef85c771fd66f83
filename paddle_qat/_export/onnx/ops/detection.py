"""Decoding boxes, and sampling a feature map inside boxes or at offsets."""

from __future__ import annotations

import sys

import numpy as np

from ..graph import Graph, Tensor
from ..registry import converts
from ._indices import count_up_to, part


@converts("yolo_box")
def yolo_box(
    g: Graph,
    x: Tensor,
    image_sizes: Tensor,
    *,
    anchors: list[int],
    class_num: int,
    conf_thresh: float,
    downsample_ratio: int,
    clip_bbox: bool,
    scale_x_y: float,
    iou_aware: bool,
    iou_aware_factor: float,
) -> tuple[Tensor, Tensor]:
    count, (rows, columns) = len(anchors) // 2, (g.scalar(g.size(x, axis)) for axis in (2, 3))
    raw = part(g, x, count, sys.maxsize, 1) if iou_aware else x
    # [image, anchor, cell, field]
    raw = g.emit(
        "Transpose", g.emit("Reshape", raw, [0, count, 5 + class_num, -1]), perm=[0, 1, 3, 2]
    )
    confidence = g.emit("Sigmoid", part(g, raw, 4, 5))
    if iou_aware:
        overlap = g.emit("Sigmoid", g.emit("Reshape", part(g, x, 0, count, 1), [0, count, -1, 1]))
        powers = (confidence, 1 - iou_aware_factor), (overlap, iou_aware_factor)
        confidence = g.emit("Mul", *(g.emit("Pow", *power) for power in powers))

    cells = g.emit("Unsqueeze", count_up_to(g, g.emit("Mul", rows, columns)), [1])
    places = g.emit("Concat", g.emit("Mod", cells, columns), g.emit("Div", cells, columns), axis=1)
    offsets = g.emit(
        "Sub", g.emit("Mul", g.emit("Sigmoid", part(g, raw, 0, 2)), scale_x_y), (scale_x_y - 1) / 2
    )
    sizes = g.cast(
        g.emit("Gather", g.emit("Reshape", image_sizes, [-1, 1, 1, 2]), [1, 0], axis=3), x.dtype
    )
    cell = g.emit("Div", sizes, g.cast(g.vector([columns, rows]), x.dtype))
    centres = g.emit("Mul", g.emit("Add", offsets, g.cast(places, x.dtype)), cell)
    priors = (np.reshape(anchors, (count, 1, 2)) / (2 * downsample_ratio)).astype(x.dtype)
    halves = g.emit("Mul", g.emit("Mul", g.emit("Exp", part(g, raw, 2, 4)), priors), cell)
    low, high = g.emit("Sub", centres, halves), g.emit("Add", centres, halves)
    if clip_bbox:
        low, high = g.emit("Max", low, 0), g.emit("Min", high, g.emit("Sub", sizes, 1))

    is_faint = g.emit("Less", confidence, conf_thresh)
    boxes = g.emit("Concat", low, high, axis=-1)
    scores = g.emit("Mul", g.emit("Sigmoid", part(g, raw, 5, sys.maxsize)), confidence)
    return (
        g.emit("Reshape", g.emit("Where", is_faint, 0, boxes), [0, -1, 4]),
        g.emit("Reshape", g.emit("Where", is_faint, 0, scores), [0, -1, class_num]),
    )


@converts("roi_align")
def roi_align(
    g: Graph,
    x: Tensor,
    boxes: Tensor,
    boxes_per_image: Tensor | None,
    *,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    aligned: bool,
) -> Tensor:
    counts = g.vector([g.size(boxes, 0)] if boxes_per_image is None else boxes_per_image)
    numbers = g.emit("Unsqueeze", count_up_to(g, g.size(boxes, 0)), [1])
    is_past = g.emit("GreaterOrEqual", numbers, g.emit("CumSum", counts, np.array(0)))
    return g.emit(
        "RoiAlign",
        x,
        boxes,
        g.emit("ReduceSum", g.cast(is_past, "int64"), [1], keepdims=0),
        output_height=pooled_height,
        output_width=pooled_width,
        spatial_scale=spatial_scale,
        sampling_ratio=max(sampling_ratio, 0),
        coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
    )


@converts("deformable_conv", ignoring=["im2col_step"])
def deformable_conv(
    g: Graph,
    x: Tensor,
    offsets: Tensor,
    weight: Tensor,
    mask: Tensor | None,
    *,
    strides: list[int],
    paddings: list[int],
    dilations: list[int],
    deformable_groups: int,
    groups: int,
) -> Tensor:
    """As a GridSample and a pointwise convolution, since few runtimes have DeformConv."""
    outputs, per_group, *kernel = g.known_ints(g.sizes(weight), "the weight's shape")
    taps, channels = kernel[0] * kernel[1], per_group * groups
    rows, columns = (g.size(offsets, axis) for axis in (2, 3))
    moves = g.emit("Reshape", offsets, [-1, taps, 2, rows, columns])
    coordinates = []
    for axis in (1, 0):  # GridSample takes x first.
        spread = [-1, 1] if axis == 0 else [-1]
        starts = g.emit("Mul", count_up_to(g, (rows, columns)[axis], "float32"), strides[axis])
        within = np.indices(kernel)[axis].reshape(taps, 1, 1) * dilations[axis] - paddings[axis]
        regular = g.emit("Add", g.emit("Reshape", starts, spread), np.float32(within + 0.5))
        pixels = g.emit("Add", g.emit("Gather", moves, np.array(axis), axis=2), regular)
        half = g.emit("Div", g.scalar(g.size(x, 2 + axis), "float32"), 2)
        coordinates.append(
            g.emit("Reshape", g.emit("Sub", g.emit("Div", pixels, half), 1), [0, taps, -1, 1])
        )
    planes = g.emit("Reshape", x, [-1, channels // deformable_groups, *g.sizes(x)[2:]])
    samples = g.emit("GridSample", planes, g.emit("Concat", *coordinates, axis=-1))
    if mask is not None:
        cells = g.emit("Mul", g.scalar(rows), g.scalar(columns))
        samples = g.emit("Mul", samples, g.emit("Reshape", mask, [-1, 1, taps, cells]))
    patches = g.emit("Reshape", samples, [-1, channels * taps, rows, columns])
    return g.emit("Conv", patches, g.emit("Reshape", weight, [outputs, -1, 1, 1]), group=groups)
