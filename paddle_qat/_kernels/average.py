"""The moving average's update, written once for tensors, for arrays and for compiled scalars.

The CPU's loops, a GPU's batches of ranges and the merge of several ranks all call these.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .spec import LARGEST_JUMP, ODD_FIRST_BATCH, SMALLEST_SHARE, Array

_Function = Callable[..., Any]

_SLOW = 0.1
"""The pace at which a range gives way to a batch that is a little smaller, or all but silent."""
_SHRUNK, _SILENT = 1 / 2, 1 / 32
_SLACK = 1 / 4
"""By about so much, batches of one example shake the average of a model that does not change."""


def follow_in(where: _Function, maximum: _Function, like: _Function) -> _Function:
    """How a calibrated range keeps its place among the values, in that arithmetic.

    A batch's extremes say more of its size than of the model. Its typical magnitude, the mean
    magnitude with each value weighted by its own, is the same for any batch size and padding. So an
    end stays the same multiple of that, and is pushed out only by extremes beyond any seen.
    """

    def followed(
        profile: Array, side: int, now: Array, extreme: Array, typical: Array, has_values: Array
    ) -> Array:
        """How far the batch counts as reaching below zero (side 0) or above it (side 1)."""
        wanted = maximum(profile[side] * typical, profile[2 + side] * extreme) / profile[4]
        has_shrunk = (wanted < now * like(now, _SHRUNK)) & (wanted > now * like(now, _SILENT))
        wanted = where((wanted > now) | has_shrunk, wanted, now + (wanted - now) * like(now, _SLOW))
        return where(has_values, wanted, extreme)

    return followed


def hold_in(where: _Function, maximum: _Function, like: _Function) -> _Function:
    """When a calibrated range gives way to its average, in that arithmetic.

    The weights' rounding and the biases were fitted to the very levels of the calibrated range.
    The smallest move of it rounds a picture's flat areas another way, and undoes that.
    """

    def held(anchor: Array, share: Array, low: Array, high: Array) -> tuple[Array, Array]:
        """The calibrated ends while ``low`` and ``high`` are near them, and otherwise those."""
        share = maximum(share, like(low, SMALLEST_SHARE))
        bottom, top = anchor[0] / share, anchor[1] / share
        moved = maximum(maximum(low - bottom, bottom - low), maximum(high - top, top - high))
        is_near = moved < maximum(-bottom, top) * like(low, _SLACK)
        return where(is_near, bottom, low), where(is_near, top, high)

    return held


def average_in(where: _Function, maximum: _Function, like: _Function) -> _Function:
    """The update in that arithmetic. ``like(x, number)`` gives the number the type of ``x``."""

    def updated(
        lows: Array,
        highs: Array,
        weight: Array,
        low: Array,
        high: Array,
        momentum: float,
        start: float | None,
        one_batch: float,
    ) -> tuple[Array, Array, Array]:
        """The sums of the ends and of the weights, after a batch from ``low`` to ``high``."""
        # A batch of zeros says nothing about the range, and many would shrink it to nothing.
        informative, zero, one = high > low, like(low, 0.0), like(low, 1.0)
        share, kept = where(informative, one, zero), where(informative, like(low, momentum), one)
        is_known, span = weight > zero, high - low
        if momentum:
            stored = (highs - lows) / maximum(weight, like(low, SMALLEST_SHARE))
            limit = stored * like(low, LARGEST_JUMP)
            is_jump = (span > limit) & is_known
            # Of two batches that are far apart either may be the odd one. The third will tell.
            is_second = informative & (weight <= like(low, one_batch))
            wide = span if start is None else span + like(low, start)
            is_drop = stored > wide * like(low, ODD_FIRST_BATCH)
            kept = where(is_second & (is_jump | is_drop), zero, kept)
            shrinks = is_jump & ~is_second
            shrink = where(shrinks, limit, one) / where(shrinks, span, one)
            low, high = low * shrink, high * shrink
        if start is not None:
            first = where(is_known, zero, share)
            bound = first * like(low, start)
            lows, highs, weight = lows - bound, highs + bound, weight + first
        return lows * kept + low, highs * kept + high, weight * kept + share

    return updated
