"""What ``calibrate`` and ``finetune`` keep of a pretrained model's accuracy, in exported files.

ResNet-18 learns from the even-numbered photographs and is scored on the others. The recogniser
learns from 64 drawn lines, has its budget measured on 100 more, and is scored on 500 others.
Minutes are of processor time. The peers need ``pip install openvino nncf``.
"""

from __future__ import annotations

import argparse
import copy
import os
import tempfile
import time
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import paddle
from pretrained import Task, nncf_file, openvino_predictor, recogniser, resnet18
from timing import processor

import paddle_qat

# These are found through the path that ``pretrained`` adds.
from resnet18_imagenet import onnx_predictor, paddle_predictor  # isort: skip
from runtime_peer import quantize_with_runtime  # isort: skip

ENDS = [paddle_qat.Rule(name, weight_bits=8, activation_bits=8) for name in ("conv1", "fc")]
FEW_BATCHES = 8
"""What ``calibrate`` gets at 4 bits: 80 photographs."""
# The settings, and whether to finetune.
ROWS = {
    "ResNet-18": {
        "W8A8 calibrate": ({}, False),
        "W4A8 calibrate": ({"weight_bits": 4, "rules": ENDS}, False),
        "W4A8, no target, calibrate": ({"weight_bits": 4, "rules": ENDS, "target": None}, False),
        "W4A8 finetune": ({"weight_bits": 4, "rules": ENDS}, True),
        "W4A4 finetune": ({"weight_bits": 4, "activation_bits": 4, "rules": ENDS}, True),
    },
    "recogniser": {
        "W8A8 calibrate": ({}, False),
        "W8A8 finetune": ({}, True),
        "W4A8 max_drop=2": ({"weight_bits": 4}, True),
    },
}


def budget() -> dict:
    other = recogniser(learning=0, scoring=100, skipped=0)

    def points(model: paddle.nn.Layer) -> float:
        return 100 * other.score(other.answers(paddle_predictor(model)))

    return {"metric": points, "max_drop": 2}


def compare(name: str, task: Task, wanted: list[str], folder: Path) -> None:
    sample, source = task.batches[0][:1], folder / "float.onnx"
    paddle_qat.export(task.model, source, task.spec, inputs=sample)
    in_float = task.answers(onnx_predictor(source))

    def show(label: str, path: Path, start: float) -> None:
        minutes, size = (
            (time.process_time() - start) / 60,
            path.stat().st_size / source.stat().st_size,
        )
        predict = onnx_predictor(path) if path.suffix == ".onnx" else openvino_predictor(path)
        answers = in_float if path == source else task.answers(predict)
        size = f"{size:.2f}" if path.suffix == ".onnx" else ""
        right, same = task.score(answers), np.mean(answers == in_float)
        print(f"{name:12}{label:30}{right:6.1%}{same:10.1%}{size:>6}{minutes:9.1f}", flush=True)

    show("float", source, time.process_time())
    if any("peers" in each or not each for each in wanted):
        for seven_bits in (False, True):
            start, path = time.process_time(), folder / "peer.onnx"
            quantize_with_runtime(source, path, task.batches, seven_bits)
            show("ONNX Runtime's" + ", 7-bit weights" * seven_bits, path, start)
        start = time.process_time()
        show("NNCF, in OpenVINO", nncf_file(source, folder / "nncf.xml", task.batches), start)
    for label, (settings, finetunes) in ROWS[name].items():
        if not any(each in label for each in wanted):
            continue
        start, model = time.process_time(), copy.deepcopy(task.model)
        paddle_qat.quantize(model, sample, **({"target": "onnxruntime"} | settings))
        if finetunes:
            print(
                paddle_qat.finetune(
                    model, task.batches, **(budget() if "max_drop" in label else {})
                )
            )
        else:
            paddle_qat.calibrate(model, task.batches[: None if "W8" in label else FEW_BATCHES])
        paddle_qat.export(model, folder / "ours.onnx", task.spec, inputs=sample)
        show(label, folder / "ours.onnx", start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photographs", type=Path)
    parser.add_argument("--models", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--rows", nargs="+", default=[""], help="'peers', or parts of labels")
    options = parser.parse_args()
    print(f"{processor()}\n{'':42} right  as float  size  minutes")
    for name in options.models:
        task = resnet18(options.photographs) if name == "ResNet-18" else recogniser()
        with tempfile.TemporaryDirectory() as folder:
            compare(name, task, options.rows, Path(folder))


if __name__ == "__main__":
    main()
