"""Write and run ONNX files."""

from __future__ import annotations

import copy
from pathlib import Path

import onnx
import onnxruntime
from numpy import ndarray

from .capture import Captured
from .formats import Probes
from .forms import MarkedForm, PlainForm
from .lowering import Probe
from .to_onnx import convert
from .to_onnx.qdq import insert_qdq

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


class OnnxFormat:
    def __init__(self, signed_weights: bool) -> None:
        self._form, self._signed_weights = MarkedForm(), signed_weights
        self.form: PlainForm = self._form
        self.caution: str | None = None

    def run_more_plainly(self) -> bool:
        return False

    def write(self, captured: Captured, path: Path) -> list[Path]:
        self._graph = insert_qdq(convert(captured), self._form.marks, self._signed_weights)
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
