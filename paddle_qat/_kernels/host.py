"""The range arithmetic of a backend, on NumPy arrays. It needs no numba."""

from __future__ import annotations

import numpy as np
from numpy import concatenate, divide, floor, full_like, maximum, minimum, stack, where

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
    "stack",
    "where",
]

at_least = maximum


def exp(x: np.ndarray) -> np.ndarray:
    # NumPy's float32 one is off by an ulp or two, and by other ones on another processor.
    return np.exp(x, dtype=np.float64).astype(np.float32)


def constant(value: float) -> np.ndarray:
    return np.full(1, value, np.float32)
