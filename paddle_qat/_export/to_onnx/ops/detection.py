"""The ops that end a detector: box decoding, suppression, and sampling inside boxes."""

from __future__ import annotations

import sys

import numpy as np

from paddle_qat._export.to_onnx.graph import Graph, Tensor
from paddle_qat._export.to_onnx.registry import converts, require


def _part(g: Graph, x: Tensor, start: int, stop: int, axis: int = -1) -> Tensor:
    return g.emit("Slice", x, [start], [stop], [axis])


def _count_up_to(g: Graph, size: int | Tensor, dtype: str = "int64") -> Tensor:
    return g.cast(g.emit("Range", 0, g.scalar(size), 1), dtype)


def _suppress(g: Graph, boxes: Tensor, scores: Tensor, *thresholds: float) -> Tensor:
    """Rows of image, class and box, in that order and then by falling score."""
    # A box that is inside out has no area for Paddle, where ONNX would turn it round.
    low = _part(g, boxes, 0, 2)
    boxes = g.emit("Concat", low, g.emit("Max", low, _part(g, boxes, 2, 4)), axis=-1)
    limits = (np.array([threshold], np.float32) for threshold in thresholds)
    kept = g.emit("NonMaxSuppression", boxes, scores, [sys.maxsize], *limits)
    kept.dtype = np.dtype("int64")
    return kept


def _best(g: Graph, scores: Tensor, count: int, size: int | Tensor) -> tuple[Tensor, Tensor]:
    """The largest along the last axis, and where they are."""
    most = g.emit("Min", g.scalar(size), count if count >= 0 else sys.maxsize)
    values, indices = g.emit_many(2, "TopK", scores, [most])
    indices.dtype = np.dtype("int64")
    return values, indices


def _all_but(g: Graph, like: Tensor, indices: Tensor, values: Tensor) -> Tensor:
    """Minus infinity, except for ``values`` along the last axis."""
    nothing = g.emit("Expand", g.constant(-np.inf, like.dtype), g.emit("Shape", like))
    return g.emit("ScatterElements", nothing, indices, values, axis=-1)


def _without_background(g: Graph, scores: Tensor, label: int) -> Tensor:
    if label < 0:
        return scores
    is_background = g.emit("Equal", _count_up_to(g, g.size(scores, 1)), label)
    return g.emit("Where", g.emit("Unsqueeze", is_background, [1]), -np.inf, scores)


@converts("nms")
def nms(g: Graph, boxes: Tensor, *, threshold: float) -> Tensor:
    scores = g.emit("Neg", _count_up_to(g, g.size(boxes, 0), "float32"))  # They come sorted.
    boxes = g.emit("Unsqueeze", g.cast(boxes, "float32"), [0])
    kept = _suppress(g, boxes, g.emit("Unsqueeze", scores, [0, 1]), threshold)
    return g.emit("Gather", kept, np.array(2), axis=1)


@converts("multiclass_nms3")
def multiclass_nms(
    g: Graph,
    boxes: Tensor,
    scores: Tensor,
    boxes_per_image: Tensor | None,
    *,
    score_threshold: float,
    nms_top_k: int,
    keep_top_k: int,
    nms_threshold: float,
    normalized: bool,
    nms_eta: float,
    background_label: int,
) -> tuple[Tensor, Tensor, Tensor]:
    require(scores.rank == 3, "boxes for each class; export without NMS")
    require(nms_eta == 1, "an adaptive threshold; set nms_eta=1")
    classes, count = g.scalar(g.size(scores, 1)), g.scalar(g.size(scores, 2))
    candidates = _without_background(g, scores, background_label)
    if nms_top_k >= 0:
        values, indices = _best(g, candidates, nms_top_k, count)
        candidates = _all_but(g, scores, indices, values)
    # In pixels, Paddle counts both ends of a side.
    corners = boxes if normalized else g.emit("Add", boxes, np.array([0, 0, 1, 1], np.float32))
    kept = _suppress(g, corners, candidates, nms_threshold, score_threshold)

    nothing = g.emit("Expand", g.constant(-np.inf, scores.dtype), g.emit("Shape", scores))
    survivors = g.emit("ScatterND", nothing, kept, g.emit("GatherND", scores, kept))
    flat = g.emit("Reshape", survivors, [0, -1])
    values, indices = _best(g, flat, keep_top_k, g.emit("Mul", classes, count))
    chosen = g.emit("Reshape", _all_but(g, flat, indices, values), g.emit("Shape", scores))
    kept = g.emit(
        "Compress", kept, g.emit("Greater", g.emit("GatherND", chosen, kept), -np.inf), axis=0
    )

    image, label, box = (_part(g, kept, column, column + 1) for column in range(3))
    score = g.emit("Unsqueeze", g.emit("GatherND", scores, kept), [1])
    corners = g.emit("GatherND", boxes, g.emit("Concat", image, box, axis=1))
    found = g.cast(g.emit("Greater", values, -np.inf), "int32")
    return (
        g.emit("Concat", g.cast(label, scores.dtype), score, corners, axis=1),
        g.emit("Add", g.emit("Mul", image, count), box),
        g.emit("ReduceSum", found, [1], keepdims=0),
    )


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
    raw = _part(g, x, count, sys.maxsize, 1) if iou_aware else x
    # [image, anchor, cell, field]
    raw = g.emit(
        "Transpose", g.emit("Reshape", raw, [0, count, 5 + class_num, -1]), perm=[0, 1, 3, 2]
    )
    confidence = g.emit("Sigmoid", _part(g, raw, 4, 5))
    if iou_aware:
        overlap = g.emit("Sigmoid", g.emit("Reshape", _part(g, x, 0, count, 1), [0, count, -1, 1]))
        powers = (confidence, 1 - iou_aware_factor), (overlap, iou_aware_factor)
        confidence = g.emit("Mul", *(g.emit("Pow", *power) for power in powers))

    cells = g.emit("Unsqueeze", _count_up_to(g, g.emit("Mul", rows, columns)), [1])
    places = g.emit("Concat", g.emit("Mod", cells, columns), g.emit("Div", cells, columns), axis=1)
    offsets = g.emit(
        "Sub", g.emit("Mul", g.emit("Sigmoid", _part(g, raw, 0, 2)), scale_x_y), (scale_x_y - 1) / 2
    )
    sizes = g.cast(
        g.emit("Gather", g.emit("Reshape", image_sizes, [-1, 1, 1, 2]), [1, 0], axis=3), x.dtype
    )
    cell = g.emit("Div", sizes, g.cast(g.vector([columns, rows]), x.dtype))
    centres = g.emit("Mul", g.emit("Add", offsets, g.cast(places, x.dtype)), cell)
    priors = (np.reshape(anchors, (count, 1, 2)) / (2 * downsample_ratio)).astype(x.dtype)
    halves = g.emit("Mul", g.emit("Mul", g.emit("Exp", _part(g, raw, 2, 4)), priors), cell)
    low, high = g.emit("Sub", centres, halves), g.emit("Add", centres, halves)
    if clip_bbox:
        low, high = g.emit("Max", low, 0), g.emit("Min", high, g.emit("Sub", sizes, 1))

    is_faint = g.emit("Less", confidence, conf_thresh)
    boxes = g.emit("Concat", low, high, axis=-1)
    scores = g.emit("Mul", g.emit("Sigmoid", _part(g, raw, 5, sys.maxsize)), confidence)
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
    numbers = g.emit("Unsqueeze", _count_up_to(g, g.size(boxes, 0)), [1])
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
        starts = g.emit("Mul", _count_up_to(g, (rows, columns)[axis], "float32"), strides[axis])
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
