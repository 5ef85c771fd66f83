"""Convolutions and their transposes."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ...walk import Unsupported, require
from ..graph import (
    BiasSlot,
    Graph,
    Int,
    Ints,
    Tensor,
    channels_last,
)
from ..registry import converts
from ._padding import Pads, onnx_order, pad_attribute, window_pads


class _Convolution:
    """A convolution's operands, channels first, and its attributes with one entry per axis.

    Paddle runs a 1-D convolution as a 2-D one between unsqueezes. That is undone here, because
    an Unsqueeze after a quantized weight keeps ONNX Runtime from using its integer kernel.
    """

    def __init__(self, g: Graph, x: Tensor, weight: Tensor, data_format: str) -> None:
        self.g, self.data_format, self.rank = g, data_format, x.rank
        self.first_axis = 1 if channels_last(data_format) else 2
        self.x, self.weight = x, weight
        self.sizes = x.shape[self.first_axis :][: x.rank - 2]
        self.kernel = [size for size in weight.shape[2:] if size is not None]
        require(len(self.kernel) == x.rank - 2, "a dynamic kernel size")

    def build(
        self,
        op_type: str,
        groups: int,
        pads: Pads | None,
        crop_to: Sequence[Int] = (),
        **per_axis: Sequence[int],
    ) -> Tensor:
        g, x, weight = self.g, self.x, self.weight
        per_axis["kernel_shape"] = self.kernel
        unit = None if crop_to else self._unit_axis(pads, per_axis)
        if unit is not None and x.operands and weight.operands:
            x, weight = x.operands[0], weight.operands[0]
            per_axis = {name: [values[1 - unit]] for name, values in per_axis.items()}
            pads = pads and [pads[1 - unit]]
        x = g.to_channels_first(x, self.data_format)

        def convolve(*bias: Tensor) -> Tensor:
            y = g.emit(op_type, x, weight, *bias, group=groups, **per_axis, **pad_attribute(pads))
            if crop_to:
                y = g.emit("Slice", y, [0] * len(crop_to), crop_to, list(range(2, self.rank)))
            y = g.from_channels_first(y, x.rank, self.data_format)
            return y if unit is None else g.emit("Unsqueeze", y, [self.first_axis + unit])

        result = convolve()
        channel_axis = self.rank - 1 if channels_last(self.data_format) else 1
        result.bias_slot = BiasSlot(channel_axis, g.layer, convolve)
        return result

    def _unit_axis(self, pads: Pads | None, per_axis: dict[str, Sequence[int]]) -> int | None:
        """The spatial axis that was added to both operands, if the convolution leaves it alone."""
        if self.rank != 4:
            return None
        for axis in (0, 1):
            if (
                _added_axis(self.x) == self.first_axis + axis
                and _added_axis(self.weight) == 2 + axis
                and (pads is None or pads[axis] == (0, 0))
                and not per_axis.get("output_padding", (0, 0))[axis]
            ):
                return axis
        return None


def _added_axis(x: Tensor) -> int | None:
    is_lifted = x.op_type == "Unsqueeze" and x.operands[0].rank == x.rank - 1
    axes = x.operands[1].data if is_lifted else None
    return None if axes is None else axes.item() % x.rank


@converts("conv2d", "conv3d", "depthwise_conv2d")
def convolution(
    g: Graph,
    x: Tensor,
    weight: Tensor,
    *,
    strides: list[int],
    paddings: list[int],
    padding_algorithm: str,
    dilations: list[int],
    groups: int,
    data_format: str,
) -> Tensor:
    conv = _Convolution(g, x, weight, data_format)
    pads = window_pads(conv.sizes, conv.kernel, strides, paddings, padding_algorithm)
    dilations = _effective_dilations(dilations, padding_algorithm)
    return conv.build("Conv", groups, pads, strides=strides, dilations=dilations)


@converts("conv2d_transpose", "conv3d_transpose", "depthwise_conv2d_transpose")
def transposed_convolution(
    g: Graph,
    x: Tensor,
    weight: Tensor,
    size_operand: Ints = (),
    *,
    strides: list[int],
    paddings: list[int],
    padding_algorithm: str,
    dilations: list[int],
    groups: int,
    data_format: str,
    output_padding: list[int],
    output_size: Sequence[int] = (),
) -> Tensor:
    conv = _Convolution(g, x, weight, data_format)
    # Paddle's SAME is the forward convolution's padding for this input, which ONNX's is not.
    pads = window_pads(conv.sizes, conv.kernel, strides, paddings, padding_algorithm)
    if pads is None:
        raise Unsupported("SAME padding with a stride and a dynamic size")
    dilations = _effective_dilations(dilations, padding_algorithm)
    wanted = g.entries(output_size or size_operand)
    extra = output_padding or [0] * len(strides)
    crop_to: Sequence[Int] = ()
    if wanted:
        extra = [
            target - ((size - 1) * stride - sum(pad) + dilation * (width - 1) + 1)
            for target, size, stride, pad, dilation, width in zip(
                wanted, conv.sizes, strides, pads, dilations, conv.kernel
            )
            if size is not None and isinstance(target, int)
        ]
        if len(extra) < len(strides):
            extra, crop_to = [stride - 1 for stride in strides], wanted
    return conv.build(
        "ConvTranspose",
        groups,
        pads,
        crop_to,
        strides=strides,
        dilations=dilations,
        output_padding=extra,
    )


def _effective_dilations(dilations: list[int], padding_algorithm: str) -> list[int]:
    # Paddle's kernels drop the dilation under SAME padding.
    return [1] * len(dilations) if padding_algorithm == "SAME" else dilations


@converts("fold")
def fold(
    g: Graph,
    x: Tensor,
    *,
    output_sizes: list[int],
    kernel_sizes: list[int],
    strides: list[int],
    paddings: list[int],
    dilations: list[int],
) -> Tensor:
    steps = {"strides": strides, "dilations": dilations, "pads": paddings}
    return g.emit("Col2Im", x, output_sizes, kernel_sizes, **steps)


@converts("unfold")
def unfold(
    g: Graph,
    x: Tensor,
    *,
    kernel_sizes: list[int],
    strides: list[int],
    paddings: list[int],
    dilations: list[int],
) -> Tensor:
    top, left, bottom, right = paddings
    patches = g.emit("Pad", x, onnx_order([(0, 0), (0, 0), (top, bottom), (left, right)]))
    for axis, pad in ((1, left + right), (0, top + bottom)):
        offsets = np.arange(kernel_sizes[axis])[:, None] * dilations[axis]
        stop = g.emit("Add", g.scalar(g.size(x, 2 + axis)), pad - int(offsets.max()))
        starts = g.emit("Range", 0, stop, strides[axis])
        patches = g.emit("Gather", patches, g.emit("Add", starts, offsets), axis=2 + axis)
    patches = g.emit("Transpose", patches, perm=[0, 1, 2, 4, 3, 5])
    rows = g.emit("Mul", g.scalar(g.size(x, 1)), math.prod(kernel_sizes))
    return g.emit("Reshape", patches, [0, rows, -1])
