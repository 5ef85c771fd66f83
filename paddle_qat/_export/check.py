"""Whether a written file computes what the model does.

Two correct programs round a few borderline values differently, and in a deep network each such
step sets off more. So where the outputs differ, the comparison is made again site by site, with
the model continuing from the file's values. That tells rounding from a fault, and finds the layer.
"""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import paddle
from numpy import ndarray
from paddle import Tensor, nn

from .._checks import first_few, shown
from .._config.ops import SIGMOID_GRID
from .._paddle.overrides import original, override
from .._paddle.programs import depends_on_inputs, live_ops, operands, ops_behind, with_inner_ops
from .._paddle.snapshot import temporary_eval
from .._paddle.structure import as_array
from .._planning.target_checks import block_size
from .._runtime.modes import disabled, sites_of
from .._runtime.site import Site
from ..quantizers._layouts import Blocks
from .capture import MARKER_ATTRIBUTE, Captured, op_name
from .choices import operands_through
from .distances import error_over_spread, largest, paired
from .formats import Format, Probes, RuntimeFaultError
from .lowering import Probe
from .runners.isolated import RunnerError

# The share of a tensor's largest value that sums in another order may be off by.
_TOLERANCE = 1e-3
_LOOSE_TOLERANCE = 2e-2
"""For half precision, and for a kernel that rounds its own input, where no probe sees the ties."""

_STRAY_ROWS = 0.1
# Two roundings that are independent differ by 1.4 times the error of each.
_SLACK = 2.0
_DEPLOYED_TOLERANCE = 0.01
_MANY_VALUES, _MOST_NAMED = 64, 5
_ROUNDING_AT_A_SITE = 0.04
_SIGMOID_STEP = SIGMOID_GRID[0] / 4
"""The most that a sigmoid changes from one entry of its table to the next."""

# Runtimes compute these to within 1e-6, however near to zero the result is.
_APPROXIMATED = {f"pd_op.{name}" for name in ("erf", "gelu", "sigmoid", "softmax", "tanh")}
_APPROXIMATED_FLOOR = 1e-3

Run = Callable[[], list[ndarray]]


class Comparison(NamedTuple):
    difference: float
    relative_difference: float
    error: float
    quantization_error: float


class ExportMismatchError(RuntimeError):
    """The written file does not compute the model's function."""

    fix = (
        "Look there for Python code whose path depends on a tensor's values or sizes, an in-place "
        "op whose result is not used, randomness, or a wrong integer_grid."
    )

    def __init__(self, detail: str) -> None:
        super().__init__(detail)
        self.detail = detail

    def __str__(self) -> str:
        problem = f"The exported file does not match the model: {self.detail}."
        return f"{problem} Nothing was written. {self.fix}".strip()


def difference(
    actual: list[ndarray], expected: list[ndarray], floor: float = 1e-30
) -> tuple[float, float]:
    """The largest difference, and the largest one over its output's largest value or ``floor``."""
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
        gaps.append((gap, gap / max(largest(wanted), floor)))
    return max(gap for gap, _ in gaps), max(relative for _, relative in gaps)


