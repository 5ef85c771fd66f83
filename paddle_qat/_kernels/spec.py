"""What both kernels are told."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import paddle

Array = Any
"""One float32 per channel: a NumPy array for the fused kernel, a tensor for plain ops."""

Layout = tuple[int, int, int]
"""The sizes before a tensor's channel axis, of it, and after it."""

Share = tuple[int, int]
"""Which of how many threads a loop runs on."""

LARGEST = 1e30
"""Magnitudes from here on are left out of ranges, like NaN, so that running sums stay finite."""

SMALLEST_SCALE = 1e-37
"""What a zero point's divisor is kept above."""

SMALLEST_UNIT = 1e-30
"""What a weight's mean magnitude is kept above, as the unit of a learned range."""

SMALLEST_SHARE = 1e-30
"""What a range's weight is kept above. In an average of checkpoints it can be far below 1."""

LARGEST_JUMP = 64.0
"""A batch counts as at most so many times as wide as the range that it joins."""

ODD_FIRST_BATCH = 4096.0
"""A first batch that is so many times as wide as the second is forgotten."""

EDGE_TOLERANCE = 1 + 2.0**-21
"""A value on the end of the range is inside it, though ``x / scale`` may land a few ulp beyond."""


class QParams(NamedTuple):
    """The values ``scale * k`` for ``k = low, low + 1, ..., high``.

    The limits are relative to the zero point. They are whole, or halves where zero is no level.
    A scale of 0 means "no range yet": that channel passes unchanged.
    """

    scale: Array
    low: Array
    high: Array


class Rounding(NamedTuple):
    half_up: bool
    half_steps: bool
    """Whether the limits may be halves."""
    margin: float | None
    """How many steps beyond the limits still get a gradient; ``None`` for all."""


STRAIGHT_THROUGH = Rounding(half_up=False, half_steps=False, margin=None)
"""Whole steps, ties to even, and a gradient for every element."""


class ChannelGains(NamedTuple):
    """Each channel is rounded times its gain, and its limits are moved by so many steps."""

    axis: int
    gains: Array
    offsets: Array | None


class WeightChange(NamedTuple):
    """A weight is rounded plus ``offset`` and times ``factors``, and is then divided by those."""

    offset: paddle.Tensor | None
    factors: Array | None
    """As ``weights.change`` takes them. The range must then be one for each output."""
    inverses: Array | None


class Learning(NamedTuple):
    """A parameter that moves the qparams: one row for both ends, or a row for each."""

    parameter: paddle.Tensor
    rate: Array
    """The derivative of the logarithm of an end by the parameter."""


class Clip(NamedTuple):
    """What the fused kernel does to a value before it rounds: a ReLU, PACT, or both in turn.

    What does not apply is ``None``, so that it is left out when the loops are compiled.
    """

    bottom: float
    top: float | None
    edge: float
    """Values above this, and below the top, get a gradient."""
    zeroes_nan: bool | None = None
    bottom_share: float | None = None
    top_share: float | None = None
    """How much of the gradient that stops at each end goes to ``parameter``."""
    parameter: paddle.Tensor | None = None

    @property
    def numbers(self) -> tuple[Any, ...]:
        return self[:-1]

    def of(self, values: Any) -> Any:
        """On an array."""
        return values.clip(self.bottom, self.top)


RELU = Clip(0.0, None, 0.0, zeroes_nan=True)  # As Paddle's does on the CPU.
RELU6 = Clip(0.0, 6.0, 0.0)
RECTIFIERS = {"relu": RELU, "relu6": RELU6}


def learned_clip(
    bound: float, parameter: paddle.Tensor, two_sided: bool, rectifier: Clip | None = None
) -> Clip:
    if rectifier is not None:
        top = min(bound, rectifier.top or math.inf)
        return Clip(0.0, top, 0.0, rectifier.zeroes_nan, 0.0, float(top == bound), parameter)
    if two_sided:
        return Clip(-bound, bound, -bound, None, -1.0, 1.0, parameter)
    # The edge is the negative float32 nearest to zero that is not denormal.
    return Clip(0.0, bound, -(2.0**-126), None, 0.0, 1.0, parameter)
