"""The integers that a wrapper ships: its folded weight and bias."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy import ndarray
from paddle import Tensor, nn

from .._kernels import backend_for
from ..quantizers import Quantizer
from ..wrappers._weighted import WeightedWrapper, Weights

# Half of int32 is left for the sum of products that is added to the bias.
_LARGEST_BIAS = 2.0**30
_SMALLEST_SCALE = 1e-30


@dataclass
class IntegerWeight:
    """``levels * scale``, with one scale or one for each index of ``axis``."""

    levels: ndarray
    scale: ndarray
    axis: int | None

    def along(self, values: ndarray) -> ndarray:
        return values.reshape([-1 if dim == self.axis else 1 for dim in range(self.levels.ndim)])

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
class Shipped:
    weight: IntegerWeight | ndarray
    """Floats, where the quantizer does not say which integers they stand for."""
    biases: list[Bias | None]
    """One for each call: its rounding depends on the scale of that call's input."""


def as_array(x: Tensor) -> ndarray:
    return x.detach().astype("float32").numpy()


def ship(layer: WeightedWrapper, weights: Weights) -> Shipped:
    values, fold = as_array(weights.quantized), layer._fold
    integer = _integer_weight(layer, weights, values)
    if fold is not None and weights.factor is None:
        factor = as_array(layer._spread(fold.factor()))
        values = values * factor
        if integer is not None:
            integer.levels = integer.levels * np.sign(factor).astype(np.int32)
            integer.scale, integer.axis = integer.scale * np.abs(factor.ravel()), layer._weight_axis
    biases = []
    for call in layer._ports.calls:
        layer._ports.current = call
        biases.append(_bias(layer, weights))
    if integer is None:
        return Shipped(values, biases)
    integer.widen(np.where(integer.scale > 0, _SMALLEST_SCALE, 0) + _scale_for(biases, integer))
    return Shipped(integer, biases)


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


def _bias(layer: WeightedWrapper, weights: Weights) -> Bias | None:
    exact, rounded = layer._folded_bias(), layer._rounded_bias(weights)
    if exact is None:
        return None
    scale = layer._input_scale(backend_for(exact))
    return Bias(
        as_array(exact if rounded is None else rounded),
        None if scale is None else scale.item(),
        rounded is not None,
    )


def _integer_weight(
    layer: WeightedWrapper, weights: Weights, values: ndarray
) -> IntegerWeight | None:
    assert layer.weight_site is not None
    quantizer = layer.weight_site.quantizer
    found = _weight_scale(quantizer, weights.unrounded, layer._weight_axis)
    if found is None:
        return None
    integer = IntegerWeight(values, *found)
    scale = integer.along(integer.scale)
    if scale.size not in (1, values.shape[integer.axis or 0]):
        raise ValueError(
            f"{type(quantizer).__name__}.integer_grid gave {scale.size} scales for "
            f"{layer.weight_site.info}. Give one, or one for each index of the channel axis."
        )
    steps = values / np.where(scale > 0, scale, 1)
    integer.levels = np.rint(steps).astype(np.int32)
    precision = 0.02 if weights.quantized.element_size() >= 4 else 0.5
    if not np.abs(steps - integer.levels).max() <= precision:
        raise ValueError(
            f"{type(quantizer).__name__} on {layer.weight_site.info} returns values that are not "
            "finite multiples of its scale. Check the weights for NaN, and its integer_grid."
        )
    return integer


def _weight_scale(quantizer: nn.Layer, x: Tensor, axis: int) -> tuple[ndarray, int | None] | None:
    if isinstance(quantizer, Quantizer):
        scale, low, _ = (np.array(part) for part in quantizer.lattice(backend_for(x), x))
        # Halves of a step become the odd multiples of half the scale.
        scale = np.where(low % 1 == 0, scale, scale / 2)
        return scale, None if quantizer.range.axis is None else quantizer.range.axis % x.ndim
    grid = quantizer.integer_grid(x) if hasattr(quantizer, "integer_grid") else None
    if grid is None:
        return None
    scale = np.array(grid[0], np.float32).ravel()
    return scale, None if scale.size == 1 else axis
