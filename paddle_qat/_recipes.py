"""Recipes: the built-in quantizer for each bit width, and where a recipe departs in placement."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

from paddle import nn

from ._checks import check_choice, check_integer, check_number
from ._plugin import SiteInfo
from .quantizers import Binary, IntGrid, Learned, MinMax, MovingAverage, Quantizer
from .quantizers._even import EvenLevels
from .quantizers._layouts import Blocks, Groups
from .quantizers._learned import Lsq
from .quantizers._ranges import PairedMinMax, TunedMinMax, WindowMax

QuantizerFactory = Callable[[SiteInfo], nn.Layer]

_GROUP_SIZE = 64

PADDLE_WEIGHT_TYPES = ("abs_max", "channel_wise_abs_max", "lsq_weight", "channel_wise_lsq_weight")
PADDLE_ACTIVATION_TYPES = ("moving_average_abs_max", "abs_max", "lsq_act", "range_abs_max")


@dataclass(frozen=True)
class Recipe:
    weight: QuantizerFactory
    activation: QuantizerFactory
    quantizes_output: bool = False
    """Whether the model's own output is put on a grid."""
    repairs: bool = True
    """Whether ``calibrate`` may depart from it where that is nearer to float."""
    follows_dataflow: bool = True
    """Otherwise each layer quantizes its own input, even where there are example inputs."""
    quantizes_query: bool = True
    """Whether the query of ``Embedding.attend`` gets a site that no rule asked for."""
    functional_result: Callable[[], nn.Layer] | None = None
    """Without a trace, the only quantizer that ``paddle.nn.quant.add`` and its kin get."""
    in_blocks: bool = False
    """Whether its products are for a target's kernel that rounds each block of a token itself."""
    with_a_target: Recipe | None = None
    """What stands in for it then: Paddle's symmetric activations would waste a bit, and
    saturate."""


def _default_weight(site: SiteInfo) -> Quantizer:
    grid = IntGrid(site.bits, narrow=True)
    if site.bits < 8:
        return Binary() if site.bits == 1 else Quantizer(grid, Learned(), per_channel=True)
    if site.may_be_halved:
        return EvenLevels(site.bits)
    ends = TunedMinMax() if site.may_widen else MinMax()
    ends = PairedMinMax(site.pairs_channels) if site.may_saturate else ends
    return Quantizer(grid, ends, per_channel=True, gradient="identity")


def _default_activation(site: SiteInfo, momentum: float = 0.9) -> Quantizer:
    grid = IntGrid(site.bits, symmetric=site.symmetric)
    if site.bits < 8:
        return Binary() if site.bits == 1 else Quantizer(grid, Learned())
    # Nudging the zero point can push a batch's own extreme half a step out of the range.
    source = MovingAverage(momentum)
    source.keeps_profile = True
    return Quantizer(grid, source, gradient="rounded")


def _transformer_weight(site: SiteInfo) -> Quantizer:
    fan_in = Groups.fan_in(site.weight_shape or (), site.channel_axis or 0)
    # As a tied head, a table multiplies a few huge features, so it needs groups at 8 bits too.
    if fan_in % _GROUP_SIZE or not 2 <= site.bits <= (8 if site.of_table else 4):
        return _default_weight(site)
    if site.bits < 8:
        return Quantizer(IntGrid(site.bits), Learned(), group_size=_GROUP_SIZE)
    return Quantizer(IntGrid(8, narrow=True), MinMax(), group_size=_GROUP_SIZE, gradient="identity")


def _transformer_activation(site: SiteInfo) -> Quantizer:
    grid = IntGrid(site.bits, symmetric=False)
    if site.channel_axis in (None, -1):
        return Quantizer(grid, MinMax(), per_token=True, gradient="identity")
    # A convolution mixes positions, so they must share a scale.
    return Quantizer(grid, MinMax(), per_channel=True, axis=0, gradient="identity")


