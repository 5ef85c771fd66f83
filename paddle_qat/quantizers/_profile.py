"""Keeping what calibration found while training goes on.

A batch's extremes say more of its size than of the model. Its typical magnitude, the mean magnitude
with each value weighted by its own, is the same for batches of any size and with any padding. So a
calibrated end stays the same multiple of that, and is pushed out only by extremes beyond any seen.
"""

from __future__ import annotations

import numpy as np
from numpy import ndarray

from .._kernels import Arithmetic, Array

_SLOW = 0.1
"""The pace at which a range gives way to a batch that is a little smaller, or all but silent."""
_SHRUNK, _SILENT = 1 / 2, 1 / 32


def profile_of(ends: ndarray, extremes: ndarray, typical: float) -> ndarray:
    """The ends over the typical magnitude and over the extremes, and 1 for "there is a profile"."""
    if not typical > 0:
        return np.zeros((5, 1), np.float32)
    shares = np.divide(ends, extremes, out=np.ones_like(ends), where=extremes != 0)
    return np.concatenate([np.abs(ends) / typical, shares, [[1]]]).astype(np.float32)


def follow(
    ops: Arithmetic, profile: Array, stored: Array, low: Array, high: Array, typical: Array
) -> tuple[Array, Array]:
    """The ends that a batch counts as having. A column is one range."""
    has_values, found = high > low, []
    for side, (now, extreme) in enumerate(((-stored[0], -low), (stored[1], high))):
        wanted = ops.maximum(profile[side] * typical, profile[2 + side] * extreme) / profile[4]
        is_clear = (wanted > now) | ((wanted < now * _SHRUNK) & (wanted > now * _SILENT))
        wanted = ops.where(is_clear, wanted, now + (wanted - now) * _SLOW)
        found.append(ops.where(has_values, wanted, extreme))
    return -found[0], found[1]
