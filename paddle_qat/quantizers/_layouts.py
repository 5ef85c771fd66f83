"""Granularities that are no axis of the tensor. Each lays it out with a row for each range."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import paddle
from paddle import Tensor

from .._paddle.compiling import is_tracing


class Tokens:
    """A row for each vector along the last axis."""

    def arrange(self, x: Tensor) -> Tensor:
        return x.reshape([-1, x.shape[-1]])

    def restore(self, rows: Tensor, like: Tensor) -> Tensor:
        return rows.reshape(paddle.shape(like) if is_tracing() else like.shape)


def _padded(rows: Tensor, size: int) -> Tensor:
    """Zeros fill the last block of each row. They change no range."""
    spare = -rows.shape[1] % size
    return paddle.nn.functional.pad(rows, [0, 0, 0, spare]) if spare else rows


@dataclass(frozen=True)
class Blocks(Tokens):
    """A row for each ``size`` neighbouring features of a token."""

    size: int

    def arrange(self, x: Tensor) -> Tensor:
        return _padded(super().arrange(x), self.size).reshape([-1, self.size])

    def restore(self, rows: Tensor, like: Tensor) -> Tensor:
        width = like.shape[-1]
        if spare := -width % self.size:
            rows = rows.reshape([-1, width + spare])[:, :width]
        return super().restore(rows, like)


@dataclass(frozen=True)
class Groups:
    """A row for each ``size`` neighbouring weights of one output channel."""

    size: int
    axis: int
    shape: tuple[int, ...]

    @staticmethod
    def fan_in(shape: Sequence[int], axis: int) -> int:
        return math.prod(shape) // shape[axis]

    def arrange(self, x: Tensor) -> Tensor:
        rows = (x.moveaxis(self.axis, 0) if self.axis else x).flatten(1)
        return _padded(rows, self.size).reshape([-1, self.size])

    def restore(self, rows: Tensor, like: Tensor | None = None) -> Tensor:
        others = [size for axis, size in enumerate(self.shape) if axis != self.axis]
        if (fan_in := math.prod(others)) % self.size:
            rows = rows.reshape([self.shape[self.axis], -1])[:, :fan_in]
        x = rows.reshape([self.shape[self.axis], *others])
        return x.moveaxis(0, self.axis).contiguous() if self.axis else x
