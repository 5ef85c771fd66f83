"""Running a model with some of its sites switched on, and leaving no trace of it."""

from __future__ import annotations

import math
import random
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import paddle
from numpy import ndarray
from paddle import Tensor, nn
from tqdm.auto import tqdm

from .._calibration.batches import Arguments, count_of
from .._calibration.distance import FloatDistance
from .._calibration.harm import harm_by_site
from .._calibration.sample import Sample
from .._calibration.scores import Scores
from .._paddle.attributes import get_own, set_own
from .._paddle.snapshot import Snapshot, eager, temporary_eval
from .._paddle.structure import Path, as_array
from .._runtime.modes import disabled, sites_of, without_range_warnings
from .._runtime.site import Site
from .inventory import Switch, precisions

PROGRESS_DELAY = 3.0


@contextmanager
def probe_mode(model: nn.Layer) -> Iterator[None]:
    """The model in eval mode and without gradients. What is set on its layers is undone."""
    plugins = [plugin for site in sites_of(model) for plugin in site.sublayers()]
    layers = model.sublayers(include_self=True)
    passes = [each for layer in layers for each in get_own(layer, "_forward_passes", ())]
    # ``temporary_eval`` leaves these out: what the passes have warned of, and the parameter that a
    # learned weight range sets when it is first evaluated.
    rest = Snapshot(passes, [p for plugin in plugins for p in plugin.parameters(False)])
    try:
        with temporary_eval(model), eager(), paddle.no_grad(), disabled(model):
            for forward_pass in passes:
                forward_pass.enabled = True
            without_range_warnings(model)  # The advice names them.
            yield
    finally:
        rest.restore()


def progress_bar(title: str, batches: Any, passes_per_batch: int, more: int = 0) -> tqdm:
    count = count_of(batches)
    total = None if count is None else count * passes_per_batch + more
    return tqdm(desc=title, total=total, unit="pass", leave=False, delay=PROGRESS_DELAY)


class Prober:
    """Runs a model that is in ``probe_mode``."""

    def __init__(self, model: nn.Layer) -> None:
        self.model = model
        reduced = (p for layer in model.sublayers(include_self=True) for p in precisions(layer))
        self.switches: list[Switch] = [*sites_of(model), *reduced]
        self._scores: Scores | None = None

    @contextmanager
    def trial(self, switches: Collection[Switch]) -> Iterator[None]:
        """Each trial draws the same random numbers, so that they do not count as harm."""
        chosen = set(switches)
        for switch in self.switches:
            set_own(switch, enabled=switch in chosen)
        states = paddle.get_rng_state(), np.random.get_state(), random.getstate()
        yield
        paddle.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])

    def run(self, index: int, call: Arguments, switches: Collection[Switch]) -> dict[Path, Tensor]:
        with self.trial(switches):
            self._scores = self._scores or Scores(self.model, call)
            return self._scores.run(self.model, index, call)

    def harms(self, sample: Sample, switches: Collection[Switch]) -> dict[Site, float]:
        """An estimate of each site's output error, for all of them from one backward pass."""
        with self.trial(switches):
            distance = FloatDistance(self.model, sample.held_out)
            harms = harm_by_site(self.model, sample.pieces, distance)
        return {site: harm * distance.spread_over_size**2 for site, harm in harms.items()}

    def outputs(
        self, index: int, call: Arguments, switches: Collection[Switch]
    ) -> dict[Path, ndarray]:
        return {path: as_array(y) for path, y in self.run(index, call, switches).items()}


class OutputError:
    """``sum((y - y_float)**2) / sum(y_float**2)``, averaged over the model's outputs.

    For an integer output it is the share of elements that changed.
    """

    def __init__(self) -> None:
        self._sums: dict[Path, ndarray] = defaultdict(lambda: np.zeros(2))

    def add(self, outputs: dict[Path, ndarray], reference: dict[Path, ndarray]) -> None:
        for path, expected in reference.items():
            self._sums[path] += _error_and_size(outputs.get(path), expected)

    @property
    def value(self) -> float:
        ratios = [error / size for error, size in self._sums.values() if size > 0]
        mean = float(np.mean(ratios)) if ratios else 0.0
        return math.inf if math.isnan(mean) else mean


def _error_and_size(actual: ndarray | None, expected: ndarray) -> tuple[float, float]:
    is_float = expected.dtype.kind == "f"
    usable = np.isfinite(expected)  # Masked logits are -inf.
    size = np.square(expected[usable], dtype="float64").sum() if is_float else expected.size
    if actual is None or actual.shape != expected.shape:  # A detector found other boxes.
        return size, size
    if not is_float:
        return np.sum(actual != expected), size
    return np.square(actual[usable].astype("float64") - expected[usable]).sum(), size


def check_comparable(reference: dict[Path, ndarray], index: int, fix: str = "") -> None:
    if not reference:
        raise ValueError(
            "The model returned no tensor, so there is no output to compare with float. Return a "
            f"tensor, or a tuple, list, dict or dataclass that holds one{fix}."
        )
    if any(np.isnan(y).any() for y in reference.values()):
        raise ValueError(
            f"The model's float output on batch {index} holds NaN, so the harm of quantizing "
            "cannot be measured. Check that batch and the weights for NaN and infinity."
        )


def after_each_call(layer: nn.Layer, hook: Callable[..., None]) -> list[Any]:
    """Call ``hook(layer, args, kwargs, output)``; Paddle 3.0 gives post-hooks no keywords."""
    keywords: list[dict[str, Any]] = []
    return [
        layer.register_forward_pre_hook(lambda _, a, kw: keywords.append(kw), with_kwargs=True),
        layer.register_forward_post_hook(lambda _, args, y: hook(layer, args, keywords.pop(), y)),
    ]
