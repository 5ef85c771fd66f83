"""Write and run ``.pdmodel`` files, which Paddle Inference runs on integers."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path

import numpy as np
from numpy import ndarray
from paddle import inference, nn
from paddle.base.proto import framework_pb2

from ..._config.targets import PADDLE
from ..._paddle.programs import Names
from ..._planning.target_checks import gives_integers
from ..._runtime.modes import sites_of
from ...quantizers import Quantizer
from ..capture import Captured
from ..emitters import MarkedEmitter
from ..formats import Format, Kernels, Probes, Speed
from ..lowering import Probe
from ..runners.isolated import run_apart
from .json_format import save_parameters
from .program import LegacyProgram, Variable
from .qdq import CONVOLUTIONS
from .translator import has_legacy_form, translate
from .workarounds import fence

_SUFFIXES = (".pdmodel", ".pdiparams")


def _content(values: ndarray) -> object:
    """Only weights are shared: the runtime's passes remove or rewrite the smaller ones."""
    if values.ndim < 2:
        return id(values)
    return values.dtype, values.shape, hashlib.sha256(values.tobytes()).digest()


def has_legacy_grids(model: nn.Layer) -> bool:
    """Whether Paddle Inference has the grids of a model that was quantized without a target."""
    sites = sites_of(model)
    for site in sites:
        quantizer = site.quantizer
        if site.target or not (isinstance(quantizer, Quantizer) and gives_integers(site)):
            return False
        if quantizer.bits != 8 or not quantizer.grid.symmetric:
            return False
    return any(site.info.role != "weight" for site in sites)


def _save(program: LegacyProgram, prefix: Path, outputs: list[Variable]) -> list[str]:
    files = [os.path.abspath(f"{prefix}{suffix}") for suffix in _SUFFIXES]
    parameters = {x.name: x.values for x in program.constants(outputs)}
    parameters = parameters or {"unused": np.zeros(1, np.float32)}  # The file must exist.
    program.save(Path(files[0]), outputs, parameters)
    save_parameters(parameters, Path(files[1]))
    return files


class LegacyFormat(Format):
    runtime = "Paddle Inference"
    program_suffix = ".pdmodel"
    needs_ascii_path = True

    def __init__(self) -> None:
        self.emitter = self._emitter = MarkedEmitter()

    knows = staticmethod(has_legacy_form)

    @staticmethod
    def check_ops(captured: Captured) -> None:
        translate(captured, {}, in_float=True)

    def write(self, captured: Captured, path: Path, feeds: list[ndarray]) -> list[Path]:
        self._qdq = translate(captured, self._emitter.marks)
        self._program, self._prefix = self._qdq.program, path
        self._program.stamp = self.stamp
        self._files = self._save(path, self._program.outputs)
        self.remark = (
            "Without these lines Paddle Inference runs the .pdmodel slower than float:\n"
            f"  config = paddle.inference.Config({path.name + '.pdmodel'!r}, "
            f"{path.name + '.pdiparams'!r})\n"
            "  config.enable_onednn()\n"
            "  config.enable_onednn_int8()"
        )
        return [*map(Path, self._files)]

    def write_beside(self, prefix: Path, others: dict[str, ndarray]) -> dict[str, ndarray]:
        """Write the program again, to share a file with those parameters. Returns all of them."""
        known = {_content(values): name for name, values in others.items()}
        parameters, outputs = dict(others), self._program.outputs
        names = Names([*others, *self._program.names.taken])
        for x in self._program.constants(outputs):
            x.name = known.get(_content(x.values)) or names.claim(x.name)
            parameters[x.name] = x.values
        self._files = [os.path.abspath(f"{prefix}{suffix}") for suffix in _SUFFIXES]
        self._program.save(Path(self._files[0]), outputs, parameters)
        return parameters

    def _save(self, prefix: Path, outputs: list[Variable]) -> list[str]:
        return _save(self._program, prefix, outputs)

    def run(self, feeds: list[ndarray]) -> list[ndarray]:
        return run_apart("paddle_as_written", self._files, feeds)

    def run_probed(
        self, feeds: list[ndarray], probes: Probes
    ) -> tuple[list[ndarray], dict[Probe, ndarray]]:
        outputs, tensors = self._program.outputs, self._qdq.tensors
        wanted = {key: tensors[mark] for key, (mark, _) in probes.items() if mark in tensors}
        fetched = list(dict.fromkeys([*outputs, *wanted.values()]))
        files = self._save(self._prefix.parent / "probed" / "model", fetched)
        results = dict(zip(fetched, run_apart("paddle_as_written", files, feeds)))
        return [results[y] for y in outputs], {key: results[y] for key, y in wanted.items()}

    def run_deployed(self, feeds: list[ndarray]) -> list[ndarray] | None:
        folder = Path(self._files[0]).with_name("optimized")
        folder.mkdir(exist_ok=True)
        outputs, self._optimized = [], []
        if any(hasattr(inference.Config, f"enable_{x}_int8") for x in ("onednn", "mkldnn")):
            outputs, self._optimized = run_apart(
                "paddle_on_integers", self._files, feeds, str(folder)
            )
        if not outputs:
            self.remark = (
                "This build of Paddle has no oneDNN, and so no integer kernels. The file was "
                "checked op for op in float, and integer_layers are those with both operands on a "
                "grid."
            )
        return outputs or None

    def run_deployed_until(self, feeds: list[ndarray], mark: str) -> ndarray:
        folder = self._prefix.absolute().parent / "probed"
        last = self._program.add(fence(self._program, self._qdq.tensors[mark])).result
        files = self._save(folder / "model", [last])
        return run_apart("paddle_on_integers", files, feeds, str(folder))[0][0]

    def kernels(self) -> Kernels:
        """Read from the program that the runtime makes of the file."""
        if not self._optimized:
            ops = self._program.live_ops(self._program.outputs)
            filters = (op.inputs["Filter"][0].producer for op in ops if op.type in CONVOLUTIONS)
            stored = (op.reads[0] for op in filters if op and op.type == "dequantize_linear")
            return Kernels({self._qdq.layers[x] for x in stored if x in self._qdq.layers}, {})
        layers = {weight.name: layer for weight, layer in self._qdq.layers.items()}
        programs = map(framework_pb2.ProgramDesc.FromString, self._optimized)
        names = (
            name
            for program in programs
            for op in program.blocks[0].ops
            if op.type in PADDLE.integer_kernels and any(a.s == "int8" for a in op.attrs)
            for slot in op.inputs
            for name in slot.arguments
        )
        return Kernels({layers[name] for name in names if name in layers}, {})

    def speed(self, captured: Captured, feeds: list[ndarray]) -> Speed | None:
        if not self._optimized:
            return None
        program = translate(captured, self._emitter.marks, in_float=True).program
        files = _save(program, self._prefix.parent / "probed" / "float", program.outputs)
        return Speed(run_apart("paddle_speed", self._files, files, feeds), {})
