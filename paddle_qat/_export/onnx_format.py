"""Write and run ONNX files."""

from __future__ import annotations

import copy
import functools
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from numpy import ndarray
from onnx import TensorProto, helper

from .capture import Captured
from .formats import Probes
from .forms import MarkedForm, PlainForm, WeightMark
from .lowering import Probe
from .to_onnx import convert
from .to_onnx.converter import IR_VERSION, OPSET
from .to_onnx.qdq import insert_qdq
from .to_onnx.weights import Storage

_INTEGER_KERNELS = {
    *("ConvInteger", "DynamicQuantizeMatMul", "MatMulInteger", "MatMulIntegerToFloat"),
    *("QGemm", "QLinearConv", "QLinearMatMul"),
}


def _session(model: str | bytes, optimized: Path | None = None) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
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


class OnnxFormat:
    def __init__(self, signed_weights: bool) -> None:
        self._form, self._storage = MarkedForm(), Storage(signed_weights, _can_unpack())
        self.form: PlainForm = self._form
        self.caution: str | None = None

    def run_more_plainly(self) -> bool:
        return False

    def write(self, captured: Captured, path: Path) -> list[Path]:
        self._graph = insert_qdq(convert(captured), self._form.marks, self._storage)
        weights = (
            mark.weight for mark in self._form.marks.values() if isinstance(mark, WeightMark)
        )
        if not self._storage.packed and any(np.ptp(weight.levels) < 16 for weight in weights):
            self.caution = (
                f"onnxruntime {onnxruntime.__version__} cannot read packed 4-bit weights, so they "
                "take a byte each. For half the size, run: pip install --upgrade onnxruntime"
            )
        self._path, self._input_names = path, captured.input_names
        path.write_bytes(self._graph.model.SerializeToString())
        onnx.checker.check_model(str(path))
        return [path]

    def _run(self, model: str | bytes, feeds: list[ndarray]) -> list[ndarray]:
        return list(_session(model).run(None, dict(zip(self._input_names, feeds))))

    def run(self, feeds: list[ndarray]) -> list[ndarray]:
        return self._run(str(self._path), feeds)

    def run_probed(
        self, feeds: list[ndarray], probes: Probes
    ) -> tuple[list[ndarray], dict[Probe, ndarray]]:
        model, tensors = copy.deepcopy(self._graph.model), self._graph.tensors
        made = {name for node in model.graph.node for name in node.output}
        wanted = {
            key: tensors[mark] for key, (mark, _) in probes.items() if tensors.get(mark) in made
        }
        outputs = [output.name for output in model.graph.output]
        names = list(dict.fromkeys([*outputs, *wanted.values()]))
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names[len(outputs) :])
        results = dict(zip(names, self._run(model.SerializeToString(), feeds)))
        return [results[name] for name in outputs], {k: results[n] for k, n in wanted.items()}

    def integer_layers(self) -> set[str]:
        """The layers whose weights go to an integer kernel in the runtime's optimised graph."""
        optimized, weights = self._path.with_name("optimized"), self._graph.weights
        optimized.mkdir(exist_ok=True)
        _session(str(self._path), optimized / "model.onnx")
        kernels = [
            node
            for node in onnx.load(optimized / "model.onnx").graph.node
            if node.op_type in _INTEGER_KERNELS
        ]
        return {weights[name] for node in kernels for name in node.input if name in weights}