class Checker:
    """Compares a written file with the model, on one set of inputs after another."""

    def __init__(
        self, model: nn.Layer, written: Format, captured: Captured, probes: Probes
    ) -> None:
        self._model, self._written, self._captured, self._probes = model, written, captured, probes
        ops = with_inner_ops(live_ops(captured.program, captured.outputs))
        op_names = {op.name() for op in ops}
        self._chooses = any("nms" in name or name == "pd_op.topk" for name in op_names)
        """Whether rows are picked by their scores, as in a detector. Rounding may then change
        their order, and which of the last few make the cut."""
        self._has_hidden_sites = has_sites_in_blocks(captured, probes)
        """The file gives no values from inside a branch or loop, so those cannot be followed."""
        self._floor = 1e-30 if op_names.isdisjoint(_APPROXIMATED) else _APPROXIMATED_FLOOR

    def compare(
        self, run_model: Run, feeds: list[ndarray], trained: list[ndarray] | None = None
    ) -> Comparison:
        """Raises unless rounding explains the difference.

        Where export has left sites float, ``trained`` are the outputs with those, for the figures.
        """
        expected = run_model()
        if all(y.size and np.isnan(y.astype(np.float64)).all() for y in expected):
            raise ValueError(
                "The model gives only NaN on the inputs of the check, so the export cannot be "
                "checked. Look for NaN in its weights, or pass real inputs as inputs=."
            )
        with disabled(self._model):
            noise = error_over_spread(*self._aligned(trained or expected, run_model()))
        try:
            actual = self._as_written(run_model, feeds, expected, noise)
        except ExportMismatchError as error:
            is_right = functools.partial(self._is_right, run_model, feeds, expected, noise)
            if self._written.is_right_unoptimised(is_right):
                problem = f"computes this model wrongly by default: {error.detail}"
                raise RuntimeFaultError(f"{self._written.runtime} {problem}.") from None
            raise
        actual = self._as_deployed(feeds, expected, noise) or actual
        actual, expected = self._aligned(actual, trained or expected)
        gaps = difference(actual, expected, self._floor)
        return Comparison(*gaps, error_over_spread(actual, expected), noise)

    def _is_right(self, *arguments: Any) -> bool:
        try:
            self._as_written(*arguments)
        except ExportMismatchError:
            return False
        return True

    def _aligned(
        self, actual: list[ndarray], expected: list[ndarray]
    ) -> tuple[list[ndarray], list[ndarray]]:
        return paired(actual, expected) if self._chooses else (actual, expected)

    def _as_written(
        self, run_model: Run, feeds: list[ndarray], expected: list[ndarray], noise: float
    ) -> list[ndarray]:
        model, written, actual = self._model, self._written, self._written.run(feeds)
        is_half = any(y.dtype == np.float16 for y in (*feeds, *expected))
        in_blocks = written.emitter.has_block_kernel and any(map(block_size, sites_of(model)))
        tolerance = _LOOSE_TOLERANCE if is_half or in_blocks else _TOLERANCE
        is_aligned = not self._chooses or [y.shape for y in actual] == [y.shape for y in expected]
        if is_aligned and difference(actual, expected, self._floor)[1] <= tolerance:
            return actual
        if self._has_hidden_sites and _is_rounding(*self._aligned(actual, expected), noise):
            return actual
        outputs, results = written.run_probed(feeds, self._probes) if self._probes else (actual, {})
        with temporary_eval(model):
            follower = _Follower(results, tolerance, self._ops_before_site)
            follower.has_block_kernel = written.emitter.has_block_kernel
            for site in sites_of(model):
                site.register_forward_post_hook(follower.follow)
                override(site, "on_table_grid", functools.partial(follower.note_table, site))
            with operands_through(follower.follow_choice):
                followed = run_model()
        if self._chooses:
            _check_rows(outputs, followed, tolerance)
            return actual
        if not _agree(outputs, followed, tolerance, self._floor):
            gap, relative = difference(outputs, followed)
            after = f" after {follower.last.info}" if follower.last else ""
            raise ExportMismatchError(
                f"its outputs are off by {gap:.3g} ({relative:.1%} of the largest){after}, at "
                f"{self._ops_before(self._captured.outputs)}"
            )
        # Extra outputs can change what a runtime fuses.
        is_near = _is_rounding(actual, expected, noise, _DEPLOYED_TOLERANCE)
        if not (is_near or _agree(actual, outputs, tolerance, self._floor)):
            error = error_over_spread(actual, expected)
            raise ExportMismatchError(f"its outputs are off by {error:.1%} of their spread")
        return actual

    def _as_deployed(
        self, feeds: list[ndarray], expected: list[ndarray], noise: float
    ) -> list[ndarray] | None:
        """The outputs of the target's own kernels, if those have only been simulated so far.

        They cannot be followed site by site, since extra outputs change what a runtime fuses. So
        the measure is what quantizing does to the outputs.
        """
        written = self._written
        try:
            deployed = written.run_deployed(feeds)
        except RunnerError as error:
            ops, sites = self._culprits(feeds, np.inf)
            raise RuntimeFaultError(
                f"{written.runtime} cannot run {ops} ({error}).", sites
            ) from None
        if deployed is None:
            return None
        aligned = self._aligned(deployed, expected)
        if not _is_rounding(*aligned, noise, _DEPLOYED_TOLERANCE):
            ops, sites = self._culprits(feeds, gap := error_over_spread(*aligned))
            raise RuntimeFaultError(
                f"{written.runtime} computes {ops} wrongly: the file is {gap:.1%} off the model, "
                f"which is {noise:.1%} off float.",
                sites,
            )
        return deployed

    def _culprits(self, feeds: list[ndarray], error: float) -> tuple[str, list[Site]]:
        """The ops in front of the first site where the runtime's own kernels fail or are far off,
        and the sites around those."""
        _, wanted = self._written.run_probed(feeds, self._probes)
        probes = [(key, *probe) for key, probe in self._probes.items() if key in wanted]
        first, last = 0, len(probes)
        while first < last:
            middle = (first + last) // 2
            key, mark, _ = probes[middle]
            try:
                found = self._written.run_deployed_until(feeds, mark)
                gap = error_over_spread([found], [wanted[key]])
                is_off = gap > max(error / 2, _ROUNDING_AT_A_SITE)
            except RunnerError:
                is_off = True
            first, last = (first, middle) if is_off else (middle + 1, last)
        values = [probes[first][2]] if first < len(probes) else self._captured.outputs
        ops = self._since_last_sites(values)
        ends = {
            x.get_defining_op().id()
            for op in ops
            for x in [*operands(op), *op.results()]
            if x.initialized() and x.get_defining_op()
        }
        sites = (site for (site, _), _, y in probes if y.get_defining_op().id() in ends)
        return self._ops_before(values), [site for site in sites if isinstance(site, Site)]

    def _ops_before_site(self, key: Probe) -> str:
        return self._ops_before([self._probes[key][1]])

    def _since_last_sites(self, values: list[Any]) -> list[Any]:
        own = {op.id() for value in values if (op := value.get_defining_op()) is not None}
        sites = {value.get_defining_op().id() for _, value in self._probes.values()} - own
        return ops_behind(values, lambda op: op.id() in sites)

    def _ops_before(self, values: list[Any]) -> str:
        names = (
            f"{op_name(op)} in {shown(self._captured.layer_of(op))}"
            for op in self._since_last_sites(values)
            if op.name().startswith("pd_op.") and not op.has_attr(MARKER_ATTRIBUTE)
            if op.num_operands() and depends_on_inputs(op.result(0))
        )
        # Each name costs a walk back through the program.
        return first_few(dict.fromkeys(itertools.islice(names, _MOST_NAMED))) or "this model"


