"""Whether a written file computes what the model does.

Two correct programs round a few borderline values differently, and in a deep network each such
step sets off more. So where the outputs differ, the comparison is made again site by site, with
the model continuing from the file's values. That tells rounding from a fault, and finds the layer.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from numpy import ndarray
from paddle import Tensor, nn

from .._paddle.snapshot import borrowed
from .._paddle.structure import as_array
from .._runtime.modes import disabled, sites_of
from .._runtime.site import Site
from .choices import operands_through
from .formats import Format, Probes
from .lowering import Probe

# The share of a tensor's largest value that sums in another order may be off by.
_TOLERANCE = 1e-3
_HALF_PRECISION_TOLERANCE = 2e-2

_STRAY_ROWS = 0.1
# Two roundings that are independent differ by 1.4 times the error of each.
_DEPLOYED_SLACK = 2.0
_DEPLOYED_TOLERANCE = 0.01

Run = Callable[[], list[ndarray]]


class ExportMismatchError(RuntimeError):
    """The written file does not compute the model's function."""

    def __init__(self, detail: str) -> None:
        super().__init__(
            f"The exported file does not match the model: {detail}. Nothing was written. Look "
            "there for Python code whose path depends on a tensor's values or sizes, an in-place "
            "op whose result is not used, randomness, or a wrong integer_grid."
        )


def _largest(x: ndarray) -> float:
    return float(np.abs(x[np.isfinite(x)].astype(np.float64)).max(initial=0))


def difference(actual: list[ndarray], expected: list[ndarray]) -> tuple[float, float]:
    """The largest difference, and the largest one relative to its output's largest value."""
    shapes = [[y.shape for y in outputs] for outputs in (actual, expected)]
    if shapes[0] != shapes[1]:
        raise ExportMismatchError(f"its outputs have shapes {shapes[0]}, not {shapes[1]}")
    gaps = []
    for got, wanted in zip(actual, expected):
        got, wanted = got.astype(np.float64), wanted.astype(np.float64)
        # Integers have no NaN, so where the model has one there is nothing to compare.
        differs = (got != wanted) & ~np.isnan(wanted)
        gap = float(
            np.nan_to_num(np.abs(got[differs] - wanted[differs]), nan=np.inf).max(initial=0)
        )
        gaps.append((gap, gap / max(_largest(wanted), 1e-30)))
    return max(gap for gap, _ in gaps), max(relative for _, relative in gaps)


def check(
    model: nn.Layer,
    run_model: Run,
    written: Format,
    probes: Probes,
    feeds: list[ndarray],
    chooses: bool,
) -> tuple[float, float]:
    """The differences between file and model. Raises unless rounding explains them.

    ``chooses`` says that the model picks rows by their scores, as a detector does. Rounding may
    then change their order, and which of the last few make the cut.
    """
    expected, actual = run_model(), written.run(feeds)
    if all(y.size and np.isnan(y.astype(np.float64)).all() for y in expected):
        raise ValueError(
            "The model gives only NaN on the inputs of the check, so the export cannot be "
            "checked. Look for NaN in its weights, or pass real inputs as inputs=."
        )
    is_half = any(y.dtype == np.float16 for y in (*feeds, *expected))
    tolerance = _HALF_PRECISION_TOLERANCE if is_half else _TOLERANCE
    is_aligned = not chooses or [y.shape for y in actual] == [y.shape for y in expected]
    if is_aligned and (gaps := difference(actual, expected))[1] <= tolerance:
        return gaps
    if chooses:
        gaps = difference(*_paired(actual, expected))

    outputs, results = written.run_probed(feeds, probes) if probes else (actual, {})
    with borrowed(model):
        follower = _Follower(results, tolerance)
        for site in sites_of(model):
            site.register_forward_post_hook(follower.follow)
        with operands_through(follower.follow_choice):
            followed = run_model()
    if chooses:
        _check_rows(outputs, followed, tolerance)
        return gaps
    if not _agree(outputs, followed, tolerance):
        gap, relative = difference(outputs, followed)
        after = f" after {follower.last.info}" if follower.last else ""
        raise ExportMismatchError(
            f"its outputs are off by {gap:.3g} ({relative:.1%} of the largest){after}"
        )
    if not _agree(actual, outputs, tolerance):  # Extra outputs can change what a runtime fuses.
        with disabled(model):
            noise = difference(run_model(), expected)[1]
        if gaps[1] > noise:
            raise ExportMismatchError(f"its outputs are off by {gaps[1]:.1%} of the largest")
    return gaps


