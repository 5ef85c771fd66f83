"""Integer convolutions with too few outputs to fill ONNX Runtime's kernel, which computes 16.

Each is rewritten to give the same integers from a wider weight with zeros in it. Ops make that
weight when the file loads, so the file does not grow.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir
from numpy import ndarray

from ..._config.costs import ONNX_RUNTIME_COSTS as COSTS
from ..._config.costs import Product
from ..._config.targets import Target
from .builder import Builder
from .padding import integer_shape
from .saturation import can_saturate
from .values import attributes_of, constant_of, operand, producer_of, redirect

_DEQUANTIZE = "DequantizeLinear"


def merge_groups(builder: Builder, target: Target, layers: dict[str, str]) -> None:
    """Neighbouring groups become one, with a block-diagonal weight."""
    for conv, shape in _candidates(builder, target):
        groups, (outputs, inputs, *window) = attributes_of(conv).get("group", 1), shape
        count = COSTS.groups_to_merge(Product(inputs * groups, outputs, math.prod(window), groups))
        if count == 1:
            continue
        top, places = builder.at(conv, on_top=True), np.diag(np.arange(1, count + 1)) - 1
        levels = top.add("Reshape", _levels(conv), [groups // count, count, outputs // groups, -1])
        levels = _gather_or_zero(top, conv, levels, 1, places)
        levels = top.add("Transpose", levels, perm=[0, 1, 3, 2, 4])
        _replace_weight(top, conv, levels, (outputs, count * inputs, *window), layers)
        conv.attributes["group"] = ir.AttrInt64("group", groups // count)


def pack_pixels(builder: Builder, target: Target, layers: dict[str, str]) -> None:
    """The outputs of neighbouring pixels, whose windows overlap, become the channels of one."""
    for conv, shape in _candidates(builder, target):
        attributes, (outputs, inputs, *window) = attributes_of(conv), shape
        steps = {*attributes.get("strides", ()), *attributes.get("dilations", ()), 1}
        is_plain = len(window) == 2 and steps == {1} and "pads" in attributes
        shape_for_cost = Product(inputs, outputs, math.prod(window), attributes.get("group", 1))
        if not is_plain or window[1] == 1 or (count := COSTS.pixels_to_pack(shape_for_cost)) == 1:
            continue
        (height, width), top = window, builder.at(conv, on_top=True)
        taps = np.arange(width + count - 1) - np.arange(count)[:, None]
        places = np.where((taps >= 0) & (taps < width), taps, -1)
        levels = _gather_or_zero(top, conv, _levels(conv), 3, places)
        levels = top.add("Transpose", levels, perm=[3, 0, 1, 2, 4])
        _replace_weight(top, conv, levels, (count * outputs, inputs, height, len(taps[0])), layers)
        for index in range(1, len(conv.inputs)):
            _repeat_for_each_pixel(builder.at(conv), conv, index, count)
        above, left, below, right = attributes["pads"]
        conv.attributes.pop("kernel_shape", None)
        conv.attributes["strides"] = ir.AttrInt64s("strides", [1, count])
        conv.attributes["pads"] = ir.AttrInt64s("pads", [above, left, below, right + count - 1])
        _unpack_pixels(builder.at(conv), conv, outputs, left + right - width + 1)


def _candidates(builder: Builder, target: Target) -> Iterator[tuple[ir.Node, tuple[int, ...]]]:
    """A weight that ops make cannot be checked for saturation, so it must be safe as it is.

    With an even number of inputs, the kernel adds the same pairs of products after a rewrite.
    """
    for conv in builder.nodes("Conv"):
        shape, bits = integer_shape(conv), target.pair_sum_bits
        if shape and shape[1] % 2 == 0 and not (bits and can_saturate(conv, bits)):
            yield conv, shape


def _source(conv: ir.Node, index: int) -> ir.Node:
    source = producer_of(conv.inputs[index], _DEQUANTIZE)
    assert source is not None
    return source


def _levels(conv: ir.Node) -> ir.Value:
    return operand(_source(conv, 1))


def _gather_or_zero(
    builder: Builder, conv: ir.Node, levels: ir.Value, axis: int, places: ndarray
) -> ir.Value:
    """``levels`` has four axes. A place of -1 gets the weight's zero point."""
    zero, ends = constant_of(operand(_source(conv, 1), 2)).flat[0], np.eye(8, dtype="int64")
    padded = builder.add("Pad", levels, ends[4 + axis], zero)
    return builder.add("Gather", padded, places.astype(np.int32), axis=axis)


def _replace_weight(
    builder: Builder, conv: ir.Node, made: ir.Value, shape: tuple[int, ...], layers: dict[str, str]
) -> None:
    source, levels = _source(conv, 1), builder.add("Reshape", made, shape)
    levels.meta["shape"] = shape
    if layer := layers.get(str(operand(source).name)):
        layers[str(levels.name)] = layer
    weight = builder.at(conv).add(_DEQUANTIZE, levels, *source.inputs[1:], **attributes_of(source))
    conv.replace_input_with(1, weight)


def _repeat_for_each_pixel(builder: Builder, conv: ir.Node, index: int, count: int) -> None:
    """The weight's scales and zero points, or all of the bias."""
    source = _source(conv, index)
    parts = [operand(source, at) for at in range(len(source.inputs))]
    repeated = (
        np.tile(constant_of(x), count) if x.const_value and constant_of(x).ndim == 1 else x
        for x in parts
    )
    conv.replace_input_with(index, builder.add(_DEQUANTIZE, *repeated, **attributes_of(source)))


def _unpack_pixels(builder: Builder, conv: ir.Node, outputs: int, growth: int) -> None:
    """``growth`` is the result's width less the input's."""
    add, (rounding,) = builder.add, conv.outputs[0].consumers()
    packed, readers = rounding.outputs[0], rounding.outputs[0].consumers()
    width = add("Add", add("Gather", add("Shape", operand(_source(conv, 0))), [3]), [growth])
    pixels = add("Reshape", add("Transpose", packed, perm=[0, 2, 3, 1]), [0, 0, -1, outputs])
    unpacked = add("Transpose", add("Slice", pixels, [0], width, [2]), perm=[0, 3, 1, 2])
    unpacked.meta["shape"] = conv.outputs[0].meta.get("shape", ())
    redirect(packed, unpacked, readers)
