"""Non-maximum suppression."""

from __future__ import annotations

import numpy as np

from ...walk import require
from ..graph import Graph, Tensor
from ..registry import converts
from ._indices import count_up_to, part

_ALL = 2**31 - 1


def _rows_where(g: Graph, rows: Tensor, is_kept: Tensor) -> Tensor:
    """TensorRT has no Compress, and takes NonZero only of floats."""
    found = g.emit("Reshape", g.emit("NonZero", g.cast(is_kept, "float32")), [-1])
    return g.emit("Gather", rows, found, axis=0)


def _suppress(g: Graph, boxes: Tensor, scores: Tensor, *thresholds: float) -> Tensor:
    """Rows of image, class and box, in that order and then by falling score."""
    # A box that is inside out has no area for Paddle, where ONNX would turn it round.
    low = part(g, boxes, 0, 2)
    boxes = g.emit("Concat", low, g.emit("Max", low, part(g, boxes, 2, 4)), axis=-1)
    limits = (np.array([threshold], np.float32) for threshold in thresholds)
    kept = g.emit("NonMaxSuppression", boxes, scores, [_ALL], *limits)
    kept.dtype = np.dtype("int64")
    return kept


def _best(g: Graph, scores: Tensor, count: int, size: int | Tensor) -> tuple[Tensor, Tensor]:
    """The largest along the last axis, and where they are."""
    limit = count if count >= 0 else _ALL
    most = g.emit("Min", g.scalar(size), limit) if isinstance(size, Tensor) else min(size, limit)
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
    is_background = g.emit("Equal", count_up_to(g, g.size(scores, 1)), label)
    others = g.emit("Where", g.emit("Unsqueeze", is_background, [1]), -np.inf, scores)
    others.shape = scores.shape
    return others


def _most_above(g: Graph, scores: Tensor, threshold: float) -> Tensor:
    """The most boxes that pass the threshold in any class of an image, and at least one."""
    counts = g.cast(g.emit("Greater", scores, threshold), "int64")
    return g.emit("Max", g.emit("ReduceMax", g.emit("ReduceSum", counts, [2]), keepdims=0), 1)


def _contenders(g: Graph, scores: Tensor, threshold: float) -> Tensor:
    """The boxes that pass the threshold anywhere, and the first, so that no tensor is empty."""
    numbers = count_up_to(g, g.size(scores, 2))
    best = g.emit("ReduceMax", g.emit("ReduceMax", scores, [1], keepdims=0), [0], keepdims=0)
    passes = g.emit("Greater", best, threshold)
    return _rows_where(g, numbers, g.emit("Or", passes, g.emit("Equal", numbers, 0)))


@converts("nms")
def nms(g: Graph, boxes: Tensor, *, threshold: float) -> Tensor:
    scores = g.emit("Neg", count_up_to(g, g.size(boxes, 0), "float32"))  # They come sorted.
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
    count, is_cut = g.scalar(g.size(scores, 2)), 0 <= nms_top_k < (scores.shape[2] or _ALL)
    # The threshold comes first, since sorting all scores can take as long as a light network.
    scores = _without_background(g, scores, background_label)
    numbers = _contenders(g, scores, score_threshold)
    boxes = g.emit("Gather", boxes, numbers, axis=1)
    candidates = scores = g.emit("Gather", scores, numbers, axis=2)
    if is_cut:
        is_crowded = g.emit("Greater", _most_above(g, scores, score_threshold), nms_top_k)
        values, indices = _best(g, scores, nms_top_k, g.emit("Where", is_crowded, nms_top_k, 1))
        candidates = g.emit("Where", is_crowded, _all_but(g, scores, indices, values), scores)
    # In pixels, Paddle counts both ends of a side.
    corners = boxes if normalized else g.emit("Add", boxes, np.array([0, 0, 1, 1], np.float32))
    kept = _suppress(g, corners, candidates, nms_threshold, score_threshold)

    nothing = g.emit("Expand", g.constant(-np.inf, scores.dtype), g.emit("Shape", scores))
    survivors = g.emit("ScatterND", nothing, kept, g.emit("GatherND", scores, kept))
    flat = g.emit("Reshape", survivors, [0, -1])
    values = flat
    if keep_top_k >= 0:
        values, indices = _best(g, flat, keep_top_k, g.emit("Gather", g.emit("Shape", flat), 1))
        chosen = g.emit("Reshape", _all_but(g, flat, indices, values), g.emit("Shape", scores))
        kept = _rows_where(g, kept, g.emit("Greater", g.emit("GatherND", chosen, kept), -np.inf))

    image, label, box = (part(g, kept, column, column + 1) for column in range(3))
    score = g.emit("Unsqueeze", g.emit("GatherND", scores, kept), [1])
    corners = g.emit("GatherND", boxes, g.emit("Concat", image, box, axis=1))
    found = g.cast(g.emit("Greater", values, -np.inf), "int32")
    return (
        g.emit("Concat", g.cast(label, scores.dtype), score, corners, axis=1),
        g.emit("Add", g.emit("Mul", image, count), g.emit("Gather", numbers, box)),
        g.emit("ReduceSum", found, [1], keepdims=0),
    )


