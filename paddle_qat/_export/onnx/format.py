"""Write and run ONNX files."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy import ndarray
from onnx import TensorProto, helper

from ..._checks import first_few
from ..._config.targets import ONNX_RUNTIME, Target
from ..capture import Captured
from ..emitters import MarkedEmitter, WeightMark
from ..formats import Format, Kernels, Probes
from ..lowering import Probe
from . import convert
from .conversions import count_conversions
from .converter import IR_VERSION, OPSET
from .editing import with_outputs
from .opsets import lower_opset
from .qdq import insert_qdq
from .saturation import make_unsigned, saturating_weights, with_exact_sums
from .weights import Storage


def _session(
    model: str | bytes, optimized: Path | None = None, fuses: bool = True
) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    if not fuses:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if optimized is not None:
        options.optimized_model_filepath = str(optimized)
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


@functools.cache
def _can_unpack() -> bool:
    packed = helper.make_tensor("packed", TensorProto.INT4, [2], [1, 2])
    cast = helper.make_node("Cast", ["packed"], ["y"], to=TensorProto.INT8)
    y = helper.make_tensor_value_info("y", TensorProto.INT8, [2])
    graph, opset = (
        helper.make_graph([cast], "probe", [], [y], [packed]),
        helper.make_opsetid("", OPSET),
    )
    try:
        _session(
            helper.make_model(
                graph, opset_imports=[opset], ir_version=IR_VERSION
            ).SerializeToString()
        )
    except onnxruntime.capi.onnxruntime_pybind11_state.NotImplemented:
        return False
    return True


class OnnxFormat(Format):
    def __init__(self, signed_weights: bool | None, target: Target, opset: int) -> None:
        self._signed_weights, self._target, self._opset = signed_weights, target, opset
        self._may_pack = opset == OPSET and target.zero_points == "any"
        self._storage = Storage(
            signed=signed_weights is not False,
            packed=self._may_pack and _can_unpack(),
            moves_zero=target is ONNX_RUNTIME,
        )
        self.emitter = self._emitter = MarkedEmitter()

    def write(self, captured: Captured, path: Path, feeds: list[ndarray]) -> list[Path]:
        self._graph = insert_qdq(
            convert(captured), self._emitter.marks, self._storage, self._target
        )
        weights = (
            mark.weight for mark in self._emitter.marks.values() if isinstance(mark, WeightMark)
        )
        could_pack = self._may_pack and any(np.ptp(weight.levels) < 16 for weight in weights)
        if could_pack and not self._storage.packed:
            self.caution = (
                f"onnxruntime {onnxruntime.__version__} cannot read packed 4-bit weights, so they "
                "take a byte each. For half the size, run: pip install --upgrade onnxruntime"
            )
        lower_opset(self._graph.model, self._opset)
        self._path, self._input_names = path, captured.input_names
        if self._storage.signed and self._target.pair_sum_bits:
            self._mind_saturation(self._target.pair_sum_bits, feeds)
        path.write_bytes(with_outputs(self._graph.model).SerializeToString())
        onnx.checker.check_model(str(path))
        return [path]

    def _mind_saturation(self, sum_bits: int, feeds: list[ndarray]) -> None:
        graph = self._graph
        read = functools.partial(self._read, feeds=feeds)
        found = saturating_weights(graph.model, sum_bits, read, self._target.pairs_channels)
        if self._signed_weights is None:
            make_unsigned(graph.model, found)
        elif found:
            is_own = self._target is ONNX_RUNTIME
            fix = "Leave out signed_weights" if is_own else "Use the default weight quantizer"
            self.remark = (
                f"On x86 without VNNI, signed weights give wrong sums in "
                f"{first_few(graph.weights[name] for name in found)}. {fix} for a file that is "
                "right there too."
            )

    def _run(self, model: onnx.ModelProto, names: Any, feeds: list[ndarray]) -> list[ndarray]:
        """With exact sums, so that all processors give one verdict."""
        is_own = self._target is ONNX_RUNTIME
        if is_own and self._target.pair_sum_bits:
            model = with_exact_sums(model, self._target.pair_sum_bits)
        session = _session(model.SerializeToString(), fuses=is_own)
        return list(session.run(names, dict(zip(self._input_names, feeds))))

    def _read(self, names: list[str], feeds: list[ndarray]) -> list[ndarray]:
        return self._run(with_outputs(self._graph.model, names), names, feeds)

    def run(self, feeds: list[ndarray]) -> list[ndarray]:
        return self._run(onnx.load(self._path, format="protobuf"), None, feeds)

    def run_probed(
        self, feeds: list[ndarray], probes: Probes
    ) -> tuple[list[ndarray], dict[Probe, ndarray]]:
        graph, tensors = self._graph.model.graph, self._graph.tensors
        made = {name for node in graph.node for name in node.output}
        wanted = {
            key: tensors[mark] for key, (mark, _) in probes.items() if tensors.get(mark) in made
        }
        outputs = [output.name for output in graph.output]
        results = self._read([*outputs, *wanted.values()], feeds)
        return results[: len(outputs)], dict(zip(wanted, results[len(outputs) :]))

    def kernels(self) -> Kernels:
        """Read from the graph that the runtime makes of the file."""
        optimized, weights = self._path.with_name("optimized"), self._graph.weights
        optimized.mkdir(exist_ok=True)
        _session(str(self._path), optimized / "model.onnx")
        graph = onnx.load(optimized / "model.onnx").graph
        kernels = [node for node in graph.node if node.op_type in self._target.integer_kernels]
        layers = {weights[name] for node in kernels for name in node.input if name in weights}
        return Kernels(layers, count_conversions(graph))
