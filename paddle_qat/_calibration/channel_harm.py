"""The harm that a site does to each of its channels, for any width and zero point of its range."""

from __future__ import annotations

import math

import numpy as np
from numpy import ndarray

from ..quantizers import IntGrid
from ..quantizers._histogram import Histogram

PER_OCTAVE = 8
"""Widths and gains are whole eighths of an octave, which half precision holds exactly."""
_OCTAVES_BELOW, _OCTAVES_ABOVE, _ZERO_POINTS = 16, 4, 16
_BEYOND_ZERO = 2 * 0.7 ** np.arange(9)


class ChannelHarm:
    """``tables`` is ``[zero points, channels, widths]``."""

    def __init__(
        self,
        histogram: Histogram,
        weights: ndarray,
        grid: IntGrid,
        paddings: list[float],
        has_offsets: bool,
    ) -> None:
        """A convolution that pads with one of ``paddings`` moves the values by it."""
        # Not a whole number, or the sum of two sites would often lie half way between two levels.
        top = math.log2(max(-histogram.low.min(), histogram.high.max()))
        octaves = np.arange(-_OCTAVES_BELOW * PER_OCTAVE, _OCTAVES_ABOVE * PER_OCTAVE) / PER_OCTAVE
        self.widths, self.steps = np.exp2(top + octaves), grid.steps
        self.zero_points = _zero_points(grid, bool(histogram.low.any() or paddings))
        self.with_zero = len(self.zero_points)
        """The ranges of so many hold zero. Only a channel's offset can reach the others."""
        if has_offsets:
            beyond = np.unique(np.ceil(_BEYOND_ZERO * grid.steps))
            beyond = beyond[2 * (beyond + grid.steps) < 256]  # All channels' levels fit a byte.
            below = grid.steps + beyond if histogram.low.any() else []
            self.zero_points = np.concatenate([self.zero_points, -beyond, below])
        signed = (histogram.magnitudes * np.array([[-1.0], [1.0]])).ravel()
        order = np.argsort(signed)
        # Many values may lie just at an extreme, where the middle of a bin is too rough.
        last, inner = histogram.last_bins(), weights.copy()
        np.put_along_axis(inner, last, 0, 2)
        at_ends = np.take_along_axis(weights, last, 2)
        ends = np.stack([-histogram.low, histogram.high], 1)[:, :, None]
        sums = _Sums(signed[order], inner.reshape(len(inner), -1)[:, order])
        step = self.widths / grid.steps
        rounding = sums.rounding(step) + (at_ends * np.minimum(ends**2, step**2 / 12)).sum(1)
        self.tables = np.empty((len(self.zero_points), *rounding.shape), np.float32)
        for table, zero_point in zip(self.tables, self.zero_points):
            low, high = (self.widths * (at - zero_point) / grid.steps for at in (0, grid.steps))
            low, high = low + max([0, *paddings]), high + min([0, *paddings])
            beyond = np.maximum(ends - np.stack([-low, high]), 0)
            table[:] = rounding + sums.clipping(low, high) + (at_ends * beyond**2).sum(1)

    def ends(self, zero_point: int, width: int) -> tuple[ndarray, ndarray]:
        step, below = self.widths[width] / self.steps, self.zero_points[zero_point]
        return np.array([-below * step], "f4"), np.array([(self.steps - below) * step], "f4")


def _zero_points(grid: IntGrid, has_negatives: bool) -> ndarray:
    if grid.symmetric:
        return np.array([-grid.signed_limits[0]])
    shares = np.linspace(0, 1, _ZERO_POINTS) if has_negatives else np.zeros(1)
    # A hardswish's result has a short negative side, and a gate's input often a long one.
    if grid.steps > 4 * _ZERO_POINTS:
        shares = np.append(shares**2 * 0.75, [0.82, 0.9, 1] if has_negatives else [])
    return np.unique(np.rint(shares * grid.steps))


class _Sums:
    """Running sums of the weights times the powers of the values, for any stretch of them."""

    def __init__(self, values: ndarray, weights: ndarray) -> None:
        self._values = values
        moments = np.stack([weights * values**power for power in range(3)])
        self._below = np.pad(moments.cumsum(2), [(0, 0), (0, 0), (1, 0)])
        self._above = np.pad(moments[:, :, ::-1].cumsum(2), [(0, 0), (0, 0), (1, 0)])[:, :, ::-1]

    def clipping(self, low: ndarray, high: ndarray) -> ndarray:
        sides = (self._below, low), (self._above, high)
        found = ((sums[:, :, np.searchsorted(self._values, end)], end) for sums, end in sides)
        return np.add(*(np.maximum(s[2] - 2 * end * s[1] + end**2 * s[0], 0) for s, end in found))

    def rounding(self, step: ndarray) -> ndarray:
        """A value's error is that of uniform noise, but never more than the value itself."""
        low, high = (np.searchsorted(self._values, sign * step / 12**0.5) for sign in (-1, 1))
        small = np.maximum(self._below[2][:, high] - self._below[2][:, low], 0)
        return small + (self._below[0][:, low] + self._above[0][:, high]) * step**2 / 12
