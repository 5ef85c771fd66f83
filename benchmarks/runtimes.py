"""Speed and accuracy in Paddle Inference and OpenVINO, beside each one's own quantizer.

It needs ``pip install openvino nncf``, and PaddleClas for PP-LCNet as ``suite_models.py`` does.
Eight batches calibrate, and other inputs score. PP-LCNet has random weights.
"""

from __future__ import annotations

import argparse
import copy
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import paddle
from pretrained import Predictor, Task, nncf_file, openvino_predictor, tasks
from timing import interleaved, processor, ratio

import paddle_qat

# The built-in writes its integer form only from a process that starts without PIR.
BUILT_IN = """
import sys, numpy, paddle
model = paddle.vision.models.resnet18()
model.set_state_dict(paddle.load(sys.argv[1] + ".pdparams"))
qat = paddle.quantization.ImperativeQuantAware(
    weight_quantize_type="channel_wise_abs_max", onnx_format=True
)
qat.quantize(model)
model.train()
for layer in model.sublayers():
    if isinstance(layer, paddle.nn.BatchNorm2D):
        layer.eval()
with paddle.no_grad():
    for batch in numpy.load(sys.argv[1] + ".npy"):
        model(paddle.to_tensor(batch))
qat.save_quantized_model(model, sys.argv[1], [paddle.static.InputSpec([None, 3, 224, 224])])
"""


def paddle_predictor(program: Path) -> Predictor:
    config = paddle.inference.Config(str(program), str(program.with_suffix(".pdiparams")))
    config.disable_glog_info()
    config.set_cpu_math_library_num_threads(1)
    config.enable_onednn()
    if program.suffix == ".pdmodel":
        config.enable_onednn_int8()
    predictor = paddle.inference.create_predictor(config)

    def predict(batch: np.ndarray) -> np.ndarray:
        predictor.get_input_handle(predictor.get_input_names()[0]).copy_from_cpu(batch)
        predictor.run()
        return predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu()

    return predict


def built_in_file(task: Task, batches: list[np.ndarray], prefix: Path) -> Path:
    paddle.save(task.model.state_dict(), f"{prefix}.pdparams")
    np.save(f"{prefix}.npy", np.stack(batches))
    environment = os.environ | {"FLAGS_enable_pir_api": "0"}
    subprocess.run([sys.executable, "-c", BUILT_IN, prefix], env=environment, check=True)
    return prefix.with_suffix(".pdmodel")


def compare(name: str, task: Task, target: str, folder: Path, rounds: int) -> None:
    sample, suffix = task.batches[0][:1], "" if target == "paddle" else ".onnx"
    batches = task.batches[:8]
    model = paddle_qat.quantize(copy.deepcopy(task.model), sample, target=target)
    paddle_qat.calibrate(model, batches)
    files = {
        label: paddle_qat.export(each, folder / f"{label}{suffix}", task.spec, inputs=sample).files[
            0
        ]
        for label, each in (("float", task.model), ("ours", model))
    }
    if target == "openvino":
        files["NNCF"] = nncf_file(files["float"], folder / "nncf.xml", batches)
    elif name == "ResNet-18":
        files["built-in"] = built_in_file(task, batches, folder / "built_in")
    open_file = paddle_predictor if target == "paddle" else openvino_predictor
    predictors = {label: open_file(path) for label, path in files.items()}
    seconds = interleaved({label: partial(p, sample) for label, p in predictors.items()}, rounds)
    answers = {label: task.answers(predict) for label, predict in predictors.items()}
    simulate = paddle.no_grad()(lambda x: model(paddle.to_tensor(x)).numpy())
    simulated = task.answers(simulate) if (name, target) == ("ResNet-18", "paddle") else None
    for label, own in answers.items():
        line = f"{target:10}{name:12}{label:10}{ratio(seconds['float'], seconds[label]):22}"
        if len(own):
            line += f"{task.score(own):7.1%}{np.mean(own == answers['float']):10.1%}"
            line += (
                f"{np.mean(own == simulated):11.1%}"
                if label == "ours" and simulated is not None
                else ""
            )
        print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photographs", type=Path)
    parser.add_argument("--targets", nargs="+", default=["paddle", "openvino"])
    parser.add_argument("--models", nargs="+", default=["ResNet-18", "recogniser", "PP-LCNet"])
    parser.add_argument("--rounds", type=int, default=60)
    options = parser.parse_args()
    print(f"{processor()}\n{'':32}{'speed over float':22}  right  as float  as Paddle")
    for name in options.models:
        task = tasks(options.photographs)[name]()
        for target in options.targets:
            with tempfile.TemporaryDirectory() as folder:
                compare(name, task, target, Path(folder), options.rounds)


if __name__ == "__main__":
    main()
