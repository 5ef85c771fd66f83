"""How much the model's scores move with the values at a site, by the size of the value.

The squared gradient of a random projection of the scores estimates it, in one backward pass. Then
padding, and loud channels that nothing heeds, no longer set a range.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable

import numpy as np
import paddle
from numpy import ndarray
from paddle import Tensor, nn

from .._checks import gist
from .._paddle.autograd import frozen
from .._paddle.structure import as_array
from .batches import Arguments
from .scores import Scores

# A gradient holds for small errors only, so no value is free to be clipped by any amount.
_LEAST = 0.005
_KEPT_BITS = 11
"""Of a float32: its sign, its exponent, and two more."""
_PRIOR_COUNT = 8


def _bins(values: ndarray) -> ndarray:
    return np.ascontiguousarray(values, np.float32).view(np.uint32) >> (32 - _KEPT_BITS)


class Importance:
    """For each channel, the mean importance of the values in each quarter of an octave."""

    def __init__(self, channels: int) -> None:
        self._table = np.zeros((2, channels, 1 << _KEPT_BITS))
        """Sums of importances, and counts."""

    def add(self, values: ndarray, counts: ndarray, gradients: ndarray) -> None:
        """Each has a row for each channel."""
        counts = counts * np.isfinite(values)
        squares = np.square(gradients, dtype=np.float64) * counts
        if not 0 < squares.sum() < np.inf:
            return
        squares *= counts.sum() / squares.sum()  # Each piece has the same say.
        index = (_bins(values) + (np.arange(len(values))[:, None] << _KEPT_BITS)).ravel()
        for table, weights in zip(self._table, (squares, counts)):
            table += np.bincount(index, weights.ravel(), table.size).reshape(table.shape)

    def merge(self, other: Importance) -> None:
        self._table = self._table + other._table

    def __call__(self, values: ndarray) -> ndarray:
        """Where few values of a size were seen, it is that of the next smaller ones."""
        sums, counts = self._table.reshape(2, -1, 1 << (_KEPT_BITS - 1))
        means, last = np.ones_like(sums), np.ones(len(sums))
        for at in np.flatnonzero(counts.any(axis=0)):
            last = (sums[:, at] + _PRIOR_COUNT * last) / (counts[:, at] + _PRIOR_COUNT)
            means[:, at:] = last[:, None]
        return np.take_along_axis(means.reshape(len(values), -1), _bins(values), 1) + _LEAST


class Gradients:
    def __init__(self, model: nn.Layer, scores: Scores) -> None:
        self._model, self._scores = model, scores
        self._leaves: list[Tensor] = []
        self._random = np.random.default_rng(0)

    def watch(self, x: Tensor, receive: Callable[[Tensor], None]) -> Tensor:
        """What to go on with in place of ``x``. Backward gives ``receive`` its gradient."""
        if not paddle.is_grad_enabled():
            return x
        if x.stop_gradient:
            self._leaves.append(x.detach())
            self._leaves[-1].stop_gradient = False
            x = self._leaves[-1].clone()  # The model may change it in place.
        view = x.reshape(x.shape)
        view.register_hook(receive)
        return view

    def run(self, index: int, call: Arguments) -> bool:
        """Whether the model has a backward pass."""
        # Paddle would compute the weights' gradients, though nothing asks for them.
        with paddle.enable_grad(), frozen(self._model.parameters()):
            found = self._scores.run(self._model, index, call)
        leaves, self._leaves = self._leaves, []
        scores = [y for y in found.values() if not y.stop_gradient and 0 not in y.shape]
        try:
            if scores and leaves:
                paddle.grad(scores, leaves, [*map(self._direction, scores)], allow_unused=True)
        except Exception as error:
            warnings.warn(
                "calibrate chooses ranges as method='mse' does, since the model has no backward "
                f"pass in eval mode: {gist(error)}",
                stacklevel=5,
            )
            return False
        return True

    def _direction(self, y: Tensor) -> Tensor:
        """Each score counts alike, whatever its size and units."""
        values = as_array(y)
        usable = np.isfinite(values)
        size = np.linalg.norm(values[usable].astype(np.float64)) or 1.0
        direction = self._random.standard_normal(values.shape, np.float32) * usable / size
        return paddle.to_tensor(np.asarray(direction, np.float32), place=y.place).astype(y.dtype)