def _overlaps(g: Graph, boxes: Tensor, normalized: bool) -> Tensor:
    """The intersection over union of each two boxes of ``[image, class, box, 4]``."""

    def area(low: Tensor, high: Tensor) -> Tensor:
        sides = g.emit("Sub", high, low)
        sides = g.emit(
            "Where", g.emit("Less", sides, 0), 0, g.emit("Add", sides, int(not normalized))
        )
        return g.emit("ReduceProd", sides, [-1], keepdims=0)

    lows, highs = (
        [g.emit("Unsqueeze", part(g, boxes, start, start + 2), [axis]) for axis in (2, 3)]
        for start in (0, 2)
    )
    common = area(g.emit("Max", *lows), g.emit("Min", *highs))
    union = g.emit("Sub", g.emit("Add", *map(area, lows, highs)), common)
    return g.emit("Div", common, g.emit("Max", union, 1e-30))


@converts("matrix_nms")
def matrix_nms(
    g: Graph,
    boxes: Tensor,
    scores: Tensor,
    *,
    score_threshold: float,
    nms_top_k: int,
    keep_top_k: int,
    post_threshold: float,
    use_gaussian: bool,
    gaussian_sigma: float,
    background_label: int,
    normalized: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each box's score decays by its overlap with better ones, less what those overlap in turn."""
    scores_of_objects = _without_background(g, scores, background_label)
    most = _most_above(g, scores_of_objects, score_threshold)
    top_k = scores.shape[2] or -1 if nms_top_k < 0 else min(nms_top_k, scores.shape[2] or _ALL)
    values, indices = _best(g, scores_of_objects, top_k, most)
    candidates = g.emit("GatherND", boxes, g.emit("Unsqueeze", indices, [-1]), batch_dims=1)
    # [image, class, better box, worse box]
    overlaps = g.emit("Trilu", _overlaps(g, candidates, normalized), np.array(1))
    excuses = g.emit("Unsqueeze", g.emit("ReduceMax", overlaps, [2], keepdims=0), [3])
    if use_gaussian:
        squares = (g.emit("Mul", each, each) for each in (excuses, overlaps))
        decays = g.emit("Exp", g.emit("Mul", g.emit("Sub", *squares), gaussian_sigma))
    else:
        room = g.emit("Sub", 1, excuses)
        decays = g.emit("Div", g.emit("Sub", 1, overlaps), room)
        decays = g.emit("Where", g.emit("Greater", room, 0), decays, 1)
    decayed = g.emit("Mul", values, g.emit("ReduceMin", decays, [2], keepdims=0))
    passes = (
        g.emit("Greater", *pair) for pair in ((values, score_threshold), (decayed, post_threshold))
    )
    flat = g.emit("Reshape", g.emit("Where", g.emit("And", *passes), decayed, -np.inf), [0, -1])

    each_class = g.emit("Gather", g.emit("Shape", values), np.array(2))
    best, places = _best(
        g, flat, keep_top_k, g.emit("Mul", each_class, g.scalar(g.size(scores, 1)))
    )
    box = g.emit(
        "Unsqueeze",
        g.emit("GatherElements", g.emit("Reshape", indices, [0, -1]), places, axis=1),
        [2],
    )
    label = g.cast(g.emit("Div", places, each_class), scores.dtype)
    columns = (g.emit("Unsqueeze", column, [2]) for column in (label, best))
    rows = g.emit("Concat", *columns, g.emit("GatherND", boxes, box, batch_dims=1), axis=2)
    first = g.emit("Mul", count_up_to(g, g.size(scores, 0)), g.scalar(g.size(scores, 2)))
    numbers = g.emit("Add", box, g.emit("Reshape", first, [-1, 1, 1]))
    is_found = g.emit("Greater", best, -np.inf)
    kept = g.emit("Reshape", is_found, [-1])
    return (
        _rows_where(g, g.emit("Reshape", rows, [-1, 6]), kept),
        _rows_where(g, g.emit("Reshape", numbers, [-1, 1]), kept),
        g.emit("ReduceSum", g.cast(is_found, "int32"), [1], keepdims=0),
    )
