"""Whether the model would be clearly faster in OpenVINO than its file is in ONNX Runtime."""

from __future__ import annotations

import importlib.util
import os
import time
import warnings
from pathlib import Path

import paddle
from paddle import nn

from .._export.api import export
from .._export.runners.isolated import run_apart
from .._judging.running import file_runner
from .._loading.api import load_inference_model
from .._pictures.examples import Feeds
from .._planning.quantize import quantize
from .._runtime.modes import sites_of
from .progress import Progress

CLEARLY_FASTER = 1.2
_LEAST_SECONDS = 3e-4
"""In a shorter run, the runtimes' Python layers would decide."""


def openvino_speed(
    program: Path, file: Path, feeds: Feeds, scratch: Path, progress: Progress
) -> float | None:
    """That of a file for OpenVINO over ``file``, or ``None`` if it is not measured."""
    if importlib.util.find_spec("openvino") is None or _seconds(file, feeds) < _LEAST_SECONDS:
        return None
    progress.stage("Time the model in OpenVINO")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They are about a file that nobody gets.
            model = quantize(load_inference_model(program), feeds, target="openvino")
            take_rough_ranges(model, feeds)
            other = export(model, scratch / "model.onnx", inputs=feeds).files[0]
        return run_apart("openvino_over_onnxruntime", *map(os.path.abspath, (other, file)), feeds)
    except (ValueError, RuntimeError):  # OpenVINO cannot run it, so there is nothing to advise.
        return None


def take_rough_ranges(model: nn.Layer, inputs: Feeds | paddle.Tensor) -> None:
    """From one pass, for a file that is only timed."""
    model.eval()
    for site in sites_of(model):
        for layer in site.sublayers(include_self=True):
            layer.training = True
    with paddle.no_grad():
        model(inputs)
    model.eval()


def _seconds(file: Path, feeds: Feeds) -> float:
    ends = [time.perf_counter() for _ in file_runner(file, "onnxruntime")([feeds] * 4)]
    return min(later - earlier for earlier, later in zip(ends, ends[1:]))
