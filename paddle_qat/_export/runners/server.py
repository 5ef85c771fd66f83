"""The other end of ``isolated``. It is run as a script, and imports nothing of the package."""

from __future__ import annotations

import functools
import os
import pickle
import statistics
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

_IDLE_SECONDS, _TIMING_SECONDS, _MOST_ROUNDS = 20, 1.5, 15
_KERNEL_FACTS = ("layerType", "originalLayersNames", "runtimePrecision")


def speed_up(run: Callable[[], object], run_in_float: Callable[[], object]) -> float:
    """The median of interleaved rounds, so that a busy machine slows both alike."""

    def seconds(function: Callable[[], object]) -> float:
        start = time.perf_counter()
        function()
        return time.perf_counter() - start

    deadline = time.perf_counter() + _TIMING_SECONDS
    ratios: list[float] = []
    run(), run_in_float()
    while not ratios or (len(ratios) < _MOST_ROUNDS and time.perf_counter() < deadline):
        ratios.append(seconds(run_in_float) / seconds(run))
    return statistics.median(ratios)


def _predictor(config: Any, feeds: list[Any]) -> Any:
    from paddle import disable_signal_handler, inference

    disable_signal_handler()  # After a crash it can wait for good.
    config.disable_glog_info()
    predictor = inference.create_predictor(config)
    names = predictor.get_input_names()
    if len(feeds) != len(names):
        raise ValueError(f"The model takes the inputs {names}, but {len(feeds)} were given.")
    for name, feed in zip(names, feeds):
        predictor.get_input_handle(name).copy_from_cpu(feed.copy(order="C"))
    return predictor


def _predict(config: Any, feeds: list[Any]) -> list[Any]:
    predictor = _predictor(config, feeds)
    predictor.run()
    return [predictor.get_output_handle(n).copy_to_cpu() for n in predictor.get_output_names()]


def _switch(config: Any, name: str) -> bool:
    """Paddle 3.0 knows oneDNN by its older name. Builds for ARM have none, and give False."""
    switch = getattr(config, name, None) or getattr(config, name.replace("onednn", "mkldnn"), None)
    if switch is not None:
        switch()
    return switch is not None


def paddle(files: list[str], feeds: list[Any], onednn: bool) -> list[Any]:
    from paddle import inference

    config = inference.Config(*files)
    if not onednn:
        _switch(config, "disable_onednn")
    return _predict(config, feeds)


def paddle_as_written(files: list[str], feeds: list[Any]) -> list[Any]:
    """A ``.pdmodel`` op for op, in float."""
    from paddle import inference

    config = inference.Config(*files)
    _switch(config, "disable_onednn")
    config.switch_ir_optim(False)
    return _predict(config, feeds)


def paddle_on_integers(
    files: list[str], feeds: list[Any], folder: str
) -> tuple[list[Any], list[bytes]]:
    """Its outputs, and the program that it made of the file. Nothing, without oneDNN."""
    from paddle import inference

    config = inference.Config(*files)
    if not (_switch(config, "enable_onednn") and _switch(config, "enable_onednn_int8")):
        return [], []
    config.set_optim_cache_dir(folder)
    config.enable_save_optim_model(True)
    outputs = _predict(config, feeds)
    return outputs, [path.read_bytes() for path in Path(folder).glob("*.pdmodel")]


def paddle_each(files: list[str], way: str, inputs: list[dict[str, Any]]) -> list[list[Any]]:
    """``way`` is "as written", "in float" with oneDNN, or "on integers"."""
    from paddle import inference

    config = inference.Config(*files)
    _switch(config, "disable_onednn" if way == "as written" else "enable_onednn")
    config.switch_ir_optim(way != "as written")
    if way == "on integers":
        _switch(config, "enable_onednn_int8")
    predictor, outputs = _predictor(config, list(inputs[0].values())), []
    for feeds in inputs:
        for name, feed in feeds.items():
            predictor.get_input_handle(name).copy_from_cpu(feed.copy(order="C"))
        predictor.run()
        handles = map(predictor.get_output_handle, predictor.get_output_names())
        outputs.append([handle.copy_to_cpu() for handle in handles])
    return outputs


def paddle_speed(files: list[str], float_files: list[str], feeds: list[Any]) -> float:
    from paddle import inference

    configs = [inference.Config(*each) for each in (files, float_files)]
    for config in configs:
        _switch(config, "enable_onednn")
    _switch(configs[0], "enable_onednn_int8")
    return speed_up(*(_predictor(config, feeds).run for config in configs))


def _compiled(file: str, feeds: dict[str, Any], **options: Any) -> tuple[Any, dict[str, Any]]:
    """The model, and the feeds that it has kept an input for."""
    # Importing OpenVINO reports to Intel unless this package is missing.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    options["INFERENCE_PRECISION_HINT"] = "f32"
    model = openvino.Core().compile_model(file, "CPU", options)
    used = {name for port in model.inputs for name in port.get_names()}
    return model, {name: feed for name, feed in feeds.items() if name in used}


def openvino_speed(files: list[str], feeds: dict[str, Any]) -> float:
    compiled = (_compiled(file, feeds, INFERENCE_NUM_THREADS=1) for file in files)
    return speed_up(*(functools.partial(model, used) for model, used in compiled))


def openvino_over_onnxruntime(file: str, other: str, feeds: dict[str, Any]) -> float:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(other, options, ["CPUExecutionProvider"])
    own = {x.name: feeds[x.name] for x in session.get_inputs()}
    model, used = _compiled(file, feeds, INFERENCE_NUM_THREADS=1)
    return speed_up(functools.partial(model, used), functools.partial(session.run, None, own))


def openvino_each(file: str, inputs: list[dict[str, Any]]) -> list[list[Any]]:
    model, used = _compiled(file, inputs[0])
    results = (model({name: feeds[name] for name in used}) for feeds in inputs)
    return [[result[port].copy() for port in model.outputs] for result in results]


def openvino(file: str, feeds: dict[str, Any]) -> tuple[list[Any], list[dict[str, str]]]:
    """Its outputs, and what it says of each kernel."""
    model, used = _compiled(file, feeds)
    results = model(used)
    kernels = [
        {key: op.get_rt_info()[key].astype(str) for key in _KERNEL_FACTS}
        for op in model.get_runtime_model().get_ordered_ops()
    ]
    return [results[port].copy() for port in model.outputs], kernels


def serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Paddle prints.
    while True:
        idle = threading.Timer(_IDLE_SECONDS, os._exit, [0])
        idle.daemon = True
        idle.start()
        job, arguments = pickle.load(sys.stdin.buffer)
        idle.cancel()
        try:
            answer: Any = globals()[job](*arguments)
        except Exception as error:
            answer = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    serve()
