"""How much the model's scores move with any value inside it.

A backward pass from a random projection of the scores gives each value a gradient. Its square,
times that of the value's rounding error, is what that error is expected to add to the square of the
model's distance from float. That is its *harm*, and all of calibration's choices go by it.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from numpy import ndarray
from paddle import Tensor, nn

from .._checks import gist
from .._paddle.autograd import frozen, interruptible
from .._paddle.layers import with_backward
from .._paddle.ranks import gather_objects, replica_groups
from .._paddle.structure import Path, as_array
from .._runtime.padding import real_positions
from .distance import FloatDistance
from .pieces import Piece, within
from .progress import progress

_COST, _LARGEST_PIECE = 8e7, 6e7
"""A piece that cannot be cut, and costs more, gets no backward pass."""
_MOST_PASSES, _MOST_OVER_MEDIAN = 64, 4


class EqualSay:
    """Gives each backward pass the same say, since one unstable example can outweigh all others."""

    def __init__(self) -> None:
        self.sizes: list[float] = []

    def share_of(self, squares: ndarray) -> float:
        """What to multiply the squared gradients of one pass by, before they are summed."""
        size = float(squares.sum(dtype=np.float64))
        self.sizes += [size] if 0 < size < math.inf else []
        return 1 / size if 0 < size < math.inf else 0.0

    def merge(self, groups: list[Any]) -> None:
        self.sizes = [size for rank in gather_objects(self.sizes, groups) for size in rank]

    @property
    def unit(self) -> float:
        """What to multiply that sum by."""
        sizes = np.array(self.sizes or [0.0])
        return float(np.minimum(sizes, _MOST_OVER_MEDIAN * np.median(sizes)).mean())


class Gradients:
    def __init__(self, model: nn.Layer, distance: FloatDistance) -> None:
        self._model, self._distance = model, distance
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

    def run(self, pieces: list[Piece]) -> int:
        """Returns on how many pieces, on all ranks together. Use it in eval mode."""
        usable = [x for x in pieces if x.cost <= _LARGEST_PIECE][:_MOST_PASSES]
        calls, done = within(usable, _COST), 0
        recurrent = [x for x in self._model.sublayers(True) if isinstance(x, nn.layer.rnn.RNNBase)]
        # Their backward fails unless it is asked for the gradients of their weights too.
        needed = {id(p): p for x in recurrent for p in x.parameters() if not p.stop_gradient}
        weights = [p for p in self._model.parameters() if id(p) not in needed]
        for index, call in enumerate(progress(calls, "weigh errors")):
            # Paddle would compute the weights' gradients, though nothing asks for them.
            with with_backward(self._model), frozen(weights):
                found = self._distance.scores.run(self._model, index, call)
            leaves, self._leaves = [*self._leaves, *needed.values()], []
            if not self._backward(found, leaves):
                break
            done += 1
        return sum(gather_objects(done, replica_groups()))

    def _backward(self, found: dict[Path, Tensor], leaves: list[Tensor]) -> bool:
        scores = {at: y for at, y in found.items() if not y.stop_gradient and 0 not in y.shape}
        scores = {at: y for at, y in scores.items() if at not in self._distance.scores.flattened}
        directions = [self._direction(at, y, len(scores)) for at, y in scores.items()]
        try:
            if scores and leaves:
                with interruptible():
                    paddle.grad([*scores.values()], leaves, directions, allow_unused=True)
        except Exception as error:
            warnings.warn(
                "calibrate chooses ranges as method='mse' does, since the model has no backward "
                f"pass in eval mode: {gist(error)}",
                stacklevel=6,
            )
            return False
        return bool(scores)

    def _direction(self, path: Path, y: Tensor, count: int) -> Tensor:
        """Each score counts alike, whatever its size and units."""
        values = as_array(y)
        usable = np.isfinite(values) & real_positions(self._model, y)
        spread = self._distance.spreads.get(path) or values[usable].std(dtype=np.float64) or 1.0
        direction = self._random.standard_normal(values.shape, np.float32) * usable
        direction = direction / (spread * math.sqrt(values.size * count))
        return paddle.to_tensor(np.asarray(direction, np.float32), place=y.place).astype(y.dtype)
