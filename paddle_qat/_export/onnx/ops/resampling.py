"""Interpolation, grid sampling and pixel shuffles."""

from __future__ import annotations

import math

import numpy as np

from ...walk import Unsupported, require
from ..graph import (
    Graph,
    Int,
    Ints,
    Tensor,
)
from ..registry import converts

_MODES = {"bicubic": "cubic", "bilinear": "linear", "linear": "linear", "trilinear": "linear"}
# Up to this factor, Paddle's i * (1 / factor) and ONNX's i / factor pick the same pixel.
_EXACT_FACTOR = 32


@converts(*(f"{method}_interp" for method in (*_MODES, "nearest")))
def interpolate(
    g: Graph,
    x: Tensor,
    size_operand: Tensor | None,
    size_list: list[Tensor] | None,
    scale_operand: Tensor | None,
    *,
    data_format: str,
    out_d: int,
    out_h: int,
    out_w: int,
    scale: list[float],
    interp_method: str,
    align_corners: bool,
    align_mode: int,
) -> Tensor:
    x = g.to_channels_first(x, data_format)
    count = x.rank - 2
    sizes: list[Int] = []
    if scale_operand is not None:
        if scale_operand.data is None:
            raise Unsupported("a scale factor that is computed at run time; pass a size instead")
        scale = np.broadcast_to(scale_operand.data, count).tolist()
    if given := size_list or size_operand:
        require(not scale, "both a size and a scale factor")
        sizes = g.entries(given)
    elif not scale:
        sizes = g.entries([out_d, out_h, out_w][-count:])
    sizes = sizes or [_scaled_size(g, x, axis, factor) for axis, factor in enumerate(scale, 2)]
    if interp_method == "nearest":
        require(not align_corners, "align_corners with mode 'nearest'")
        y = _nearest(g, x, sizes, scale)
    elif align_corners:
        y = _resize(g, x, sizes, [], _MODES[interp_method], "align_corners")
    elif interp_method == "bicubic":
        require(1 not in sizes, "bicubic mode with an output size of 1")
        y = _resize(g, x, sizes, scale, "cubic", "half_pixel")
    elif align_mode == 1:
        y = _resize(g, x, sizes, scale, "linear", "asymmetric")
    else:
        # For an output size of 1, Paddle's bilinear kernel alone takes the first pixel.
        coordinates = "pytorch_half_pixel" if interp_method == "bilinear" else "half_pixel"
        y = _resize(g, x, sizes, scale, "linear", coordinates)
    return g.from_channels_first(y, x.rank, data_format)


def _scaled_size(g: Graph, x: Tensor, axis: int, factor: float) -> Int:
    size = g.size(x, axis)
    if isinstance(size, int):
        return int(size * factor)
    return g.cast(g.emit("Mul", g.cast(size, "float64"), factor), "int64")


def _resize(
    g: Graph, x: Tensor, sizes: list[Int], scale: list[float], mode: str, coordinates: str
) -> Tensor:
    rule = {"mode": mode, "coordinate_transformation_mode": coordinates}
    if mode == "nearest":
        rule["nearest_mode"] = "floor"
    if not scale:
        return g.emit("Resize", x, None, None, [*g.sizes(x)[:2], *sizes], **rule)
    factors = np.array([1, 1, *scale], np.float32)
    if factors[2:].tolist() == scale:
        return g.emit("Resize", x, None, factors, **rule)
    # Paddle finds the size in double precision: 90 * 0.7 gives 62, where Resize gives 63.
    factors[2:] = np.nextafter(factors[2:], np.float32(np.inf))
    enough = g.emit("Resize", x, None, factors, **rule)
    return g.emit("Slice", enough, [0] * len(sizes), sizes, list(range(2, x.rank)))


def _nearest(g: Graph, x: Tensor, sizes: list[Int], scale: list[float]) -> Tensor:
    factors = scale or [
        new / old if isinstance(new, int) and old else math.nan
        for old, new in zip(x.shape[2:], sizes)
    ]
    if all(factor % 1 == 0 and factor <= _EXACT_FACTOR for factor in factors):
        return _resize(g, x, sizes, factors, "nearest", "asymmetric")
    # Resize rounds differently where a position falls on the edge between two pixels.
    old, new = (g.cast(g.vector(items), "float32") for items in (g.sizes(x)[2:], sizes))
    ratios = g.emit("Div", old, new)
    if scale:  # Paddle ignores a scale that changes no size.
        changed = g.emit("Greater", g.emit("ReduceL1", g.emit("Sub", old, new)), 0)
        ratios = g.emit("Where", changed, np.float32(1 / np.array(scale)), ratios)
    y = x
    for index, size in enumerate(sizes):
        positions = g.emit("Range", 0, g.scalar(size, "float32"), 1)
        sources = g.emit("Mul", positions, g.emit("Gather", ratios, np.array(index)))
        y = g.emit("Gather", y, g.cast(sources, "int64"), axis=2 + index)
    return y


@converts("grid_sample")
def grid_sample(
    g: Graph, x: Tensor, grid: Tensor, *, mode: str, padding_mode: str, align_corners: bool
) -> Tensor:
    require(mode in ("bilinear", "nearest"), f"mode {mode!r}")
    return g.emit(
        "GridSample",
        x,
        grid,
        mode="linear" if mode == "bilinear" else mode,
        padding_mode=padding_mode,
        align_corners=int(align_corners),
    )


@converts("affine_grid")
def affine_grid(g: Graph, theta: Tensor, shape: Ints, *, align_corners: bool) -> Tensor:
    sizes = [g.size(theta, 0), *g.entries(shape)[1:]]
    return g.emit("AffineGrid", theta, sizes, align_corners=int(align_corners))


@converts("pixel_shuffle")
def pixel_shuffle(g: Graph, x: Tensor, *, upscale_factor: int, data_format: str) -> Tensor:
    x = g.to_channels_first(x, data_format)
    y = g.emit("DepthToSpace", x, blocksize=upscale_factor, mode="CRD")
    return g.from_channels_first(y, 4, data_format)


@converts("pixel_unshuffle")
def pixel_unshuffle(g: Graph, x: Tensor, *, downscale_factor: int, data_format: str) -> Tensor:
    x = g.to_channels_first(x, data_format)
    # SpaceToDepth groups the channels by pixel, and Paddle the pixels by channel.
    y = g.emit("SpaceToDepth", x, blocksize=downscale_factor)
    y.shape = (None,) * 4
    return g.from_channels_first(_interleave_channels(g, y, downscale_factor**2), 4, data_format)


@converts("channel_shuffle")
def channel_shuffle(g: Graph, x: Tensor, *, groups: int, data_format: str) -> Tensor:
    y = _interleave_channels(g, g.to_channels_first(x, data_format), groups)
    return g.from_channels_first(y, 4, data_format)


def _interleave_channels(g: Graph, x: Tensor, groups: int) -> Tensor:
    height_and_width = g.sizes(x)[2:]
    grouped = g.emit("Reshape", x, [0, groups, -1, *height_and_width])
    swapped = g.emit("Transpose", grouped, perm=[0, 2, 1, 3, 4])
    return g.emit("Reshape", swapped, [0, -1, *height_and_width])
