"""Calibrating, and doing more for as long as the file is too far below the floor."""

from __future__ import annotations

import os
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle import nn

from .._calibration.calibrate import calibrate
from .._checks import gist
from .._config.rules import Rule
from .._config.targets import TARGETS
from .._export.api import ExportResult, export
from .._finetuning.api import finetune
from .._judging.choice import choose_judge
from .._judging.running import file_runner, float_runner, model_runner
from .._judging.verdict import ALLOWANCE, Reference, Verdict, least_change
from .._loading.api import load_inference_model
from .._loading.files import find_program, name_of
from .._pictures.config import Meaning
from .._pictures.examples import Example, Feeds
from .._planning.quantize import quantize
from .progress import Progress
from .split import Split

_LARGEST_BATCH, _MOST_VALUES_IN_A_BATCH, _FEWEST_BATCHES = 8, 700_000, 20
_BATCHES_TO_RANK = 4
_PADDLES_FOLDER = os.path.dirname(paddle.__file__) + os.sep
_MOST_FLOAT_SHARE = 0.5
"""With more layers in float, a file has lost most of its reason to exist."""


@dataclass(frozen=True)
class Settings:
    target: str = "onnxruntime"
    weight_bits: int = 8
    activation_bits: int = 8
    task: str | None = None
    finetunes: bool | None = None
    """Always, never, or if it is needed. With ``False``, no layer is left float either."""
    metadata: dict[str, str] | None = None


@dataclass
class Attempt:
    """A file that was written."""

    is_tuned: bool
    float_layers: tuple[str, ...]
    result: ExportResult
    warnings: list[str] = field(default_factory=list)
    verdict: Verdict | None = None
    """On the examples for choosing."""

    @property
    def method(self) -> str:
        count = len(self.float_layers)
        left = f", with {count} layer{'s' * (count > 1)} left float" if count else ""
        return ("fine-tuned" if self.is_tuned else "calibrated") + left

    @property
    def agreement(self) -> float:
        return 0.0 if self.verdict is None else self.verdict.agreement


def file_name(program: Path, target: str) -> str:
    """The source's name, as ``export`` takes it."""
    return name_of(program) + ("" if TARGETS[target].opset is None else ".onnx")


