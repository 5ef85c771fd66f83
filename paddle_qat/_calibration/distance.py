"""How far a model is from its float self, on a few pieces."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any

import numpy as np
import paddle
from numpy import ndarray
from paddle import nn

from .._paddle.ranks import gather_objects, replica_groups
from .._paddle.snapshot import eager, temporary_eval
from .._paddle.structure import Path, as_array, is_float_tensor
from .._runtime.modes import disabled, without_range_warnings
from .pieces import Piece
from .scores import Scores

_MOST_VALUES = 1 << 20
"""Of a larger score, an even sample is compared."""
_VOCABULARY = 1000
"""So many scores in a row go to a softmax, which ignores what is added to all of them."""


class FloatDistance:
    def __init__(
        self, model: nn.Layer, pieces: list[Piece], original: nn.Layer | None = None
    ) -> None:
        """``original`` is a copy with the float weights, if the model no longer has them."""
        self._model, self._calls = model, [(piece.number, piece.call) for piece in pieces]
        self.scores = (
            Scores(model, self._calls[0][1], pieces[0].number) if pieces else Scores(model, None)
        )
        original = model if original is None else original
        with disabled(original):
            self._in_float = self._run(original)
        own = defaultdict(list)
        for path, y in (item for each in self._in_float for item in each.items()):
            y = y[np.isfinite(y)].astype(np.float64)  # Masked logits are minus infinity.
            own[path].append((y.size, y.sum(), y @ y))
        sums = _summed(own)
        self.spreads = {
            # One number, or many that are all alike, have no spread to speak of.
            path: math.sqrt(squares / count - (total / count) ** 2 * (0.99 if count > 2 else 0))
            for path, (count, total, squares) in sums.items()
            if squares > 0
        }
        shares = [own / math.sqrt(sums[at][2] / sums[at][0]) for at, own in self.spreads.items()]
        self.spread_over_size = float(np.mean(shares or 1))

    def measure(self) -> float:
        """The root mean square error of the scores, over their spread."""
        own = defaultdict(list)
        for found, wanted in zip(self._run(self._model), self._in_float):
            for path, y in wanted.items():
                if path in found and found[path].shape == y.shape:  # A detector's boxes may not.
                    errors = (found[path] - y)[np.isfinite(y)].astype(np.float64)
                    own[path].append((errors.size, errors @ errors))
        ratios = [
            squares / count / self.spreads[path] ** 2
            for path, (count, squares) in _summed(own).items()
            if count and path in self.spreads and path not in self.scores.flattened
        ]
        mean = float(np.mean(ratios)) if ratios else 0.0
        return math.inf if math.isnan(mean) else math.sqrt(mean)

    def _run(self, model: nn.Layer) -> list[dict[Path, ndarray]]:
        with temporary_eval(model), eager(), paddle.no_grad():
            without_range_warnings(model)
            found = (self.scores.run(model, *numbered) for numbered in self._calls)
            return [
                {at: _compared(as_array(y)) for at, y in each.items() if is_float_tensor(y)}
                for each in found
            ]


def _summed(own: dict[Path, list[Any]]) -> dict[Path, ndarray]:
    """Over the pieces of all ranks."""
    rows: dict[Path, list[Any]] = defaultdict(list)
    for rank in gather_objects(dict(own), replica_groups()):
        for path, each in rank.items():
            rows[path] += each
    return {path: np.sum(each, axis=0) for path, each in rows.items()}


def _compared(scores: ndarray) -> ndarray:
    if scores.ndim in (2, 3) and scores.shape[-1] >= _VOCABULARY:
        is_finite = np.isfinite(scores)
        totals = np.where(is_finite, scores, 0).sum(-1, np.float32, keepdims=True)
        scores = scores - totals / np.maximum(is_finite.sum(-1, np.float32, keepdims=True), 1)
    return scores.ravel()[:: scores.size // _MOST_VALUES * 2 + 1].copy()