def check_deployed(
    model: nn.Layer, run_model: Run, written: Format, feeds: list[ndarray], chooses: bool
) -> tuple[float, float] | None:
    """The differences of the target's own kernels, if ``check`` has only simulated those.

    They cannot be followed site by site, since extra outputs change what a runtime fuses. So the
    measure is what quantizing does to the outputs.
    """
    deployed = written.run_deployed(feeds)
    if deployed is None:
        return None
    expected = run_model()
    with disabled(model):
        unquantized = run_model()
    pairs = [_paired(y, expected) if chooses else (y, expected) for y in (deployed, unquantized)]
    gaps = difference(*pairs[0])
    gap, noise = (_relative_norm(*pair) for pair in pairs)
    if gap > _DEPLOYED_TOLERANCE + _DEPLOYED_SLACK * noise:
        written.caution = (
            f"On this processor {written.runtime} is {gap:.1%} off the model, while quantizing "
            f"moves the outputs by {noise:.1%}. Measure the file's own accuracy before you ship it."
        )
    return gaps


def _relative_norm(actual: list[ndarray], expected: list[ndarray]) -> float:
    pairs = [[np.nan_to_num(y.astype(np.float64)) for y in pair] for pair in zip(actual, expected)]
    return max(float(np.linalg.norm(a - b) / (np.linalg.norm(b) + 1e-30)) for a, b in pairs)


def _nearest_rows(rows: ndarray, among: ndarray) -> ndarray:
    """For each of ``rows``, the nearest of the others."""
    rows, others = (x.reshape(-1, x.shape[-1]).astype(np.float64) for x in (rows, among))
    if not len(others):
        return np.full_like(rows, np.inf)
    norms = np.square(others).sum(axis=1)
    parts = np.array_split(rows, 1 + len(rows) * len(others) // (1 << 24))
    return others[np.concatenate([(norms - 2 * part @ others.T).argmin(axis=1) for part in parts])]


def _paired(actual: list[ndarray], expected: list[ndarray]) -> tuple[list[ndarray], list[ndarray]]:
    """The outputs with each row of the file's beside the model's nearest."""
    if [y.ndim for y in actual] != [y.ndim for y in expected]:
        return actual, expected
    pairs = []
    for got, wanted in zip(actual, expected):
        if got.dtype.kind != "f" or (
            got.shape == wanted.shape and np.allclose(got, wanted, 1e-3, 1e-3)
        ):
            pairs.append((wanted, wanted))  # Counts and indices follow from the rows.
            continue
        got, wanted = (y.reshape(-1, 1) if y.ndim < 2 else y for y in (got, wanted))
        if got.shape[-1] != wanted.shape[-1]:
            return actual, expected
        pairs.append((got.reshape(-1, got.shape[-1]), _nearest_rows(got, wanted)))
    return [got for got, _ in pairs], [wanted for _, wanted in pairs]


def _check_rows(actual: list[ndarray], expected: list[ndarray], tolerance: float) -> None:
    for first, second in ((actual, expected), (expected, actual)):
        pairs = _paired(first, second)
        difference(*pairs)
        for rows, nearest in zip(*pairs):
            if rows.size and rows is not nearest:
                scale = np.abs(rows).max(axis=0, initial=0, where=np.isfinite(rows))
                strays = (np.abs(rows - nearest) > tolerance * scale + 1e-6).any(axis=1)
                if strays.mean() > _STRAY_ROWS:
                    raise ExportMismatchError(f"{strays.mean():.0%} of its rows have no match")


def _agree(actual: list[ndarray], expected: list[ndarray], tolerance: float) -> bool:
    difference(actual, expected)
    # Indices, such as an argmax, may differ where two scores are all but equal.
    return all(
        difference([got], [wanted])[1] <= tolerance
        if wanted.dtype.kind == "f"
        else np.count_nonzero(got != wanted) <= 0.01 * wanted.size
        for got, wanted in zip(actual, expected)
    )


class _Follower:
    def __init__(self, results: dict[Probe, ndarray], tolerance: float) -> None:
        self._results, self._tolerance = results, tolerance
        self._runs: Counter[Site] = Counter()
        self.last: Site | None = None

    def follow_choice(self, key: Probe, x: Tensor) -> Tensor:
        shipped = self._results.get(key)
        if shipped is None:
            return x
        if difference([shipped], [as_array(x)])[1] > self._tolerance:
            raise ExportMismatchError(f"they part before {key[0]}")
        return paddle.to_tensor(shipped, place=x.place).astype(x.dtype)

    def follow(self, site: Site, args: Any, y: Tensor) -> Tensor:
        shipped = self._results.get((site, self._runs[site]))
        self._runs[site] += 1
        if shipped is None:
            return y
        if list(shipped.shape) != list(y.shape):
            raise ExportMismatchError(f"{site.info} has shape {list(shipped.shape)}, not {y.shape}")
        # The file's value must be one that the site gives for an input very near the model's.
        x = args[0]
        slack = self._tolerance * _largest(as_array(x))
        near = np.stack(
            [as_array(v) for v in (y, site.forward(x - slack), site.forward(x + slack))]
        )
        margin = self._tolerance * _largest(near)
        wrong = (shipped < near.min(axis=0) - margin) | (shipped > near.max(axis=0) + margin)
        if wrong.any():
            raise ExportMismatchError(
                f"they part at {site.info}, in {wrong.mean():.2%} of its values"
            )
        self.last = site
        return paddle.to_tensor(shipped, place=y.place).astype(y.dtype)