def has_sites_in_blocks(captured: Captured, probes: Probes) -> bool:
    top = captured.program.global_block()
    return any(y.get_defining_op().get_parent_block() != top for _, y in probes.values())


def _is_rounding(
    actual: list[ndarray], expected: list[ndarray], noise: float, margin: float = 0
) -> bool:
    """Whether they are no further apart than two roundings of the model, each ``noise`` off."""
    # Of a few numbers, the ratio of two errors is largely chance.
    slack = _SLACK * (1 if min(map(_telling_values, expected)) >= _MANY_VALUES else 2)
    return not error_over_spread(actual, expected) > margin + slack * noise


def _telling_values(y: ndarray) -> float:
    """How many values share the sum of the squares. Of a softmax's thousand, it may be one."""
    squares = np.square(y[np.isfinite(y)], dtype=np.float64)
    return float(squares.sum() ** 2 / np.square(squares).sum()) if squares.any() else y.size


def _check_rows(actual: list[ndarray], expected: list[ndarray], tolerance: float) -> None:
    for first, second in ((actual, expected), (expected, actual)):
        pairs = paired(first, second)
        difference(*pairs)
        for rows, nearest in zip(*pairs):
            if rows.size and rows is not nearest:
                scale = np.abs(rows).max(axis=0, initial=0, where=np.isfinite(rows))
                strays = (np.abs(rows - nearest) > tolerance * scale + 1e-6).any(axis=1)
                if strays.mean() > _STRAY_ROWS:
                    raise ExportMismatchError(f"{strays.mean():.0%} of its rows have no match")


