"""Noticing an optimizer that lacks the parameters which ``quantize`` added."""

from __future__ import annotations

import gc
import warnings

from paddle import Tensor
from paddle.optimizer import Optimizer

from .._paddle.attributes import get_own
from .._paddle.compiling import is_tracing

_PASSES_TO_WAIT = 2


class OptimizerWatch:
    """It looks once training is under way: at first, only the float model's optimizer may exist."""

    def __init__(self, weights: list[Tensor], added: list[Tensor]) -> None:
        self._weights, self._added = weights, added
        self._passes = 0

    def look(self) -> None:
        if not self._added or is_tracing() or all(w.grad is None for w in self._weights):
            return
        self._passes += 1
        if self._passes < _PASSES_TO_WAIT:
            return
        weights, added, trained = self._weights, self._added, _in_any_optimizer()
        self._weights, self._added = [], []
        added = [parameter for parameter in added if not parameter.stop_gradient]
        if (
            added
            and trained.isdisjoint(map(id, added))
            and not trained.isdisjoint(map(id, weights))
        ):
            warnings.warn(
                "The optimizer trains the weights but not the learned ranges and plug-ins. "
                "Make it after paddle_qat.quantize, from model.parameters().",
                stacklevel=2,
            )


def has_stepped(parameters: list[Tensor]) -> bool:
    """Whether an optimizer of any of them has. It notes its learning rate in its first step."""
    return not _in_any_optimizer("_learning_rate_map").isdisjoint(map(id, parameters))


def _in_any_optimizer(having: str = "_parameter_list") -> set[int]:
    classes = [Optimizer]
    for cls in classes:
        classes += cls.__subclasses__()
    optimizers = (each for each in gc.get_referrers(*classes) if type(each) in classes)
    listed = (x for each in optimizers if get_own(each, having) for x in each._parameter_list or ())
    return {
        id(p) for entry in listed for p in (entry["params"] if isinstance(entry, dict) else [entry])
    }
