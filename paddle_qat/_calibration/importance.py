"""How much the model's output moves with each value at a site.

The squared gradient of a random projection of the outputs estimates it, in one backward pass. Then
padding, and loud channels that nothing heeds, no longer set a range.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from numpy import ndarray
from paddle import Tensor

from .._paddle.structure import as_array, tensors_in

# A gradient holds for small errors only, so no value is free to be clipped by any amount.
_LEAST = 0.05

Receiver = Callable[["Tensor | None"], None]


class Importances:
    def __init__(self) -> None:
        self._watched: list[tuple[Tensor, Receiver]] = []
        self._random = np.random.default_rng(0)
        self._has_backward = True

    def watch(self, x: Tensor, receive: Receiver) -> Tensor:
        """What to go on with in place of ``x``. ``settle`` gives ``receive`` its importances."""
        if not (self._has_backward and paddle.is_grad_enabled()):
            receive(None)
            return x
        if x.stop_gradient:
            x = x.detach()
            x.stop_gradient = False
        self._watched.append((x.clone(), receive))
        return self._watched[-1][0].clone()  # The model may change its own in place.

    def settle(self, output: Any) -> None:
        watched, self._watched = self._watched, []
        gradients = self._gradients(output, [x for x, _ in watched]) if watched else []
        for (_, receive), gradient in zip(watched, gradients):
            receive(None if gradient is None else _relative_squares(gradient))

    def _gradients(self, output: Any, inputs: list[Tensor]) -> list[Tensor | None]:
        outputs = [y for y in tensors_in(output).values() if not y.stop_gradient and y.size]
        directions = [
            paddle.to_tensor(self._direction(as_array(y)), place=y.place).astype(y.dtype)
            for y in outputs
        ]
        try:
            if outputs:
                return list(paddle.grad(outputs, inputs, directions, allow_unused=True))
        except Exception as error:
            self._has_backward = False
            warnings.warn(
                "calibrate chooses ranges as method='mse' does, since the model has no backward "
                f"pass in eval mode: {str(error).strip().splitlines()[-1:]}",
                stacklevel=5,
            )
        return [None] * len(inputs)

    def _direction(self, y: ndarray) -> ndarray:
        """Each output counts alike, whatever its size and units."""
        usable = np.isfinite(y)
        size = np.linalg.norm(y[usable].astype(np.float64)) or 1.0
        return np.asarray(self._random.standard_normal(y.shape) * usable / size, np.float32)


def _relative_squares(gradient: Tensor) -> Tensor | None:
    gradient = gradient.astype("float32")
    largest = gradient.abs().max().item()
    if not 0 < largest < np.inf or gradient.isnan().any():
        return None
    squares = (gradient / largest).square()
    return squares / squares.mean() + _LEAST
