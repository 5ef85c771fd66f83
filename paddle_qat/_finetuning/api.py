"""``finetune``: its arguments, its order of work, and its result."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from paddle import nn

from .._calibration.adapting import drifted_layers, settle
from .._calibration.held_statistics import hold_statistics
from .._calibration.sample import Sample
from .._checks import add_context, check_integer, check_number
from .._config.rules import Rule
from .._paddle.attributes import get_own
from .._paddle.ranks import gather_objects, replica_groups
from .._paddle.snapshot import eager, evaluating, temporary_eval
from .._planning.scope import named_layers
from .._report.sensitivity import Metric, value_of
from .._runtime.modes import disabled, is_large, require_quantized
from .._runtime.originals import keep_originals, with_originals
from .budget import Promotion, origin_of, requantize
from .recovery import Recovery, state_of

_STEPS_PER_BATCH, _FEWEST_STEPS, _MOST_STEPS = 3, 60, 500
_LARGEST_STEP, _LARGEST_STEP_OF_LARGE_MODEL = 3e7, 2e7
"""A batch that costs more is cut, so that backward takes a bounded amount of memory."""
_MOST_ROUNDS = 4
_WITHIN_REACH = 2.0
"""Steps are tried before more bits if the drop is at most so many times the budget."""


@dataclass(frozen=True)
class FinetuneResult:
    """What ``finetune`` did."""

    error: float
    """The distance from float on the batches that were held out, over what it was before."""
    rules: list[Rule]
    """With these, and its other arguments as before, ``quantize`` builds this model again."""
    added_rules: list[Rule]
    """Those of them that the budget called for."""
    metric_float: float | None = None
    metric_before: float | None = None
    metric_after: float | None = None
    budget_met: bool | None = None

    def __str__(self) -> str:
        lines = [f"distance from float on held-out batches: {self.error:.3f} of what it was"]
        if self.error == 1:
            lines = ["nothing came nearer to float on the held-out batches, so the weights stay"]
        if self.metric_float is not None:
            lines.append(
                f"metric: {self.metric_float:.4g} in float, {self.metric_before:.4g} before, "
                f"{self.metric_after:.4g} after"
            )
        if self.budget_met is not None:
            lines.append(f"the budget is {'met' if self.budget_met else 'NOT met'}")
        if self.added_rules:
            lines += ["to load its checkpoint, quantize with", "rules=["]
            lines += [*(f"    {rule!r}," for rule in self.rules), "]"]
        return "\n".join(lines)


def finetune(
    model: nn.Layer,
    batches: Iterable[Any],
    *,
    steps: int | None = None,
    metric: Metric | None = None,
    max_drop: float | None = None,
) -> FinetuneResult:
    """Train a quantized model in place towards its own float self, without labels.

    It calibrates if need be, solves for each layer's weights in turn, and then takes gradient
    steps. A tenth of the batches is held out, and the state that is best on them is kept.
    An error leaves the model as it was, and Ctrl-C at its best state so far.

    Args:
        batches: As for ``calibrate``. They are read once, into a temporary file.
        steps: Gradient steps, of one batch each. By default three for each batch, or one in a
            large model, from 60 to 500.
        metric: A function of the model that gives one number, higher if better.
        max_drop: How far below float the metric may end, in its own units. Until that holds, the
            most harmful layers go to 8 bits, and then to float.

    Examples:
        >>> images = paddle.rand([256, 1, 28, 28])
        >>> model = paddle_qat.quantize(paddle.vision.models.LeNet(), images, weight_bits=4)
        >>> finetune(model, images.split(8), steps=5).error < 1
        True
    """
    require_quantized(model, "finetune")
    model = model._layers if isinstance(model, paddle.DataParallel) else model
    if steps is not None:
        steps = check_integer("steps", steps, "None, or a number of steps from 0 up", 0)
    if metric is not None and not callable(metric):
        raise TypeError(f"metric must be a function of the model, got {metric!r}.")
    if max_drop is not None:
        max_drop = check_number("max_drop", max_drop, "None, or a number from 0 up", 0)
        if metric is None:
            raise ValueError("max_drop needs a metric: a function of the model, higher if better.")
        origin_of(model)
    run, as_it_was = _Run(model, metric, max_drop), state_of(model)
    known = set(model.sublayers(include_self=True))
    try:
        with eager(), evaluating(model):
            settle(model, drifted_layers(model))
            largest = _LARGEST_STEP_OF_LARGE_MODEL if is_large(model) else _LARGEST_STEP
            result = run.finetune(Sample(model, batches, piece_cost=largest), steps)
    except BaseException as error:
        keeps_best = isinstance(error, KeyboardInterrupt) and run.has_improved
        if not keeps_best:
            as_it_was.restore()
        state = "at its best state so far" if keeps_best else "as it was"
        if isinstance(error, KeyboardInterrupt):
            rules = f" Its rules are {_rules_of(model)}." if max_drop is not None else ""
            error.args = (f"finetune was interrupted. The model is {state}.{rules}",)
        else:
            add_context(error, f"finetune left the model {state}.")
        raise
    finally:
        for layer in set(model.sublayers()) - known:
            layer.training = model.training
    if result.budget_met is False:
        warnings.warn(
            f"finetune did not meet max_drop={max_drop}: the metric is {result.metric_after:.4g}, "
            f"and {result.metric_float:.4g} in float. Give it more batches, or allow more.",
            stacklevel=2,
        )
    return result


def _values(layer: nn.Layer) -> dict[str, paddle.Tensor]:
    return {key: p.detach() for key, p in layer._parameters.items() if p is not None}


def _rules_of(model: nn.Layer) -> list[Rule]:
    request = getattr(get_own(model, "_origin"), "request", None)
    return [] if request is None else list(request.rules)


class _Run:
    def __init__(self, model: nn.Layer, metric: Metric | None, max_drop: float | None) -> None:
        self._model, self._metric, self._max_drop = model, metric, max_drop
        self.has_improved = False

    def finetune(self, sample: Sample, steps: int | None) -> FinetuneResult:
        if any(gather_objects(sample.fitting == sample.held_out, replica_groups())):
            raise ValueError(
                "finetune needs two batches, or two examples: one is held out. Give it more data."
            )
        if steps is None:
            count = max(gather_objects(len(sample.fitting), replica_groups()))
            passes = 1 if is_large(self._model) else _STEPS_PER_BATCH
            steps = min(max(passes * count, _FEWEST_STEPS), _MOST_STEPS)
        given_rules = len(_rules_of(self._model))
        with disabled(self._model), with_originals(self._model):
            self._in_float = self._score("in float")
        recovery = Recovery(self._model, sample)
        before = self._score("before finetune")
        try:
            after = self._recover(recovery, steps)
            hold_statistics(self._model)
        except KeyboardInterrupt:
            recovery.restore_best()
            hold_statistics(self._model)
            self.has_improved = recovery.error < 1
            raise
        finally:
            own, floats = named_layers(self._model), named_layers(recovery.original)
            keep_originals({own[name]: _values(floats[name]) for name in own if name in floats})
        rules = _rules_of(self._model)
        found = recovery.error, rules, rules[given_rules:]
        if self._metric is None:
            return FinetuneResult(*found)
        is_met = None if self._max_drop is None else self._is_within(after)
        return FinetuneResult(*found, self._in_float, before, after, is_met)

    def _score(self, when: str = "while layers are being chosen") -> float:
        if self._metric is None:
            return 0.0
        with temporary_eval(self._model), paddle.no_grad():
            own = value_of(self._metric, self._model)
        value = float(np.mean(gather_objects(own, replica_groups())))
        if not math.isfinite(value):
            raise ValueError(f"metric(model) is {value} {when}. Return a finite number.")
        return value

    def _is_within(self, score: float, slack: float = 1.0) -> bool:
        # A drop of just the budget must not miss it by the subtraction's rounding.
        allowed = math.inf if self._max_drop is None else self._max_drop * slack
        return self._in_float - score <= allowed + 1e-9 * abs(self._in_float)

    def _recover(self, recovery: Recovery, steps: int) -> float:
        """Returns the metric of the state that the model is left in."""
        for rounds_left in reversed(range(_MOST_ROUNDS)):
            recovery.refit()
            if self._max_drop is None:
                break
            fitted, fitted_score = state_of(self._model), self._score()
            if self._is_within(fitted_score, _WITHIN_REACH) or not rounds_left:
                recovery.descend(steps)
                if self._is_within(score := self._score("after finetune")):
                    return score
                if self._is_within(fitted_score):  # The metric and the distance disagree.
                    fitted.restore()
                    recovery.forget_best()
                    recovery.keep_if_better()
                    steps = 0
                    break
                if not rounds_left:
                    return score
                fitted.restore()
            rules = Promotion(recovery).rules(lambda: self._is_within(self._score()))
            if not rules:
                break
            requantize(self._model, rules, recovery.sample.example)
            self._model.eval()
            recovery.forget_best()
        recovery.descend(steps)
        return self._score("after finetune")
