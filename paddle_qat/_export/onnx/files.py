"""ONNX files on disk and in ONNX Runtime, whatever their size."""

from __future__ import annotations

import tempfile
from pathlib import Path

import onnx_ir as ir
from numpy import ndarray

from ..formats import UnwritableError
from .blocks import DOMAIN
from .runtime import onnxruntime

# Protobuf holds 2 GiB, of which the nodes need some.
_MOST_BYTES_INSIDE = 2_000_000_000
_MOST_FRUGAL_BYTES = 64 << 20
"""For copies and language models. Writing or loading one file takes three times its size."""
_LEAST_BYTES_APART = 1024
_LEVELS = onnxruntime.GraphOptimizationLevel


class MissingKernelError(UnwritableError):
    """The installed runtime cannot run an op of the file."""


def save(model: ir.Model, path: Path, is_scratch: bool = False) -> list[Path]:
    """The file and, if the weights are too many for it, a second one with those."""
    tensors = [value.const_value for value in model.graph.initializers.values()]
    is_apart = any(isinstance(tensor, ir.ExternalTensor) for tensor in tensors)
    is_frugal = is_scratch or DOMAIN in model.opset_imports
    most = _MOST_FRUGAL_BYTES if is_frugal else _MOST_BYTES_INSIDE
    if not is_apart and sum(tensor.nbytes for tensor in tensors if tensor is not None) <= most:
        ir.save(model, path, "protobuf")
        return [path]
    data = path.with_name(f"{path.name}.data")
    ir.save(model, path, "protobuf", data.name, _LEAST_BYTES_APART)
    return [path, data]


def run(
    model: ir.Model | Path, feeds: dict[str, ndarray], folder: Path, fuses: bool = True
) -> dict[str, ndarray]:
    """The outputs by name. ``folder`` is where there is room for a copy."""
    options = _options(None if fuses else _LEVELS.ORT_DISABLE_ALL)
    if isinstance(model, Path):
        return _outputs(model, options, feeds)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        return _outputs(save(model, Path(scratch, "model.onnx"), True)[0], options, feeds)


def optimized_graph(path: Path) -> ir.Graph:
    """What the runtime makes of the file. Its large constants cannot be read."""
    options = _options(_LEVELS.ORT_ENABLE_EXTENDED)
    options.add_session_config_entry(
        "session.optimized_model_external_initializers_file_name", "data"
    )
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        options.optimized_model_filepath = str(Path(scratch, "model.onnx"))
        _session(path, options)
        return ir.load(options.optimized_model_filepath).graph


def timed_session(path: Path, profile: Path | None = None) -> onnxruntime.InferenceSession:
    options = _options(None)
    options.intra_op_num_threads = 1
    if profile is not None:
        options.enable_profiling, options.profile_file_prefix = True, str(profile)
    return _session(path, options)


def _options(level: onnxruntime.GraphOptimizationLevel | None) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    if level is not None:
        options.graph_optimization_level = level
    return options


def _session(path: Path, options: onnxruntime.SessionOptions) -> onnxruntime.InferenceSession:
    try:
        return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    except onnxruntime.capi.onnxruntime_pybind11_state.NotImplemented as error:
        raise MissingKernelError(
            f"onnxruntime {onnxruntime.__version__} has no kernel for an op of this model "
            f"({str(error)[:200]}). Nothing was written. Try another opset, or run: "
            "pip install --upgrade onnxruntime"
        ) from error


def _outputs(
    path: Path, options: onnxruntime.SessionOptions, feeds: dict[str, ndarray]
) -> dict[str, ndarray]:
    session = _session(path, options)
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, feeds)))
