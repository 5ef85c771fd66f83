"""What both kernels are told."""

from __future__ import annotations

from typing import Any, NamedTuple

import paddle

Array = Any
"""One float32 per channel: a NumPy array for the fused kernel, a tensor for plain ops."""

LARGEST = 1e30
"""Magnitudes from here on are left out of ranges, like NaN, so that running sums stay finite."""

EDGE_TOLERANCE = 1 + 2.0**-21
"""A value on the end of the range is inside it, though ``x / scale`` may land a few ulp beyond."""


class Lattice(NamedTuple):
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


class Learning(NamedTuple):
    """A parameter that moves the lattice: one row for both ends, or a row for each."""

    parameter: paddle.Tensor
    rate: Array
    """The derivative of the logarithm of an end by the parameter."""
