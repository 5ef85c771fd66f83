"""The integers that a wrapper ships: its folded weight and bias."""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass, field

import numpy as np
import paddle
from numpy import ndarray

from .._kernels import backend_for
from .._paddle.structure import as_array
from .._runtime.affine import round_bias
from .._runtime.ports import Call, ports_of
from .._runtime.site import Site
from ..quantizers import Quantizer
from ..quantizers._layouts import Groups
from ..quantizers._paddle_quanter import PaddleQuanter
from ..wrappers._operands import KernelMath, Weights
from ..wrappers._weighted import WeightedWrapper

# Half of int32 is left for the sum of products that is added to the bias.
_LARGEST_BIAS = 2.0**30
_SMALLEST_SCALE = 1e-30


@dataclass
class IntegerWeight:
    """``levels * scale``, with one scale or one for each index of ``axis``."""

    levels: ndarray
    scale: ndarray
    axis: int | None
    float8: str | None = None
    """The ONNX type of the levels, where they are 8-bit floats and not integers."""

    def along(self, values: ndarray) -> ndarray:
        return values.reshape([-1 if dim == self.axis else 1 for dim in range(self.levels.ndim)])

    def values(self) -> ndarray:
        return self.levels * self.along(self.scale)

    def widen(self, scale: ndarray) -> None:
        scale = np.maximum(self.scale, scale).astype(np.float32)
        self.levels = np.rint(self.levels * self.along(self.scale / scale)).astype(np.int32)
        self.scale = scale

    @property
    def fits_a_byte(self) -> bool:
        return int(self.levels.max()) - int(self.levels.min()) <= 255


@dataclass
class Bias:
    values: ndarray
    input_scale: float | None
    is_rounded: bool


@dataclass
class ExportedWeight:
    weight: IntegerWeight | ndarray
    """Floats, where the quantizer does not say which integers they stand for."""
    layout: Groups | None = None
    """How to get the weight's shape back, where its scales run over groups."""
    factor: ndarray | None = None
    """What the result is multiplied by, where that cannot go into the scales."""
    biases: list[Bias | None] = field(default_factory=list)
    """One for each call: its rounding depends on the scale of that call's input."""

    @property
    def is_direct(self) -> bool:
        """Whether the layer's op reads the dequantized integers themselves."""
        weight = self.weight
        is_integer = isinstance(weight, IntegerWeight) and weight.float8 is None
        return is_integer and self.layout is None and self.factor is None


def ship_weight(site: Site, weights: Weights) -> ExportedWeight:
    quantizer, quantized = site.quantizer, weights.quantized.astype("float32")
    if not isinstance(quantizer, Quantizer):
        grid = (
            quantizer.integer_grid(weights.unrounded)
            if hasattr(quantizer, "integer_grid")
            else None
        )
        if grid is None:
            return ExportedWeight(as_array(quantized))
        scale = np.array(grid[0], np.float32).ravel()
        groups = quantizer.layout if isinstance(quantizer, PaddleQuanter) else None
        axis = 0 if groups else None if scale.size == 1 else site.info.channel_axis
        values = as_array(groups.arrange(quantized) if groups else quantized)
        integers = _as_multiples(site, weights, IntegerWeight(values, scale, axis))
        return ExportedWeight(integers, groups)
    values, axis = as_array(quantizer.arrange(quantized)), quantizer.range.axis
    scale = as_array(quantizer.step(weights.unrounded))
    weight = IntegerWeight(values, scale, None if axis is None else axis % values.ndim)
    layout = quantizer.layout if isinstance(quantizer.layout, Groups) else None
    weight.float8 = quantizer.grid.float8_type
    if quantizer.layout is not layout or not (quantizer.grid.exports_integers or weight.float8):
        return ExportedWeight(as_array(quantized))
    return ExportedWeight(_as_multiples(site, weights, weight), layout)


