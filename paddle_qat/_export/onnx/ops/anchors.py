"""The anchors of SSD and its kin, and boxes that are given relative to those."""

from __future__ import annotations

import math

import numpy as np

from ...walk import require
from ..graph import Graph, Tensor
from ..registry import converts
from ._indices import count_up_to, part


def _width_and_height(g: Graph, x: Tensor) -> Tensor:
    return g.cast(g.vector([g.size(x, 3), g.size(x, 2)]), "float32")


def _cells(g: Graph, x: Tensor) -> Tensor:
    """The column and row of each cell of a feature map, as ``[rows, columns, 1, 2]``."""
    shape = g.vector([g.size(x, 2), g.size(x, 3), 1, 1])
    counts = (
        g.emit("Reshape", count_up_to(g, g.size(x, axis), "float32"), [-1] + [1] * (5 - axis))
        for axis in (3, 2)
    )
    return g.emit("Concat", *(g.emit("Expand", count, shape) for count in counts), axis=3)


def _corners(g: Graph, centres: Tensor, halves: Tensor, origin: int = 0) -> Tensor:
    """``origin`` is 1 where a box includes its last pixel."""
    low, high = g.emit("Sub", centres, halves), g.emit("Add", centres, halves)
    return g.emit("Concat", low, g.emit("Sub", high, origin) if origin else high, axis=-1)


@converts("prior_box")
def prior_box(
    g: Graph,
    x: Tensor,
    image: Tensor,
    *,
    min_sizes: list[float],
    max_sizes: list[float],
    aspect_ratios: list[float],
    variances: list[float],
    flip: bool,
    clip: bool,
    step_w: float,
    step_h: float,
    offset: float,
    min_max_aspect_ratios_order: bool,
) -> tuple[Tensor, Tensor]:
    ratios = [1.0]
    for ratio in aspect_ratios:
        if all(abs(ratio - known) >= 1e-6 for known in ratios):
            ratios += [ratio, 1 / ratio] if flip else [ratio]
    sizes = []
    for index, least in enumerate(min_sizes):
        own = [(least * math.sqrt(ratio), least / math.sqrt(ratio)) for ratio in ratios]
        if max_sizes:
            side = math.sqrt(least * max_sizes[index])
            own.insert(1 if min_max_aspect_ratios_order else len(own), (side, side))
        sizes += own
    extent = _width_and_height(g, image)
    steps = g.constant([step_w, step_h], "float32")
    if not (step_w and step_h):
        steps = g.emit("Div", extent, _width_and_height(g, x))
    centres = g.emit("Mul", g.emit("Add", _cells(g, x), offset), steps)
    boxes = _corners(g, centres, g.constant(np.divide(sizes, 2), "float32"))
    boxes = g.emit("Div", boxes, g.emit("Concat", extent, extent, axis=0))
    spreads = g.emit("Expand", g.constant(variances, "float32"), g.emit("Shape", boxes))
    return g.emit("Clip", boxes, 0, 1) if clip else boxes, spreads


@converts("box_coder")
def box_coder(
    g: Graph,
    priors: Tensor,
    variances: Tensor | None,
    boxes: Tensor,
    *,
    code_type: str,
    box_normalized: bool,
    axis: int,
    variance: list[float],
) -> Tensor:
    origin, decodes = int(not box_normalized), code_type == "decode_center_size"
    require(boxes.rank == 2 + decodes, f"{code_type} of {boxes.rank} axes")
    if decodes and axis == 1:
        priors = g.emit("Unsqueeze", priors, [1])
        variances = variances and g.emit("Unsqueeze", variances, [1])
    variances = variances or g.constant(variance or 1, boxes.dtype)

    def size_of(x: Tensor) -> Tensor:
        return g.emit("Add", g.emit("Sub", part(g, x, 2, 4), part(g, x, 0, 2)), origin)

    sizes = size_of(priors)
    centres = g.emit("Add", part(g, priors, 0, 2), g.emit("Mul", sizes, 0.5))
    if decodes:
        codes = g.emit("Mul", boxes, variances)
        centres = g.emit("Add", centres, g.emit("Mul", part(g, codes, 0, 2), sizes))
        sizes = g.emit("Mul", g.emit("Exp", part(g, codes, 2, 4)), sizes)
        return _corners(g, centres, g.emit("Mul", sizes, 0.5), origin)
    boxes = g.emit("Unsqueeze", boxes, [1])
    middles = g.emit("Mul", g.emit("Add", part(g, boxes, 0, 2), part(g, boxes, 2, 4)), 0.5)
    moves = g.emit("Div", g.emit("Sub", middles, centres), sizes)
    growths = g.emit("Log", g.emit("Abs", g.emit("Div", size_of(boxes), sizes)))
    return g.emit("Div", g.emit("Concat", moves, growths, axis=-1), variances)
