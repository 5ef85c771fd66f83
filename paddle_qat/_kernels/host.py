"""The range arithmetic of a backend, on NumPy arrays. It needs no numba."""

from __future__ import annotations

import numpy as np
from numpy import concatenate, divide, exp, floor, full_like, maximum, minimum, where

__all__ = [
    "at_least",
    "concatenate",
    "constant",
    "divide",
    "exp",
    "floor",
    "full_like",
    "maximum",
    "minimum",
    "where",
]

at_least = maximum


def constant(value: float) -> np.ndarray:
    return np.full(1, value, np.float32)
