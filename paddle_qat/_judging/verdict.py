"""Float's answers for some examples, and how far another runner's agree with them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from .._pictures.examples import LEVEL, PIXEL, Example, Feeds, is_picture_batch
from .judge import Judge, Values
from .running import Runner

ALLOWANCE = 0.01
"""How far below the floor a file may be."""


class Case(NamedTuple):
    example: Example
    wanted: Any
    given: Any
    kept: float
    total: float


@dataclass(frozen=True)
class Verdict:
    agreement: float
    margin: float
    """Half the width of the agreement's 95% interval."""
    details: dict[str, float]
    cases: list[Case]

    def worst(self, count: int) -> list[Case]:
        differing = (case for case in self.cases if case.kept < case.total)
        return sorted(differing, key=lambda case: case.kept - case.total)[:count]


def least_change(judge: Judge, feeds: Feeds, outputs: list[ndarray]) -> str:
    """A model that gives a picture moves it along, so a move would excuse a large error."""
    gives_picture = isinstance(judge, Values) and any(map(is_picture_batch, outputs))
    can_move = any(is_picture_batch(x) for x in feeds.values())
    return PIXEL if can_move and not gives_picture else LEVEL


class Reference:
    def __init__(
        self,
        judge: Judge,
        examples: Sequence[Example],
        in_float: Runner,
        change: str,
        advance: Callable[[], object] = lambda: None,
    ) -> None:
        """Float runs twice on each example. ``advance`` is called after any runner's each run."""
        self.judge, self.examples, self.change, self._advance = judge, examples, change, advance
        self._answers = list(self._answers_of(in_float))
        self.is_empty = not any(judge.compare(x, x).get("total") for x in self._answers)
        self.floor = self._verdict(self._answers_of(in_float, change))

    def verdict_on(self, runner: Runner) -> Verdict:
        return self._verdict(self._answers_of(runner))

    def is_met_by(self, verdict: Verdict) -> bool:
        return verdict.agreement >= self.floor.agreement - ALLOWANCE - 1e-9

    def _answers_of(self, runner: Runner, change: str | None = None) -> Iterator[Any]:
        for outputs in runner(example.feeds(change) for example in self.examples):
            yield self.judge.read(outputs)
            self._advance()

    def _verdict(self, answers: Iterator[Any]) -> Verdict:
        if self.is_empty:
            return Verdict(0.0, 1.0, {}, [])
        sums: dict[str, float] = defaultdict(float)
        cases = []
        for given, wanted, example in zip(answers, self._answers, self.examples):
            counts = self.judge.compare(wanted, given)
            for key, count in counts.items():
                sums[key] += float(count)
            cases.append(
                Case(example, wanted, given, counts.get("kept", 0), counts.get("total", 0))
            )
        kept, totals = np.array([case[-2:] for case in cases], float).T
        margin = margin_of(kept, totals, self.judge.is_count)
        return Verdict(sums["kept"] / sums["total"], margin, self.judge.details(sums), cases)


def margin_of(kept: ndarray, totals: ndarray, is_count: bool) -> float:
    """From the spread between examples, since the boxes of one picture fail together."""
    count, total = np.count_nonzero(totals), totals.sum()
    if count < 2:
        return 1.0
    residuals = kept - kept.sum() / total * totals
    error = math.sqrt((residuals**2).sum() * count / (count - 1)) / total
    # Within 4% of Student's t from three examples on.
    factor = 1.96 + 2.4 / (count - 1) + 4.5 / (count - 1) ** 2
    # Where none of n is lost, up to 3 in n may be.
    return min(max(factor * error, 3 / total if is_count else 0), 1.0)
