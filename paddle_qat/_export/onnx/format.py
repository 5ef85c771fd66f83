"""Write and run ONNX files."""

from __future__ import annotations

import functools
import tempfile
from pathlib import Path

import onnx
import onnx_ir as ir
from numpy import ndarray

from ..._checks import first_few
from ..._config.targets import Target
from ..capture import Captured
from ..emitters import MarkedEmitter
from ..formats import Format, Probes, Speed
from ..lowering import Probe
from . import convert, files
from .blocks import DOMAIN
from .graph import OPSET
from .opsets import lower_opset
from .qdq import insert_qdq
from .registry import CONVERTERS
from .saturation import make_unsigned, saturating_weights
from .speed import in_float
from .values import with_outputs
from .weights import Storage


class OnnxFormat(Format):
    """What the ONNX targets share. ONNX Runtime checks a file's arithmetic, node for node."""

    takes_unsigned_weights = takes_zero_points = has_block_kernel = False
    """What the runtime has kernels for. The zero points are those of weights."""
    saturation_fix = "Use the default weight quantizer"

    def __init__(self, signed_weights: bool | None, target: Target, opset: int | None) -> None:
        self._signed_weights, self._target = signed_weights, target
        self._opset, self._is_opset_chosen = opset or target.opset or OPSET, opset is not None
        self._storage = Storage(
            signed=signed_weights is not False,
            packed=target.zero_points == "any",
            moves_zero=self.takes_zero_points,
        )
        self.emitter = self._emitter = MarkedEmitter()
        self.emitter.has_block_kernel = self.has_block_kernel

    @staticmethod
    def knows(op: str) -> bool:
        return op in CONVERTERS or op == "if"

    @staticmethod
    def check_ops(captured: Captured) -> None:
        convert(captured)

    def write(self, captured: Captured, path: Path, feeds: list[ndarray]) -> list[Path]:
        self._graph = insert_qdq(
            self._convert(captured), self._emitter.marks, self._storage, self._target
        )
        self._lower_opset()
        self._path, self._input_names = path, captured.input_names
        self._shipped = self._tuned(with_outputs(self._graph.model, self._graph.outputs))
        if self._storage.signed and self._target.pair_sum_bits:
            self._mind_saturation(self._target.pair_sum_bits, feeds)
        self._shipped.metadata_props.update(self.metadata)
        self._shipped.doc_string = self.stamp
        written = files.save(self._shipped, path)
        onnx.checker.check_model(str(path))
        return written

    def _convert(self, captured: Captured) -> ir.Model:
        return convert(captured)

    def _tuned(self, model: ir.Model) -> ir.Model:
        """The same results, in forms that the target's runtime is faster on."""
        return model

    def _lower_opset(self) -> None:
        lower_opset(self._graph.model, self._opset)

    def _mind_saturation(self, sum_bits: int, feeds: list[ndarray]) -> None:
        graph, model = self._graph, self._shipped
        read = functools.partial(self._read, model, feeds=feeds)
        found = saturating_weights(model, sum_bits, read, self._target.pairs_channels)
        if self._signed_weights is None:
            make_unsigned(model, found)
        elif found:
            fix = self.saturation_fix
            self.remark = (
                f"On x86 without VNNI, signed weights give wrong sums in "
                f"{first_few(graph.weights[name] for name in found)}. {fix} for a file that is "
                "right there too."
            )

    def _run(self, model: ir.Model | Path, feeds: list[ndarray]) -> dict[str, ndarray]:
        return files.run(model, dict(zip(self._input_names, feeds)), self._path.parent, False)

    def _read(self, model: ir.Model, names: list[str], feeds: list[ndarray]) -> list[ndarray]:
        found = self._run(with_outputs(model, names), feeds)
        return [found[name] for name in names]

    def run(self, feeds: list[ndarray]) -> list[ndarray]:
        return list(self._run(self._path, feeds).values())

    def run_probed(
        self, feeds: list[ndarray], probes: Probes
    ) -> tuple[list[ndarray], dict[Probe, ndarray]]:
        outputs, tensors = self._graph.outputs, self._graph.tensors
        wanted = {key: tensors[mark] for key, (mark, _) in probes.items() if mark in tensors}
        results = self._read(self._graph.model, [*outputs, *wanted.values()], feeds)
        return results[: len(outputs)], dict(zip(wanted, results[len(outputs) :]))

    def speed(self, captured: Captured, feeds: list[ndarray]) -> Speed | None:
        if DOMAIN in self._shipped.opset_imports:
            return None
        with tempfile.TemporaryDirectory(dir=self._path.parent) as scratch:
            model = in_float(self._convert(captured), self._emitter.marks)
            float_path = files.save(model, Path(scratch, "float.onnx"))[0]
            return self._speed_over(float_path, dict(zip(self._input_names, feeds)))

    def _speed_over(self, float_path: Path, feeds: dict[str, ndarray]) -> Speed:
        raise NotImplementedError
