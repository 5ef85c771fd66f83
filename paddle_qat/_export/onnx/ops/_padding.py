"""The padding of sliding windows, shared by convolutions and pooling."""

from __future__ import annotations

from collections.abc import Sequence

from ...walk import require

Pads = list[tuple[int, int]]


def window_pads(
    sizes: Sequence[int | None],
    kernel: Sequence[int],
    strides: Sequence[int],
    paddings: Sequence[int],
    algorithm: str,
) -> Pads | None:
    """(before, after) for each axis, or None for SAME padding that depends on a dynamic size."""
    require(algorithm in ("EXPLICIT", "VALID", "SAME"), f"padding {algorithm!r}")
    if algorithm == "VALID":
        return [(0, 0)] * len(sizes)
    if algorithm == "EXPLICIT":
        if len(paddings) == len(sizes):
            return [(pad, pad) for pad in paddings]
        return list(zip(paddings[::2], paddings[1::2]))
    pads = []
    for size, width, stride in zip(sizes, kernel, strides):
        if size is None and width > 1 and stride > 1:
            # Paddle never pads by a negative amount, and ONNX's rule can.
            require(
                all(k >= s for k, s in zip(kernel, strides)),
                "SAME padding of a dynamic size with a stride above the kernel size",
            )
            return None
        total = max(width - 1 - ((size or 1) - 1) % stride, 0)
        pads.append((total // 2, total - total // 2))
    return pads


def pad_attribute(pads: Pads | None) -> dict[str, str | list[int]]:
    return {"auto_pad": "SAME_UPPER"} if pads is None else {"pads": onnx_order(pads)}


def onnx_order(pads: Pads) -> list[int]:
    return [before for before, _ in pads] + [after for _, after in pads]
