"""What export needs of a file format."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from numpy import ndarray

from .._checks import first_few
from .._runtime.site import Site
from .capture import Captured
from .emitters import PlainEmitter
from .lowering import Probe

Probes = dict[Probe, tuple[str, Any]]
Refusal = tuple[str, str, str]
"""An op, why it cannot be written, and its layer."""

PADDLE_SUFFIXES = (".json", ".pdmodel", ".pdiparams", ".pdiparams.info")


class OnnxUnavailableError(Exception):
    """The model cannot be written as ONNX here, though it can in Paddle's format."""


class MissingExtraError(OnnxUnavailableError, ImportError):
    pass


class UnwritableError(ValueError):
    """The target's runtime has no form for the model, or fails on it."""


class RefusedOpsError(UnwritableError):
    def __init__(self, refusals: list[Refusal], heading: str, fix: str = "") -> None:
        super().__init__(refusals, heading)
        self.heading, self.fix = heading, fix
        self.problems: dict[tuple[str, str], list[str]] = {}
        """The layers that have each op, with what is wrong with it."""
        for op, reason, layer in dict.fromkeys(refusals):
            self.problems.setdefault((op, reason), []).append(layer)

    def __str__(self) -> str:
        lines = [self.heading]
        for (op, reason), layers in self.problems.items():
            names = first_few(layer or "the model's forward" for layer in layers)
            lines.append(f"  {op}: {reason} (in {names})")
        return "\n".join(filter(None, [first_few(lines, "\n", 16), self.fix]))


class RuntimeFaultError(UnwritableError):
    """The file is right, and its runtime computes it wrongly or not at all."""

    def __init__(self, problem: str, sites: Iterable[Site] = ()) -> None:
        super().__init__(problem)
        self.problem, self.fix = problem, ""
        self.sites = list(sites)
        """Those on the operands and the result of the faulty ops, if these were found."""

    def __str__(self) -> str:
        return f"{self.problem} Nothing was written. {self.fix}".strip()


class Kernels(NamedTuple):
    integer_layers: set[str]
    conversions: dict[str, int]


class Speed(NamedTuple):
    over_float: float
    slowest_ops: dict[str, float]
    """Their shares of the time, where the file is slower than float and the runtime tells."""


class Format:
    emitter: PlainEmitter
    remark: str | None = None
    """What a user must know to run the file correctly."""
    metadata: Mapping[str, str] = MappingProxyType({})
    runtime = ""
    """The name of what runs the file in another process."""
    oldest_runtime: str | None = None
    is_models_own = False
    """Whether the model was quantized for this format's target."""
    needs_ascii_path = False
    program_suffix = ""
    """What the program's file has behind the name that it is written under."""
    stamp = ""
    """A text to store in the program, by which a later export knows it."""

    @staticmethod
    def knows(op: str) -> bool:
        """Whether ordinary uses of the op can be written."""
        return True

    @staticmethod
    def check_ops(captured: Captured) -> None:
        """Raises ``RefusedOpsError`` where ``write`` would."""

    def write_more_plainly(self) -> bool:
        """From now on, avoid more of the runtime, if there is more."""
        return False

    def is_right_unoptimised(self, is_right: Callable[[], bool]) -> bool:
        """``is_right()`` without the runtime's optimisations, where ``run`` has any to turn off."""
        return False

    def write(self, captured: Captured, path: Path, feeds: list[ndarray]) -> list[Path]:
        """``feeds`` are inputs on which to judge how to store the weights."""
        raise NotImplementedError

    def run(self, feeds: list[ndarray]) -> list[ndarray]:
        """The outputs of the written file."""
        raise NotImplementedError

    def run_probed(
        self, feeds: list[ndarray], probes: Probes
    ) -> tuple[list[ndarray], dict[Probe, ndarray]]:
        """The outputs of a copy that also gives the result of each site, and those results."""
        raise NotImplementedError

    def run_deployed(self, feeds: list[ndarray]) -> list[ndarray] | None:
        """The outputs of the target's integer kernels, where ``run`` only simulates those."""
        return None

    def run_deployed_until(self, feeds: list[ndarray], mark: str) -> ndarray:
        """The same for a copy that ends at that marker."""
        raise NotImplementedError

    def kernels(self) -> Kernels:
        return Kernels(set(), {})

    def speed(self, captured: Captured, feeds: list[ndarray]) -> Speed | None:
        """On one thread, against the same graph in float."""
        return None
