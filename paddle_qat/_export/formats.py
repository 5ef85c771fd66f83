"""The two file formats, behind one interface."""

from __future__ import annotations

import dataclasses
import importlib.util
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from numpy import ndarray
from paddle import nn

from .._modes import sites_of
from .._targets import ONNX_RUNTIME
from .capture import Captured, live_ops
from .forms import PlainForm
from .lowering import Probe
from .paddle_format import run_loaded, run_paddle, save_paddle
from .predictor import PredictorError

Probes = dict[Probe, tuple[str, Any]]


class OnnxUnavailableError(Exception):
    """The model cannot be written as ONNX here, though it can in Paddle's format."""


class MissingExtraError(OnnxUnavailableError, ImportError):
    pass


class Kernels(NamedTuple):
    integer_layers: set[str]
    conversions: dict[str, int]


class Format(Protocol):
    form: PlainForm
    caution: str | None
    """What a user must know to run the file correctly."""
    remark: str | None
    """The same, for a risk that the user has chosen to take."""

    def run_more_plainly(self) -> bool:
        """Turn off a faulty optimisation of the runtime, if there is one left."""

    def write(self, captured: Captured, path: Path, feeds: list[ndarray]) -> list[Path]:
        """``feeds`` are inputs on which to judge how to store the weights."""

    def run(self, feeds: list[ndarray]) -> list[ndarray]:
        """The outputs of the written file."""

    def run_probed(
        self, feeds: list[ndarray], probes: Probes
    ) -> tuple[list[ndarray], dict[Probe, ndarray]]:
        """The outputs of a copy that also gives the result of each site, and those results."""

    def kernels(self) -> Kernels: ...


class PaddleFormat:
    def __init__(self) -> None:
        self.form = PlainForm()
        self.caution: str | None = None
        self.remark: str | None = None
        self._onednn = self._has_predictor = True

    def run_more_plainly(self, fault: str = "computes this model wrongly") -> bool:
        """Under oneDNN the predictor mixes up NHWC layers, and overwrites some values too early."""
        had_onednn, self._onednn = self._onednn, False
        if had_onednn:
            self.caution = (
                f"paddle.inference {fault} under oneDNN, its default on the CPU. "
                "Run it with config.disable_onednn(), or with paddle.jit.load."
            )
        return had_onednn

    def _run(self, prefix: Path, feeds: list[ndarray]) -> list[ndarray]:
        while self._has_predictor:
            try:
                return run_paddle(prefix, feeds, self._onednn)
            except PredictorError as error:
                if not self.run_more_plainly("cannot run this model"):
                    self._has_predictor = False
                    self.caution = (
                        f"paddle.inference cannot run this model on the CPU ({error}). "
                        "Run it with paddle.jit.load, or export it to .onnx."
                    )
        return run_loaded(prefix, feeds)

    def write(self, captured: Captured, path: Path, feeds: list[ndarray]) -> list[Path]:
        self._captured, self._prefix = captured, path
        ops = live_ops(captured.program, captured.outputs)
        if any(op.attrs().get("data_format") == "NHWC" for op in ops):
            self.run_more_plainly()
        return save_paddle(captured, path)

    def run(self, feeds: list[ndarray]) -> list[ndarray]:
        return self._run(self._prefix, feeds)

    def run_probed(
        self, feeds: list[ndarray], probes: Probes
    ) -> tuple[list[ndarray], dict[Probe, ndarray]]:
        captured, prefix = self._captured, self._prefix.parent / "probed" / "model"
        live = {op.id() for op in live_ops(captured.program, captured.outputs)}
        values = {key: y for key, (_, y) in probes.items() if y.get_defining_op().id() in live}
        save_paddle(
            dataclasses.replace(captured, outputs=[*captured.outputs, *values.values()]), prefix
        )
        results, count = self._run(prefix, feeds), len(captured.outputs)
        return results[:count], dict(zip(values, results[count:]))

    def kernels(self) -> Kernels:
        return Kernels(set(), {})


def missing_onnx_packages() -> list[str]:
    return [name for name in ("onnx", "onnxruntime") if importlib.util.find_spec(name) is None]


def onnx_format(model: nn.Layer, signed_weights: bool | None) -> Format:
    if missing := missing_onnx_packages():
        raise MissingExtraError(
            f"ONNX export needs {' and '.join(missing)}, from the extra paddle-qat[onnx]. "
            'Run: pip install onnx onnxruntime (or, in a checkout, pip install ".[onnx]").'
        )
    from .onnx_format import OnnxFormat

    targets = (site.target for site in sites_of(model) if site.target)
    return OnnxFormat(signed_weights, next(targets, ONNX_RUNTIME))
