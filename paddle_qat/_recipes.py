"""Recipes: the built-in quantizer for each bit width, and where a recipe departs in placement."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

from paddle import nn

from ._checks import check_choice, check_number
from .quantizers import IntGrid, Learned, MinMax, MovingAverage, Quantizer
from .quantizers._grids import SignOrStepGrid
from .quantizers._learned import Lsq

QuantizerFactory = Callable[[int], nn.Layer]

PADDLE_WEIGHT_TYPES = ("abs_max", "channel_wise_abs_max", "lsq_weight", "channel_wise_lsq_weight")
PADDLE_ACTIVATION_TYPES = ("moving_average_abs_max", "abs_max", "lsq_act")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    weight: QuantizerFactory
    activation: QuantizerFactory
    quantizes_output: bool = False
    """Whether the model's own output is put on a grid."""
    functional_result: Callable[[], nn.Layer] | None = None
    """Without a trace, the only quantizer that ``paddle.nn.quant.add`` and its kin get."""


def _default_weight(bits: int) -> Quantizer:
    grid = IntGrid(bits, narrow=True)
    if bits < 8:
        return Quantizer(grid, Learned(), per_channel=True)
    return Quantizer(grid, MinMax(), per_channel=True, gradient="identity")


def _default_activation(bits: int) -> Quantizer:
    grid = (SignOrStepGrid if bits == 1 else IntGrid)(bits, symmetric=False)
    if bits < 8:
        return Quantizer(grid, Learned())
    # Nudging the zero point can push a batch's own extreme half a step out of the range.
    return Quantizer(grid, MovingAverage(0.9), gradient="rounded")


def _tensorflow_weight(bits: int) -> Quantizer:
    grid = IntGrid(bits, symmetric=bits == 1, narrow=True, rounding="half_up")
    return Quantizer(grid, MovingAverage(0.0))


def _tensorflow_activation(bits: int) -> Quantizer:
    return Quantizer(IntGrid(bits, symmetric=False, rounding="half_up"), MovingAverage(0.999))


def _paddle_quantizer(kind: str, moving_rate: float, bits: int) -> Quantizer:
    per_channel = kind.startswith("channel_wise")
    if "lsq" in kind:
        return Quantizer(IntGrid(bits), Lsq(), per_channel)
    ends = MovingAverage(moving_rate, start=1.0) if kind.startswith("moving") else MinMax()
    return Quantizer(IntGrid(bits, narrow=True), ends, per_channel, gradient="identity")


def paddle_recipe(
    weight_quantize_type: str = "abs_max",
    activation_quantize_type: str = "moving_average_abs_max",
    moving_rate: float = 0.9,
) -> Recipe:
    check_choice("weight_quantize_type", weight_quantize_type, PADDLE_WEIGHT_TYPES)
    check_choice("activation_quantize_type", activation_quantize_type, PADDLE_ACTIVATION_TYPES)
    moving_rate = check_number("moving_rate", moving_rate, "a number from 0 to 1", 0, 1)
    return Recipe(
        weight=functools.partial(_paddle_quantizer, weight_quantize_type, moving_rate),
        activation=functools.partial(_paddle_quantizer, activation_quantize_type, moving_rate),
        # Paddle gives these results 8 bits and a rate of 0.9 whatever its arguments say.
        functional_result=functools.partial(_paddle_quantizer, "moving_average_abs_max", 0.9, 8),
    )


RECIPES = {
    "default": Recipe(weight=_default_weight, activation=_default_activation),
    "paddle": paddle_recipe(),
    "tensorflow": Recipe(
        weight=_tensorflow_weight, activation=_tensorflow_activation, quantizes_output=True
    ),
}