class Stacked(Sequence):
    """Examples of one shape in small batches, which run faster and make steadier steps."""

    def __init__(self, examples: Sequence[Example], can_stack: bool) -> None:
        by_shape: dict[tuple[int, ...], list[Example]] = defaultdict(list)
        for example in examples:
            by_shape[next(iter(example.feeds().values())).shape].append(example)
        most = min(len(examples) // _FEWEST_BATCHES, _LARGEST_BATCH) if can_stack else 1
        groups = []
        for shape, alike in by_shape.items():
            size = max(min(_MOST_VALUES_IN_A_BATCH // int(np.prod(shape)), most), 1)
            groups += [alike[at : at + size] for at in range(0, len(alike), size)]
        self._groups = [groups[i] for i in np.random.default_rng(0).permutation(len(groups))]

    def __len__(self) -> int:
        return len(self._groups)

    def __getitem__(self, index: Any) -> Feeds:  # type: ignore[override]
        first, *others = (example.feeds() for example in self._groups[index])
        if not others:
            return first
        return {
            key: np.concatenate([x, *(each[key] for each in others)]) for key, x in first.items()
        }


class Route:
    """Of one model. Making it runs float on the examples to report on."""

    def __init__(
        self, source: Path, meaning: Meaning, split: Split, settings: Settings, progress: Progress
    ) -> None:
        self.program, self.split = find_program(source), split
        self.settings, self._progress = settings, progress
        self.model: Any = load_inference_model(source)
        self.attempts: list[Attempt] = []
        feeds, path = split.reporting[0].feeds(), split.reporting[0].path
        try:
            outputs = next(model_runner(self.model)([feeds]))
        except Exception as error:
            shapes = [list(x.shape) for x in feeds.values()]
            raise ValueError(
                f"The config does not fit the model, which fails on {path} as inputs of the "
                f"shapes {shapes} ({gist(error)}). Give the config that it was exported with."
            ) from None
        self._judge = choose_judge(meaning, settings.task, feeds, outputs)
        self._change = least_change(self._judge, feeds, outputs)
        self._in_float = float_runner(self.model, self.program, feeds, outputs)
        self.reporting = self._reference(split.reporting, "to report on")
        if self.reporting.is_empty:
            raise ValueError(
                f"The float model finds {self._judge.nothing} in the {len(split.reporting)} "
                "held-out pictures, so a file cannot be judged on them. Give pictures like those "
                "that the model will see, check its config, or pass --task values."
            )
        self.choosing: Reference | None = None

    def _reference(self, examples: Sequence[Example], purpose: str) -> Reference:
        self._progress.stage(f"Float on {len(examples)} pictures {purpose}", 2 * len(examples))
        return Reference(
            self._judge, examples, self._in_float, self._change, self._progress.advance
        )

    def run(self, scratch: Path) -> tuple[Attempt, Verdict]:
        """The best file, which lies under ``scratch``, and its verdict on unseen examples."""
        self.attempts, self._scratch = [], scratch
        (_, shape, _), *others = self.model.interface.inputs
        self._batches = Stacked(self.split.learning, not others and shape[:1] == (-1,))
        if self.settings.finetunes is False:
            best = self._attempt(is_tuned=False)
        else:
            for examples in filter(None, (self.split.choosing, self.split.learning)):
                self.choosing = self._reference(examples, "to choose on")
                if not self.choosing.is_empty:
                    break
            best = self._search()
        return best, self._verdict(best, self.reporting, "Judge the file")

    def _search(self) -> Attempt:
        best = self._attempt(is_tuned=bool(self.settings.finetunes))
        if self._is_enough(best):
            return best
        try:
            for attempt in self._remedies(best):
                best = self._better_of(best, attempt)
        except (ValueError, RuntimeError) as error:  # The files so far have passed their checks.
            best.warnings.append(f"The search for a closer file stopped early: {gist(error, 400)}")
        return best

    def _better_of(self, best: Attempt, later: Attempt) -> Attempt:
        if self._is_enough(best) or self._is_enough(later):
            return later if self._is_enough(later) else best
        # Layers in float cost speed, so they must bring more than chance does.
        price = ALLOWANCE if later.float_layers else 0
        return later if later.agreement > best.agreement + price else best

    def _remedies(self, first: Attempt) -> Iterator[Attempt]:
        """Each one that is enough leaves fewer layers float than those before it."""
        tuned = first
        if not first.is_tuned:
            yield (tuned := self._attempt(is_tuned=True))
            if self._is_enough(tuned):
                return
        names = self._by_harm()
        # Fine-tuning takes several times as long, so it is repeated only where it helped.
        is_tuned = tuned is first or tuned.agreement > first.agreement + ALLOWANCE
        too_few, enough, most = 0, None, int(len(names) * _MOST_FLOAT_SHARE)
        while too_few < most and (enough is None or enough - too_few > max(enough // 4, 1)):
            count = min(3 * too_few or 1, most) if enough is None else (too_few + enough) // 2
            yield (attempt := self._attempt(is_tuned, tuple(names[:count])))
            too_few, enough = (too_few, count) if self._is_enough(attempt) else (count, enough)

    def _is_enough(self, attempt: Attempt) -> bool:
        assert self.choosing is not None and attempt.verdict is not None
        return self.choosing.is_empty or self.choosing.is_met_by(attempt.verdict)

    def _by_harm(self) -> list[str]:
        from .._calibration.harm import layers_by_harm

        self._progress.stage("Rank the layers by harm")
        count = min(len(self._batches), _BATCHES_TO_RANK)
        return layers_by_harm(self._calibrated, [self._batches[i] for i in range(count)])

    def _attempt(self, is_tuned: bool, float_layers: tuple[str, ...] = ()) -> Attempt:
        settings, left = self.settings, f", {len(float_layers)} float" * bool(float_layers)
        paddle.seed(0)
        with warnings.catch_warnings(record=True) as caught:
            self._progress.stage(f"Place quantizers{left}")
            model = quantize(
                load_inference_model(self.program),
                self.split.learning[0].feeds(),
                target=settings.target,
                weight_bits=settings.weight_bits,
                activation_bits=settings.activation_bits,
                rules=[Rule(name, skip=True) for name in float_layers],
            )
            work = "Fine-tune" if is_tuned else "Calibrate"
            self._progress.stage(f"{work} on {len(self.split.learning)} pictures{left}")
            (finetune if is_tuned else calibrate)(model, self._batches)
            self._progress.stage(f"Write, check and time the file{left}")
            path = (
                self._scratch / str(len(self.attempts)) / file_name(self.program, settings.target)
            )
            result = export(model, path, metadata=settings.metadata)
        if not self.attempts:
            self._calibrated: nn.Layer = model
        own = (x for x in caught if not x.filename.startswith(_PADDLES_FOLDER))
        texts = list(dict.fromkeys(str(x.message) for x in own if x.category is UserWarning))
        self.attempts.append(attempt := Attempt(is_tuned, float_layers, result, texts))
        if self.choosing is not None:
            attempt.verdict = self._verdict(attempt, self.choosing, f"Try the file{left}")
            floor = self.choosing.floor.agreement
            self._progress.say(
                f"{attempt.method.capitalize()}: {attempt.agreement:.1%}, at a floor of {floor:.1%}"
            )
        return attempt

    def _verdict(self, attempt: Attempt, reference: Reference, title: str) -> Verdict:
        self._progress.stage(title, len(reference.examples))
        return reference.verdict_on(file_runner(attempt.result.files[0], self.settings.target))