def _agree(actual: list[ndarray], expected: list[ndarray], tolerance: float, floor: float) -> bool:
    difference(actual, expected)
    # Indices, such as an argmax, may differ where two scores are all but equal.
    return all(
        difference([got], [wanted], floor)[1] <= tolerance
        if wanted.dtype.kind == "f"
        else np.count_nonzero(got != wanted) <= 0.01 * wanted.size
        for got, wanted in zip(actual, expected)
    )


class _Follower:
    has_block_kernel = False

    def __init__(
        self, results: dict[Probe, ndarray], tolerance: float, ops_before: Callable[[Probe], str]
    ) -> None:
        self._results, self._tolerance, self._ops_before = results, tolerance, ops_before
        self._runs: Counter[Site] = Counter()
        self._tables: set[Site] = set()
        self.last: Site | None = None

    def note_table(self, gate: Site, x: Tensor) -> Tensor:
        """No probe sees this rounding, so a tie in it may move the gate's input by a step."""
        self._tables.add(gate)
        return original(gate, "on_table_grid")(x)

    def follow_choice(self, key: Probe, x: Tensor) -> Tensor:
        shipped = self._results.get(key)
        if shipped is None:
            return x
        if difference([shipped], [as_array(x)])[1] > self._tolerance:
            raise ExportMismatchError(f"they part before {key[0]}")
        return paddle.to_tensor(shipped, place=x.place).astype(x.dtype)

    def _follow_before_rounding(
        self, site: Site, key: Probe, x: Tensor, shipped: ndarray
    ) -> Tensor:
        x = x if site.preprocess is None else site.preprocess(x)
        if difference([shipped], [as_array(x)])[1] > self._tolerance:
            raise ExportMismatchError(f"they part at {site.info}, behind {self._ops_before(key)}")
        self.last = site
        return site.quantizer(paddle.to_tensor(shipped, place=x.place)).astype(x.dtype)

    def follow(self, site: Site, args: Any, y: Tensor) -> Tensor:
        shipped = self._results.get(key := (site, self._runs[site]))
        self._runs[site] += 1
        if shipped is None:
            return y
        if list(shipped.shape) != list(y.shape):
            raise ExportMismatchError(f"{site.info} has shape {list(shipped.shape)}, not {y.shape}")
        if isinstance(getattr(site.quantizer, "layout", None), Blocks) and self.has_block_kernel:
            return self._follow_before_rounding(site, key, args[0], shipped)
        # The file's value must be one that the site gives for an input very near the model's.
        x = args[0]
        slack = self._tolerance * largest(as_array(x)) + _SIGMOID_STEP * (site in self._tables)
        near = np.stack(
            [as_array(v) for v in (y, site.forward(x - slack), site.forward(x + slack))]
        )
        margin = self._tolerance * largest(near)
        wrong = (shipped < near.min(axis=0) - margin) | (shipped > near.max(axis=0) + margin)
        if wrong.any():
            raise ExportMismatchError(
                f"they part at {site.info}, in {wrong.mean():.2%} of its values, behind "
                f"{self._ops_before(key)}"
            )
        self.last = site
        return paddle.to_tensor(shipped, place=y.place).astype(y.dtype)
