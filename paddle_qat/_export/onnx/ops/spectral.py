"""Frames and Fourier transforms. ONNX has no complex numbers, so those are two real tensors."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ...walk import require
from ..graph import Graph, Tensor
from ..registry import converts

_LONGEST_PRODUCT = 1024
"""Up to here a transform is a product with a matrix, which every runtime has."""


class Complex(NamedTuple):
    real: Tensor
    imaginary: Tensor


ON_EACH_PART = (
    "assign",
    "flatten",
    "reshape",
    "scale",
    "slice",
    "squeeze",
    "transpose",
    "unsqueeze",
)
ON_BOTH_PARTS = ("abs", "as_real", "conj", "imag", "real")


def on_both_parts(g: Graph, x: Complex) -> Tensor | Complex:
    if g.op == "abs":
        return g.emit("Sqrt", g.emit("Add", *(g.emit("Mul", part, part) for part in x)))
    if g.op == "as_real":
        return g.emit("Concat", *(g.emit("Unsqueeze", part, [-1]) for part in x), axis=-1)
    if g.op == "conj":
        return Complex(x.real, g.emit("Neg", x.imaginary))
    return x.real if g.op == "real" else x.imaginary


@converts("frame")
def frame(g: Graph, x: Tensor, *, frame_length: int, hop_length: int, axis: int) -> Tensor:
    stop = g.emit("Sub", g.scalar(g.size(x, axis)), frame_length - 1)
    starts, offsets = g.emit("Range", 0, stop, hop_length), np.arange(frame_length)
    if axis == 0:
        return g.emit("Gather", x, g.emit("Add", g.emit("Unsqueeze", starts, [1]), offsets), axis=0)
    return g.emit("Gather", x, g.emit("Add", starts, offsets[:, None]), axis=x.rank - 1)


@converts("fft_r2c")
def real_transform(
    g: Graph, x: Tensor, *, axes: list[int], normalization: str, forward: bool, onesided: bool
) -> tuple[Complex]:
    require(len(axes) == 1, "a transform over several axes")
    axis, rank = axes[0] % x.rank, x.rank
    order = [*range(axis), *range(axis + 1, rank), axis]
    length, rows = x.shape[axis], g.transpose(x, order)
    if length is not None and length <= _LONGEST_PRODUCT:
        count = length // 2 + 1 if onesided else length
        angles = np.outer(np.arange(length), np.arange(count)) * (-2 * np.pi / length)
        parts = [g.emit("MatMul", rows, g.constant(f(angles), x.dtype)) for f in (np.cos, np.sin)]
    else:
        signal = g.emit("Unsqueeze", rows, [0, -1])
        both = g.emit("Squeeze", g.emit("DFT", signal, onesided=int(onesided)), [0])
        parts = [g.emit("Gather", both, np.array(index), axis=rank) for index in (0, 1)]
    if not forward:
        parts[1] = g.emit("Neg", parts[1])
    if normalization in ("ortho", "forward" if forward else "backward"):
        size = g.scalar(g.size(x, axis), x.dtype)
        divisor = g.emit("Sqrt", size) if normalization == "ortho" else size
        parts = [g.emit("Div", part, divisor) for part in parts]
    if axis != rank - 1:
        parts = [g.emit("Transpose", part, perm=np.argsort(order).tolist()) for part in parts]
    return (Complex(*parts),)
