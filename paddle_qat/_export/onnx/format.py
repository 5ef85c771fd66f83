"""Write and run ONNX files."""

from __future__ import annotations

import contextlib
import functools
import tempfile
from pathlib import Path

import onnx
import onnx_ir as ir
from numpy import ndarray

from ..._checks import first_few
from ..._config.targets import ONNX_RUNTIME, Target
from ..capture import Captured
from ..emitters import MarkedEmitter
from ..formats import Format, Kernels, Probes, Speed, UnwritableError
from ..lowering import Probe
from . import convert, files, versions
from .blocks import DOMAIN
from .conversions import count_conversions
from .converter import UnsupportedOpsError
from .editing import Editor, with_outputs
from .graph import OPSET
from .layouts import shape_for_kernels
from .opsets import lower_opset
from .padding import pad_channels
from .qdq import insert_qdq
from .saturation import make_unsigned, saturating_weights, with_exact_sums
from .speed import in_float, speed_in_runtime
from .weights import Storage


class OnnxFormat(Format):
    def __init__(self, signed_weights: bool | None, target: Target, opset: int | None) -> None:
        self._signed_weights, self._target = signed_weights, target
        self._opset, self._is_opset_chosen = opset or target.opset or OPSET, opset is not None
        self._storage = Storage(
            signed=signed_weights is not False,
            packed=target.zero_points == "any",
            moves_zero=target is ONNX_RUNTIME,
        )
        self.emitter = self._emitter = MarkedEmitter()
        self.emitter.has_block_kernel = target is ONNX_RUNTIME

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
        if self._target is ONNX_RUNTIME:
            self.oldest_runtime = versions.oldest_runtime(self._shipped)
        written = files.save(self._shipped, path)
        onnx.checker.check_model(str(path))
        return written

    def _convert(self, captured: Captured) -> ir.Model:
        return convert(captured)

    def _tuned(self, model: ir.Model) -> ir.Model:
        """The same results, sooner."""
        editor = Editor(model)
        pad_channels(editor, self._graph.weights)
        shape_for_kernels(editor)
        model.graph.sort()
        return with_outputs(model, self._graph.outputs)

    def _lower_opset(self) -> None:
        model = self._graph.model
        if DOMAIN in model.opset_imports:
            if self._opset < OPSET:
                raise UnwritableError(
                    f"opset={self._opset} is for tool chains that have no MatMulNBits, the kernel "
                    "of recipe='transformer'. Leave out opset, or quantize with the default recipe."
                )
        elif self._is_opset_chosen or self._target is not ONNX_RUNTIME:
            lower_opset(model, self._opset)
        elif versions.has_integer_matmul(model):
            with contextlib.suppress(UnsupportedOpsError):  # Then it needs the newest.
                lower_opset(model, OPSET - 1)

    def _mind_saturation(self, sum_bits: int, feeds: list[ndarray]) -> None:
        graph, model = self._graph, self._shipped
        read = functools.partial(self._read, model, feeds=feeds)
        found = saturating_weights(model, sum_bits, read, self._target.pairs_channels)
        if self._signed_weights is None:
            make_unsigned(model, found)
        elif found:
            is_own = self._target is ONNX_RUNTIME
            fix = "Leave out signed_weights" if is_own else "Use the default weight quantizer"
            self.remark = (
                f"On x86 without VNNI, signed weights give wrong sums in "
                f"{first_few(graph.weights[name] for name in found)}. {fix} for a file that is "
                "right there too."
            )

    def _run(self, model: ir.Model, feeds: list[ndarray]) -> dict[str, ndarray]:
        """With exact sums, so that all processors give one verdict."""
        is_own = self._target is ONNX_RUNTIME
        if is_own and self._target.pair_sum_bits:
            model = with_exact_sums(model, self._target.pair_sum_bits)
        return files.run(model, dict(zip(self._input_names, feeds)), self._path.parent, is_own)

    def _read(self, model: ir.Model, names: list[str], feeds: list[ndarray]) -> list[ndarray]:
        found = self._run(with_outputs(model, names), feeds)
        return [found[name] for name in names]

    def run(self, feeds: list[ndarray]) -> list[ndarray]:
        return list(self._run(ir.load(self._path, "protobuf"), feeds).values())

    def run_probed(
        self, feeds: list[ndarray], probes: Probes
    ) -> tuple[list[ndarray], dict[Probe, ndarray]]:
        outputs, tensors = self._graph.outputs, self._graph.tensors
        wanted = {key: tensors[mark] for key, (mark, _) in probes.items() if mark in tensors}
        results = self._read(self._graph.model, [*outputs, *wanted.values()], feeds)
        return results[: len(outputs)], dict(zip(wanted, results[len(outputs) :]))

    def kernels(self) -> Kernels:
        """Read from the graph that the runtime makes of the file."""
        graph, weights = files.optimized_graph(self._path), self._graph.weights
        kernels = (n for n in graph.all_nodes() if n.op_type in self._target.integer_kernels)
        read = (value.name for node in kernels for value in node.inputs if value is not None)
        return Kernels(
            {weights[name] for name in read if name in weights}, count_conversions(graph)
        )

    def speed(self, captured: Captured, feeds: list[ndarray]) -> Speed | None:
        if DOMAIN in self._shipped.opset_imports:
            return None
        with tempfile.TemporaryDirectory(dir=self._path.parent) as scratch:
            model = in_float(self._convert(captured), self._emitter.marks)
            float_path = files.save(model, Path(scratch, "float.onnx"))[0]
            return self._speed_over(float_path, dict(zip(self._input_names, feeds)))

    def _speed_over(self, float_path: Path, feeds: dict[str, ndarray]) -> Speed:
        return speed_in_runtime(self._path, float_path, feeds)
