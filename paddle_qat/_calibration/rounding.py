"""Rounding a weight matrix so that later columns make up for the errors of earlier ones.

This is GPTQ's result in the form that needs one factorization and no inverse: with
``H = (I + U) D (I + U)^T`` and U strictly upper triangular, column k is rounded after the errors
of the columns before it, weighted by column k of U, have been added to it.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy import ndarray

_DAMPING = 0.01
_CHUNK = 128


class Levels(NamedTuple):
    """The qparams of each weight; all are ``[groups, outputs, inputs]``."""

    scale: ndarray
    low: ndarray
    high: ndarray


def nearest(values: ndarray, scale: ndarray, low: ndarray, high: ndarray) -> ndarray:
    offset = low - np.floor(low)
    steps = np.clip(values / np.where(scale > 0, scale, 1), low, high)
    return (np.rint(steps - offset) + offset) * scale


class GPTQSolver:
    """Rounds weights for inputs of the given moments, ``[groups, inputs, inputs]``."""

    def __init__(self, moments: ndarray) -> None:
        energy = np.einsum("gkk->gk", moments)
        # The inputs that matter most come first, while there are still columns to make up for them.
        self._order = order = np.argsort(-energy.sum(axis=0), kind="stable")
        self._feedback, self._pivots = _factorize(moments[:, order][:, :, order])

    def __call__(
        self, weight: ndarray, levels: Levels, with_output: bool = True
    ) -> tuple[ndarray, ndarray]:
        """``weight`` on its qparams, and ``[3, groups, outputs]`` expected products.

        Those are of each output's error with itself, of that with the output, and of the output
        with itself. The last two cost another product, and are 0 unless ``with_output``.
        """
        order, feedback = self._order, self._feedback
        weight, *qparams = (
            np.ascontiguousarray(a.swapaxes(1, 2)[:, order]) for a in (weight, *levels)
        )
        rounded, errors = np.empty_like(weight), np.zeros_like(weight)
        sums = np.zeros((3, *weight[:, 0].shape), np.float32)
        for start in range(0, len(order), _CHUNK):
            chunk = slice(start, start + _CHUNK)
            targets = weight[:, chunk] + feedback[:, chunk, :start] @ errors[:, :start]
            for k in range(start, min(start + _CHUNK, len(order))):
                targets[:, k - start] += (feedback[:, k, None, start:k] @ errors[:, start:k])[:, 0]
                rounded[:, k] = nearest(targets[:, k - start], *(a[:, k] for a in qparams))
                errors[:, k] = weight[:, k] - rounded[:, k]
            error = targets - rounded[:, chunk]
            products = [error**2]
            if with_output:
                earlier = np.tril(feedback[:, chunk, : chunk.stop], start - 1)
                output = rounded[:, chunk] + earlier @ rounded[:, : chunk.stop]
                products += [error * output, output**2]
            for total, product in zip(sums, products):
                total += np.einsum("gko,gk->go", product, self._pivots[:, chunk])
        return rounded[:, np.argsort(order)].swapaxes(1, 2), sums


def _factorize(moments: ndarray) -> tuple[ndarray, ndarray]:
    """U transposed, and D. Damping makes dead inputs and singular moments plain rounding."""
    size = moments.shape[-1]
    typical = np.einsum("gkk->g", moments) / size
    typical = np.where(typical > 0, typical, 1)
    reversed_moments = moments[:, ::-1, ::-1] / typical[:, None, None]
    diagonal = np.einsum("gkk->gk", reversed_moments)
    for damping in (_DAMPING, 1.0, float(size)):  # The last outweighs any rounding error.
        diagonal += damping
        try:
            factor = np.linalg.cholesky(reversed_moments)
            break
        except np.linalg.LinAlgError:
            continue
    roots = np.einsum("gkk->gk", factor).copy()
    factor /= roots[:, None]
    feedback = np.ascontiguousarray(factor[:, ::-1, ::-1].swapaxes(1, 2), np.float32)
    return feedback, (roots[:, ::-1] ** 2 * typical[:, None]).astype(np.float32)
