"""What a judge is, and the judges of answers without a place in the picture."""

from __future__ import annotations

import math
from collections import Counter
from typing import Any

import numpy as np
from numpy import ndarray

from .._checks import first_few
from .._pictures.config import Meaning

_SURE = 0.95
_MOST_VALUES = 1 << 15


class Judge:
    """Agreement is the sum of each example's ``kept`` over the sum of its ``total``."""

    task: str
    measure: str
    """What the agreement is a share of."""
    nothing = "nothing"
    """What float has found where the total is zero."""
    is_count = True
    """Whether the total counts things that are either kept or lost."""
    draws_on_original = False

    def __init__(self, meaning: Meaning, index: int = 0) -> None:
        self.meaning, self.index = meaning, index

    def read(self, outputs: list[ndarray]) -> Any:
        """The answer, which is small enough to keep."""
        raise NotImplementedError

    def compare(self, wanted: Any, given: Any) -> dict[str, float]:
        raise NotImplementedError

    def details(self, sums: dict[str, float]) -> dict[str, float]:
        return {}

    def caption(self, answer: Any) -> str:
        return ""

    def draw(self, canvas: ndarray, answer: Any, other: Any, factor: float) -> ndarray:
        """``canvas`` is the picture, scaled by ``factor``. ``other`` is the answer beside it."""
        return canvas

    def label(self, index: int) -> str:
        labels = self.meaning.labels
        return labels[index] if 0 <= index < len(labels) else f"class {index}"


class Classes(Judge):
    task, measure = "class", "the same class"

    def read(self, outputs: list[ndarray]) -> ndarray:
        y = outputs[self.index]
        if y.dtype.kind != "f":  # The model has chosen. Of a top-k, the first counts.
            return y.reshape(len(y), -1)[:, 0]
        return (y.argmax(-1) if y.shape[-1] > 1 else y > 0.5).ravel().astype(int)

    def compare(self, wanted: ndarray, given: ndarray) -> dict[str, float]:
        kept = (wanted == given).sum() if wanted.shape == given.shape else 0
        return {"kept": int(kept), "total": wanted.size}

    def caption(self, answer: ndarray) -> str:
        return first_few(map(self.label, answer))


class Labels(Judge):
    task, measure, nothing = "labels", "the same labels", "no label"

    def read(self, outputs: list[ndarray]) -> set[int]:
        return set(np.flatnonzero(outputs[self.index] >= self.meaning.threshold).tolist())

    def compare(self, wanted: set[int], given: set[int]) -> dict[str, float]:
        return {"kept": len(wanted & given), "total": (len(wanted) + len(given)) / 2}

    def caption(self, answer: set[int]) -> str:
        return first_few(map(self.label, sorted(answer)), most=12)


class Text(Judge):
    """Lines are compared whole and without spaces, as PaddleOCR scores them."""

    task, measure, nothing = "text", "the same text", "no text"

    def read(self, outputs: list[ndarray]) -> list[tuple[str, float]]:
        return [self._decoded(scores) for scores in outputs[self.index]]

    def _decoded(self, scores: ndarray) -> tuple[str, float]:
        """CTC's class 0 is the blank, and the class behind the last character is the space."""
        best, characters = scores.argmax(-1), ("", *self.meaning.labels, " ")
        columns = np.flatnonzero((best != 0) & (np.diff(best, prepend=0) != 0))
        is_known = len(characters) > 2
        text = "".join(characters[x] if is_known else f"[{x}]" for x in best[columns])
        return text, float(scores[columns, best[columns]].mean()) if text else 0.0

    def compare(self, wanted: Any, given: Any) -> dict[str, float]:
        counts: Counter[str] = Counter()
        for (text, score), (other, _) in zip(wanted, given):
            if text.strip() or other.strip():
                is_same, is_sure = text.replace(" ", "") == other.replace(" ", ""), score > _SURE
                counts.update(kept=is_same, total=1, sure=is_sure, sure_kept=is_sure and is_same)
        return dict(counts)

    def details(self, sums: dict[str, float]) -> dict[str, float]:
        return {"sure_lines_kept": sums["sure_kept"] / sums["sure"]} if sums["sure"] else {}

    def caption(self, answer: Any) -> str:
        return " / ".join(text for text, _ in answer)


class Values(Judge):
    task, measure, is_count = "values", "the outputs, as 100% less their relative error", False

    def read(self, outputs: list[ndarray]) -> list[ndarray]:
        floats = [y.ravel() for y in outputs if y.dtype.kind == "f"] or [y.ravel() for y in outputs]
        return [_sample(y).astype(np.float32) for y in floats]

    def compare(self, wanted: list[ndarray], given: list[ndarray]) -> dict[str, float]:
        return {"kept": 1 - max(map(_relative_error, wanted, given)), "total": 1}

    def details(self, sums: dict[str, float]) -> dict[str, float]:
        return {"error_db": 20 * math.log10(max(1 - sums["kept"] / sums["total"], 1e-7))}

    def caption(self, answer: list[ndarray]) -> str:
        return ", ".join(f"{value:.3g}" for value in answer[0][:6]) + ", ..." * (answer[0].size > 6)


def _sample(values: ndarray) -> ndarray:
    """The same places of each output of that size."""
    is_large = values.size > _MOST_VALUES
    return np.random.default_rng(0).choice(values, _MOST_VALUES) if is_large else values


def _relative_error(wanted: ndarray, given: ndarray) -> float:
    """From 0 to 1. A few values have no spread to speak of, so their size stands in."""
    if np.array_equal(wanted, given, equal_nan=True):
        return 0.0
    if wanted.shape != given.shape or not np.isfinite(given[(real := np.isfinite(wanted))]).all():
        return 1.0
    wanted, given = wanted[real].astype(float), given[real].astype(float)
    spread = np.linalg.norm(wanted - (wanted.mean() if wanted.size > 8 else 0))
    return min(float(np.linalg.norm(given - wanted) / spread), 1.0) if spread else 1.0