def _block_weight(site: SiteInfo) -> Quantizer:
    if len(site.weight_shape or ()) != 2 or site.bits == 1:
        return _default_weight(site)
    if site.bits < 8:
        quantizer = Quantizer(IntGrid(site.bits), Learned(), group_size=_GROUP_SIZE)
    else:
        grid = IntGrid(site.bits, narrow=True)
        quantizer = Quantizer(grid, MinMax(), group_size=_GROUP_SIZE, gradient="identity")
    quantizer.pads_groups = True
    return quantizer


def _block_activation(site: SiteInfo) -> Quantizer:
    grid = IntGrid(site.bits, narrow=True)
    quantizer = Quantizer(grid, MinMax(), per_token=True, gradient="identity")
    quantizer.layout = Blocks(site.block or _GROUP_SIZE)
    return quantizer


def _tensorflow_weight(site: SiteInfo) -> Quantizer:
    grid = IntGrid(site.bits, symmetric=site.bits == 1, narrow=True, rounding="half_up")
    return Quantizer(grid, MovingAverage(0.0))


def _tensorflow_activation(site: SiteInfo) -> Quantizer:
    return Quantizer(IntGrid(site.bits, symmetric=False, rounding="half_up"), MovingAverage(0.999))


def _paddle_quantizer(kind: str, moving_rate: float, bits: int) -> Quantizer:
    per_channel = kind.startswith("channel_wise")
    if "lsq" in kind:
        return Quantizer(IntGrid(bits), Lsq(), per_channel)
    ends = MovingAverage(moving_rate, start=1.0) if kind.startswith("moving") else MinMax()
    return Quantizer(IntGrid(bits, narrow=True), ends, per_channel, gradient="identity")


def _paddle_site(kind: str, moving_rate: float, window_size: int, site: SiteInfo) -> Quantizer:
    if kind == "range_abs_max":
        return Quantizer(
            IntGrid(site.bits, narrow=True), WindowMax(window_size), gradient="identity"
        )
    return _paddle_quantizer(kind, moving_rate, site.bits)


def paddle_recipe(
    weight_quantize_type: str = "abs_max",
    activation_quantize_type: str = "moving_average_abs_max",
    moving_rate: float = 0.9,
    window_size: int = 10000,
) -> Recipe:
    check_choice("weight_quantize_type", weight_quantize_type, PADDLE_WEIGHT_TYPES)
    check_choice("activation_quantize_type", activation_quantize_type, PADDLE_ACTIVATION_TYPES)
    moving_rate = check_number("moving_rate", moving_rate, "a number from 0 to 1", 0, 1)
    window_size = check_integer("window_size", window_size, "1 or more", 1)
    kinds = weight_quantize_type, activation_quantize_type
    is_usual = kinds[0] in PADDLE_WEIGHT_TYPES[:2] and kinds[1] == "moving_average_abs_max"
    activation = functools.partial(_default_activation, momentum=moving_rate)
    return Recipe(
        with_a_target=Recipe(_default_weight, activation) if is_usual else None,
        repairs=False,
        weight=functools.partial(_paddle_site, weight_quantize_type, moving_rate, window_size),
        activation=functools.partial(
            _paddle_site, activation_quantize_type, moving_rate, window_size
        ),
        # Paddle gives these results 8 bits and a rate of 0.9 whatever its arguments say.
        functional_result=functools.partial(_paddle_quantizer, "moving_average_abs_max", 0.9, 8),
    )


RECIPES = {
    "default": Recipe(weight=_default_weight, activation=_default_activation),
    "paddle": paddle_recipe(),
    "tensorflow": Recipe(
        weight=_tensorflow_weight,
        activation=_tensorflow_activation,
        quantizes_output=True,
        repairs=False,
    ),
    "transformer": Recipe(
        weight=_transformer_weight,
        activation=_transformer_activation,
        follows_dataflow=False,
        # A language model's last hidden state has a few huge features, which would set the scale.
        quantizes_query=False,
        with_a_target=Recipe(
            _block_weight, _block_activation, follows_dataflow=False, in_blocks=True
        ),
    ),
}
