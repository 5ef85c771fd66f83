"""Convolutions that run in float. Their weights still ship as integers.

Those are the ones with a float input or result, and those with one input channel: integer kernels
take four channels at a time, and are three times as slow as float with one.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from .builder import Builder
from .channel_scales import channel_affine
from .padding import integer_shape, weight_shape
from .scalars import scalar_affine
from .values import attributes_of, constant_of, is_private, operand, producer_of, shape_of

_QUANTIZE, _DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"


def run_in_float(builder: Builder, is_placed: bool) -> None:
    """Unless a target has placed the sites, a float convolution keeps the form of any QDQ file."""
    for conv in builder.nodes("Conv"):
        if (shape := weight_shape(conv)) is None:
            continue
        is_narrow = shape[1] == attributes_of(conv).get("group", 1) == 1
        if not (is_narrow if integer_shape(conv) else is_placed):
            continue
        is_rounded = _only_reader(conv.outputs[0], _QUANTIZE) is not None
        if is_rounded and producer_of(conv.inputs[0], _DEQUANTIZE) and not is_narrow:
            continue  # A plug-in's: the runtime rounds its float bias itself.
        _pool_before_rounding(builder, conv)
        for index, x in list(enumerate(conv.inputs))[1:]:
            if producer_of(x, _DEQUANTIZE):
                conv.replace_input_with(
                    index, _worked_out(builder.at(conv), conv, index, len(shape))
                )
        if producer_of(conv.inputs[0], _DEQUANTIZE):  # Or the runtime would round the weight again.
            conv.replace_input_with(0, builder.at(conv).fence(operand(conv)))


def keep_blocked_layout(builder: Builder) -> None:
    """A shift in front of a float convolution becomes a BatchNormalization.

    Between float convolutions the runtime keeps channels in blocks. It has no Add of a constant
    for that layout, and would convert the tensor there and back.
    """
    for conv in builder.nodes("Conv"):
        node, shape = producer_of(conv.inputs[0], "Add"), shape_of(operand(conv))
        affine = node and (scalar_affine(node) or channel_affine(node))
        channels = shape[1] if len(shape) == 4 and conv.meta.get("dtype") == np.float32 else None
        if node and affine and channels and shape_of(affine[0])[:2] == shape[:2]:
            ones, shift = np.ones(channels, np.float32), np.ravel(affine[2]).astype(np.float32)
            statistics = ones, ones * shift, 0 * ones, ones
            builder.at(node).change(node, "BatchNormalization", affine[0], *statistics, epsilon=0.0)


def _worked_out(builder: Builder, conv: ir.Node, index: int, rank: int) -> ir.Value:
    """A dequantized constant in plain ops, which the runtime computes once, when it loads."""
    source = operand(conv, index).producer()
    assert source is not None
    along = [-1, *[1] * (rank - 1 if index == 1 else 0)]
    scale, *zero = (
        constant_of(x).astype(np.float32).reshape(along) for x in source.inputs[1:] if x
    )
    values = builder.add("Cast", operand(source), to=int(ir.DataType.FLOAT))
    if np.any(zero):
        values = builder.add("Sub", values, *zero)
    return builder.add("Mul", values, scale)


def _only_reader(x: ir.Value, op_type: str) -> ir.Node | None:
    readers = x.consumers()
    return readers[0] if is_private(x) and readers[0].op_type == op_type else None


def _pool_before_rounding(builder: Builder, conv: ir.Node) -> None:
    """Rounding keeps the order of values, so only the largest of each window need it."""
    if (rounding := _only_reader(conv.outputs[0], _QUANTIZE)) is None:
        return
    levels = (_only_reader(rounding.outputs[0], "Clip") or rounding).outputs[0]
    values = _only_reader(levels, _DEQUANTIZE)
    pool = values and _only_reader(values.outputs[0], "MaxPool")
    again = pool and len(pool.outputs) == 1 and _only_reader(pool.outputs[0], _QUANTIZE)
    if pool and again and again.inputs[1:] == rounding.inputs[1:]:
        pool.replace_input_with(0, conv.outputs[0])
        rounding.replace_input_with(0, builder.at(pool).fence(pool.outputs[0]))
        builder.change(again, "Identity", levels)
