"""A model or a written file, as a function from many inputs to their outputs."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import paddle
from numpy import ndarray
from paddle import nn

from .._export.onnx.files import timed_session
from .._export.runners.isolated import RunnerError, run_apart
from .._loading.files import parameter_file
from .._pictures.examples import Feeds

Runner = Callable[[Iterable[Feeds]], Iterator[list[ndarray]]]

_BYTES_AT_ONCE, _MOST_AT_ONCE = 32 << 20, 100


def model_runner(model: nn.Layer) -> Runner:
    def run_one(feeds: Feeds) -> list[ndarray]:
        with paddle.no_grad():
            return [y.numpy() for y in paddle.utils.flatten(model(feeds))]

    return lambda inputs: map(run_one, inputs)


def float_runner(model: nn.Layer, program: Path, feeds: Feeds, outputs: list[ndarray]) -> Runner:
    """Paddle Inference on the files that were loaded. ``outputs`` are the model's for ``feeds``.

    It is faster than the loaded model, and shows if that is wrong. But it cannot run every file.
    """
    parameters = parameter_file(program)
    files = [*map(os.path.abspath, (program, parameters) if parameters else [program.parent])]
    others = []
    for way in ("in float", "as written"):
        runner = _apart("paddle_each", files, way)
        with contextlib.suppress(RunnerError):
            others.append(next(runner([feeds])))
            if _are_alike(others[-1], outputs):
                return _with_stand_in(runner, model_runner(model))
    if len(others) < 2 or not _are_alike(*others):
        return model_runner(model)
    warnings.warn(
        f"Paddle Inference and the loaded model give different outputs for {program}. The file is "
        "judged against Paddle Inference.",
        stacklevel=2,
    )
    return runner


def _are_alike(first: list[ndarray], second: list[ndarray]) -> bool:
    """Sorted, since boxes with equal scores come in any order."""
    if [y.size for y in first] != [y.size for y in second]:
        return False
    pairs = ((np.sort(y, None).astype(float) for y in pair) for pair in zip(first, second))
    return all(np.abs(a - b).sum() <= 1e-2 * np.abs(b).sum() + 1e-6 for a, b in pairs)


def _with_stand_in(runner: Runner, stand_in: Runner) -> Runner:
    """oneDNN fails on some inputs of a model that it otherwise runs."""

    def run(inputs: Iterable[Feeds]) -> Iterator[list[ndarray]]:
        for chunk in _chunks(inputs):
            try:
                outputs: Iterable[list[ndarray]] = list(runner(chunk))
            except RunnerError:
                outputs = stand_in(chunk)
            yield from outputs

    return run


def file_runner(path: Path, target: str) -> Runner:
    """In the target's runtime. ONNX Runtime stands in for TensorRT."""
    if target == "openvino":
        return _apart("openvino_each", os.path.abspath(path))
    if target == "paddle":
        files = [os.path.abspath(path.with_suffix(end)) for end in (".pdmodel", ".pdiparams")]
        return _apart("paddle_each", files, "on integers")

    def run(inputs: Iterable[Feeds]) -> Iterator[list[ndarray]]:
        session = timed_session(path)
        for feeds in inputs:
            yield session.run(None, {x.name: feeds[x.name] for x in session.get_inputs()})

    return run


def _apart(job: str, *arguments: object) -> Runner:
    return lambda inputs: (
        y for chunk in _chunks(inputs) for y in run_apart(job, *arguments, chunk)
    )


def _chunks(inputs: Iterable[Feeds]) -> Iterator[list[Feeds]]:
    """A runtime loads the file for each job, so a job takes many inputs."""
    chunk: list[Feeds] = []
    size = 0
    for feeds in inputs:
        chunk.append(feeds)
        size += sum(array.nbytes for array in feeds.values())
        if size > _BYTES_AT_ONCE or len(chunk) == _MOST_AT_ONCE:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
