"""Slices and counts, for converters that work with positions."""

from __future__ import annotations

from ..graph import Graph, Tensor


def part(g: Graph, x: Tensor, start: int, stop: int, axis: int = -1) -> Tensor:
    return g.emit("Slice", x, [start], [stop], [axis])


def count_up_to(g: Graph, size: int | Tensor, dtype: str = "int64") -> Tensor:
    return g.cast(g.emit("Range", 0, g.scalar(size), 1), dtype)
