"""Batch, layer, group and instance normalization."""

from __future__ import annotations

import numpy as np

from ...walk import require
from ..graph import (
    Graph,
    Int,
    Tensor,
)
from ..registry import converts


def _or_filled(g: Graph, given: Tensor | None, x: Tensor, sizes: list[Int], fill: int) -> Tensor:
    if given is not None:
        return given
    if any(isinstance(size, Tensor) for size in sizes):
        return g.emit("Expand", g.constant(fill, x.dtype), sizes)
    return g.constant(np.full(g.known_ints(sizes, "the shape"), fill), x.dtype)


def _affine(g: Graph, x: Tensor, scale: Tensor | None, bias: Tensor | None) -> list[Tensor]:
    channels = [g.size(x, 1)]
    return [_or_filled(g, scale, x, channels, 1), _or_filled(g, bias, x, channels, 0)]


@converts("batch_norm", "batch_norm_", ignoring=["momentum"])
def batch_norm(
    g: Graph,
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    *,
    epsilon: float,
    data_format: str,
    is_test: bool,
    use_global_stats: bool,
    trainable_statistics: bool,
) -> Tensor:
    require(
        use_global_stats or (is_test and not trainable_statistics),
        "it normalizes with the statistics of each batch",
    )
    x = g.to_channels_first(x, data_format)
    affine = _affine(g, x, scale, bias)
    y = g.emit("BatchNormalization", x, *affine, mean, variance, epsilon=epsilon)
    return g.from_channels_first(y, x.rank, data_format)


@converts("instance_norm")
def instance_norm(
    g: Graph, x: Tensor, scale: Tensor | None, bias: Tensor | None, *, epsilon: float
) -> Tensor:
    require(x.rank > 2, "an input without spatial axes")
    return g.emit("InstanceNormalization", x, *_affine(g, x, scale, bias), epsilon=epsilon)


@converts("group_norm")
def group_norm(
    g: Graph,
    x: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    *,
    epsilon: float,
    groups: int,
    data_format: str,
) -> Tensor:
    # GroupNormalization changed its meaning in opset 21, and few runtimes have a kernel for it.
    x = g.to_channels_first(x, data_format)
    ones, zeros = np.ones(groups, x.dtype), np.zeros(groups, x.dtype)
    y = g.emit("Reshape", x, [0, groups, -1])
    y = g.emit("InstanceNormalization", y, ones, zeros, epsilon=epsilon)
    y = g.emit("Reshape", y, g.emit("Shape", x))
    for op_type, operand in (("Mul", scale), ("Add", bias)):
        if operand is not None:
            y = g.emit(op_type, y, g.emit("Reshape", operand, [-1] + [1] * (x.rank - 2)))
    return g.from_channels_first(y, x.rank, data_format)


@converts("layer_norm")
def layer_norm(
    g: Graph,
    x: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    *,
    epsilon: float,
    begin_norm_axis: int,
) -> Tensor:
    sizes = g.sizes(x)[begin_norm_axis:]
    affine = [_or_filled(g, scale, x, sizes, 1), _or_filled(g, bias, x, sizes, 0)]
    if len(sizes) > 1:  # Paddle keeps the scale and the bias flat.
        affine = [g.emit("Reshape", operand, sizes) for operand in affine]
    return g.emit("LayerNormalization", x, *affine, axis=-len(sizes), epsilon=epsilon)
