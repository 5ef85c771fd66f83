"""How far the outputs of a file are from those of the model."""

from __future__ import annotations

import numpy as np
from numpy import ndarray


def largest(x: ndarray) -> float:
    return float(np.abs(x[np.isfinite(x)].astype(np.float64)).max(initial=0))


def error_over_spread(actual: list[ndarray], expected: list[ndarray]) -> float:
    """The root mean square difference over the standard deviation, of the output where it is most.

    For an output of integers, it is the share that differ.
    """
    return max(map(_error, actual, expected))


def _error(actual: ndarray, expected: ndarray) -> float:
    if actual.shape != expected.shape:
        return np.inf
    if expected.dtype.kind != "f":
        return np.count_nonzero(actual != expected) / max(expected.size, 1)
    usable = np.isfinite(expected)  # Masked logits are minus infinity.
    if not usable.any():
        return 0.0
    got, wanted = (y[usable].astype(np.float64) for y in (actual, expected))
    # One number, or many that are all alike, have no spread to speak of.
    spread = max(wanted.std(), abs(wanted.mean()) * (1 if wanted.size < 3 else 0.01), 1e-30)
    return float(np.nan_to_num(np.sqrt(np.square(got - wanted).mean()) / spread, nan=np.inf))


def nearest_rows(rows: ndarray, among: ndarray) -> ndarray:
    """For each of ``rows``, the nearest of the others."""
    rows, others = (x.reshape(-1, x.shape[-1]).astype(np.float64) for x in (rows, among))
    if not len(others):
        return np.full_like(rows, np.inf)
    norms = np.square(others).sum(axis=1)
    parts = np.array_split(rows, 1 + len(rows) * len(others) // (1 << 24))
    return others[np.concatenate([(norms - 2 * part @ others.T).argmin(axis=1) for part in parts])]


def paired(actual: list[ndarray], expected: list[ndarray]) -> tuple[list[ndarray], list[ndarray]]:
    """The outputs with each row of the file's beside the model's nearest."""
    if [y.ndim for y in actual] != [y.ndim for y in expected]:
        return actual, expected
    pairs = []
    for got, wanted in zip(actual, expected):
        if got.dtype.kind != "f" or (
            got.shape == wanted.shape and np.allclose(got, wanted, 1e-3, 1e-3)
        ):
            pairs.append((wanted, wanted))  # Counts and indices follow from the rows.
            continue
        got, wanted = (y.reshape(-1, 1) if y.ndim < 2 else y for y in (got, wanted))
        if got.shape[-1] != wanted.shape[-1]:
            return actual, expected
        pairs.append((got.reshape(-1, got.shape[-1]), nearest_rows(got, wanted)))
    return [got for got, _ in pairs], [wanted for _, wanted in pairs]