def _as_multiples(site: Site, weights: Weights, weight: IntegerWeight) -> IntegerWeight:
    """``weight`` comes with its values where its levels go, and they are written over."""
    name, values = type(site.quantizer).__name__, weight.levels
    if weight.scale.size not in (1, values.shape[weight.axis or 0]):
        raise ValueError(
            f"{name}.integer_grid gave {weight.scale.size} scales for {site.info}. "
            "Give one, or one for each index of the channel axis."
        )
    steps = np.divide(values, weight.along(np.where(weight.scale > 0, weight.scale, 1)), out=values)
    if weight.float8:
        weight.levels = as_array(site.quantizer.grid.cast(paddle.to_tensor(steps)))
        return weight
    is_small = max(steps.max(), -steps.min()) < 2**12
    weight.levels = np.empty_like(steps, np.int16 if is_small else np.int32)
    with np.errstate(invalid="ignore"):
        np.rint(steps, out=weight.levels, casting="unsafe")
    steps -= weight.levels
    precision = 0.05 if weights.quantized.element_size() >= 4 else 0.5
    if not max(steps.max(), -steps.min()) <= precision:
        raise ValueError(
            f"{name} on {site.info} returns values that are not finite multiples of its scale. "
            "Check the weights for NaN, and its integer_grid."
        )
    return weight


def ship(
    layer: WeightedWrapper,
    site: Site,
    weights: Weights,
    calls: list[Call],
    gains: paddle.Tensor | None = None,
) -> ExportedWeight:
    """For those calls of the layer, which have the same folds. One of them is the current call.

    The kernel's result is the layer's times ``gains``.
    """
    shipped, gain = ship_weight(site, weights), _output_gain(layer, gains)
    weight = shipped.weight
    factor = None if gain is None else as_array(layer._spread(gain))
    if weights.factor is not None and layer._is_aqt_mode():  # It folded the input's scales in.
        steps = as_array(weights.factor)
        shipped.factor = (1 if factor is None else factor) / np.where(steps == 0, np.inf, steps)
    elif (
        factor is not None
        and isinstance(weight, IntegerWeight)
        and not (shipped.layout or layer._shares_scales)
    ):
        weight.levels = weight.levels * np.sign(factor).astype(weight.levels.dtype)
        weight.scale = weight.scale * np.abs(factor.ravel())
        weight.axis = layer._weight_axis if weight.scale.size > 1 else weight.axis
    else:
        shipped.factor = factor
    for call in calls:
        ports_of(layer).current = call
        shipped.biases.append(_bias(layer, weights, gains))
    if isinstance(weight, IntegerWeight) and shipped.is_direct:
        weight.widen(_scale_for(shipped.biases, weight))
    return shipped


def _output_gain(layer: WeightedWrapper, last: paddle.Tensor | None) -> paddle.Tensor | None:
    """All folded factors that the weight was quantized without."""
    fold, after = layer._fold, layer._affines.after
    gains = [
        fold.factor() if fold is not None and fold.commutes else None,
        KernelMath(layer).scalar_gain(),
        None if after is None else after.affine().gain,
        last,
    ]
    present = [gain for gain in gains if gain is not None]
    return functools.reduce(operator.mul, present) if present else None


def _scale_for(biases: list[Bias | None], weight: IntegerWeight) -> ndarray:
    """The least weight scale at which each bias fits int32.

    It matters where BatchNorm has all but switched a channel off, so that its weights are
    negligible beside its bias.
    """
    least = np.full(weight.scale.shape, _SMALLEST_SCALE)
    for bias in biases:
        if bias is not None and bias.input_scale and weight.fits_a_byte:
            needed = np.abs(bias.values) / (bias.input_scale * _LARGEST_BIAS)
            if needed.size % least.size == 0:
                least = np.maximum(least, needed.reshape(-1, least.size).max(axis=0))
    return least


def _bias(layer: WeightedWrapper, weights: Weights, gains: paddle.Tensor | None) -> Bias | None:
    values = KernelMath(layer).folded_bias(weights)
    if values is None:
        return None
    step, scale = (
        KernelMath(layer).bias_step(weights),
        KernelMath(layer).input_scale(backend_for(values)),
    )
    if (after := layer._affines.after) is not None:
        gain, shift = after.affine()
        values, step = values * gain + shift, None if step is None else step * gain.abs()
    values = values if step is None else round_bias(values, step)
    return Bias(
        as_array(values if gains is None else values * gains),
        None if scale is None else scale.item(),
        step is not None,
    )
