"""A scale and shift for each channel between two grids, as a depthwise 1x1 integer convolution.

That is how a gate gets the true values of a tensor that has gains.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir
from numpy import ndarray

from .builder import Builder
from .scalars import scalar_affine
from .values import array_of, operand, producer_of

_DEQUANTIZE = "DequantizeLinear"
_LEVELS = np.arange(64, 128)[:, None]
_LARGEST_BIAS = 2.0**30


def channel_affine(node: ir.Node | None) -> tuple[ir.Value, ndarray, ndarray] | None:
    """``x``, gain and shift, if the node's second operand is a constant for each channel."""
    if node is None or node.op_type not in ("Add", "Div", "Mul"):
        return None
    values = array_of(node.inputs[1])
    if values is None or values.ndim < 3 or not 1 < values.size == values.shape[1]:
        return None
    values = values.astype(np.float64)
    if node.op_type == "Add":
        return operand(node), np.ones_like(values), values
    return operand(node), values if node.op_type == "Mul" else 1 / values, np.zeros_like(values)


def scale_channels_on_integers(builder: Builder, quantize: ir.Node) -> None:
    """Rewrite such arithmetic, if any, between a DequantizeLinear and this node."""
    x, gain, shift = operand(quantize), np.ones(()), np.zeros(())
    while (node := x.producer()) and (affine := channel_affine(node) or scalar_affine(node)):
        x, gain, shift = affine[0], gain * affine[1], gain * affine[2] + shift
    source = producer_of(x, _DEQUANTIZE)
    if source is None or not gain.ndim or not (gain > 0).all():
        return
    scale, zero_point, new_zero_point = map(array_of, (*source.inputs[1:], quantize.inputs[2]))
    if scale is None or any(z is None or z.dtype != np.uint8 for z in (zero_point, new_zero_point)):
        return
    # The bias is in whole steps of input times weight. Some level of the weight makes it exact.
    steps = (shift / gain / scale).ravel() * _LEVELS
    if np.abs(steps).max() > _LARGEST_BIAS:
        return
    best = np.abs(steps - np.rint(steps)).argmin(axis=0)
    levels, bias = _LEVELS[best, 0], np.rint(steps[best, np.arange(gain.size)])
    scales = (gain.ravel() / levels).astype(np.float32)
    weight = levels.astype(np.int8).reshape(-1, *[1] * (gain.ndim - 1))
    operands = [
        builder.add(_DEQUANTIZE, weight, scales, np.zeros(gain.size, np.int8), axis=0),
        builder.add(_DEQUANTIZE, bias.astype(np.int32), scales * scale, axis=0),
    ]
    quantize.replace_input_with(0, builder.add("Conv", x, *operands, group=gain.size))
