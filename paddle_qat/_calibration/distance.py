"""How far a model is from its float self, on a few pieces."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection

import numpy as np
import paddle
from numpy import ndarray
from paddle import nn

from .._paddle.ranks import gather_objects, replica_groups
from .._paddle.snapshot import eager, temporary_eval
from .._paddle.structure import Path, as_array, is_float_tensor
from .._runtime.modes import disabled, sites_of
from .._runtime.site import Site
from ..quantizers import DSQ, Quantizer
from ..quantizers._quantizer import WarnOnce
from .batches import Arguments
from .scores import Scores

_MOST_VALUES = 1 << 20
"""Of a larger score, an even sample is compared."""
_VOCABULARY = 1000
"""So many scores in a row go to a softmax, which ignores what is added to all of them."""


class FloatDistance:
    def __init__(
        self,
        model: nn.Layer,
        scores: Scores | None,
        calls: list[Arguments],
        in_training: Collection[nn.Layer] = (),
    ) -> None:
        self._model, self._scores, self._calls = model, scores, calls
        self._in_training = in_training
        with disabled(model):
            self._in_float = self._run(())

    def distance(self, without: Collection[Site] = ()) -> float:
        """The root mean square error of the scores, over their spread, with those sites off."""
        own: dict[Path, ndarray] = defaultdict(lambda: np.zeros(4))
        for found, wanted in zip(self._run(without), self._in_float):
            for path, y in wanted.items():
                if path in found and found[path].shape == y.shape:  # A detector's boxes may not.
                    usable = np.isfinite(y)  # Masked logits are minus infinity.
                    got, y = (each[usable].astype(np.float64) for each in (found[path], y))
                    own[path] += y.size, y.sum(), y @ y, np.square(got - y).sum()
        sums: dict[Path, ndarray] = defaultdict(lambda: np.zeros(4))
        for path, rows in (
            x for rank in gather_objects(dict(own), replica_groups()) for x in rank.items()
        ):
            sums[path] += rows
        ratios = [
            # One number, or many that are all alike, have no spread to speak of.
            error / (squares - total**2 / count * (0.99 if count > 2 else 0))
            for count, total, squares, error in sums.values()
            if squares > 0
        ]
        mean = float(np.mean(ratios)) if ratios else 0.0
        return math.inf if math.isnan(mean) else math.sqrt(mean)

    def _run(self, without: Collection[Site]) -> list[dict[Path, ndarray]]:
        model, scores, silenced = self._model, self._scores, WarnOnce()
        silenced.given = True  # ``calibrate`` names the ranges that it did not find.
        if scores is None:
            return []
        with temporary_eval(model), eager(), paddle.no_grad():
            for layer in self._in_training:
                layer.training = True
            for site in without:
                site.enabled = False
            for plugin in (part for site in sites_of(model) for part in site.sublayers()):
                if isinstance(plugin, (Quantizer, DSQ)):
                    plugin.notice = silenced
            return [
                {
                    path: _compared(as_array(y))
                    for path, y in scores.run(model, index, call).items()
                    if is_float_tensor(y) and path not in scores.flattened
                }
                for index, call in enumerate(self._calls)
            ]

    def culprits(self, suspects: list[Site], without: list[Site], least: float) -> list[Site]:
        """Those of ``suspects`` that each alone give a distance of ``least``, the worst first.

        It halves the groups that do, so its passes grow with the logarithm of their number.
        """
        found, groups, everything = {}, [suspects] if suspects else [], {*suspects, *without}
        while groups:
            group = groups.pop()
            harm = math.inf
            if group is not suspects or len(group) == 1:
                harm = self.distance(everything - set(group))
            if harm >= least and len(group) == 1:
                found[group[0]] = harm
            elif harm >= least:
                groups += group[: len(group) // 2], group[len(group) // 2 :]
        return sorted(found, key=found.__getitem__, reverse=True)


def _compared(scores: ndarray) -> ndarray:
    if scores.ndim in (2, 3) and scores.shape[-1] >= _VOCABULARY:
        is_finite = np.isfinite(scores)
        totals = np.where(is_finite, scores, 0).sum(-1, np.float32, keepdims=True)
        scores = scores - totals / np.maximum(is_finite.sum(-1, np.float32, keepdims=True), 1)
    return scores.ravel()[:: scores.size // _MOST_VALUES * 2 + 1].copy()
