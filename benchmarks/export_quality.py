"""Size, agreement and one-thread speed of exported models, beside ONNX Runtime's own quantizer.

Even-numbered photographs calibrate and odd-numbered ones score. MobileNetV2 has random weights,
so only its size and speed are given.
"""

from __future__ import annotations

import argparse
import copy
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import paddle
from paddle import nn
from timing import interleaved, processor, ratio

import paddle_qat

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import resnet18_imagenet as example
from runtime_peer import quantize_with_runtime

# Weight bits, target and signed_weights.
VARIANTS = {
    "8 bits": (8, None, None),
    "8 bits, with the target": (8, "onnxruntime", None),
    "8 bits, all signed": (8, None, True),
    "8 bits, all unsigned": (8, None, False),
    "7 bits": (7, None, None),
    "4 bits": (4, None, None),
}


def compare(
    float_model: nn.Layer, calibration: np.ndarray, held_out: np.ndarray, folder: Path, rounds: int
) -> None:
    paths, simulated, kernels = {"float": folder / "float.onnx"}, {}, {}
    paddle_qat.export(float_model, paths["float"], example.INPUT_SPEC)
    models = {}
    for name, (bits, target, signed) in VARIANTS.items():
        if (bits, target) not in models:
            model = paddle_qat.quantize(
                copy.deepcopy(float_model), calibration[:1], target=target, weight_bits=bits
            )
            paddle_qat.calibrate(model, example.in_batches(calibration))
            predict = example.paddle_predictor(model)
            models[bits, target] = (
                model,
                example.classes(predict, held_out, name) if len(held_out) else None,
            )
        model, simulated[name] = models[bits, target]
        paths[name] = folder / f"{name}.onnx"
        result = paddle_qat.export(model, paths[name], example.INPUT_SPEC, signed_weights=signed)
        integer = len(result.integer_layers)
        kernels[name] = f"{integer}/{integer + len(result.float_layers)}"
    for name, seven_bits in (
        ("its quantizer, 8 bits, signed", False),
        ("its quantizer, 7 bits", True),
    ):
        paths[name] = folder / f"{name}.onnx"
        quantize_with_runtime(
            paths["float"], paths[name], example.in_batches(calibration), seven_bits
        )

    predictors = {name: example.onnx_predictor(path) for name, path in paths.items()}
    seconds = interleaved({n: partial(p, calibration[:1]) for n, p in predictors.items()}, rounds)
    reference = example.classes(predictors["float"], held_out, "float") if len(held_out) else None
    print(f"{'':30} size   speed over float      integer  same top-1 as: Paddle, float")
    for name, path in paths.items():
        size = path.stat().st_size / paths["float"].stat().st_size
        speed = ratio(seconds["float"], seconds[name])
        line = f"{name:30} {size:.3f}  {speed:20}  {kernels.get(name, ''):7}"
        if len(held_out):
            guesses = example.classes(predictors[name], held_out, name)
            own = f"{np.mean(guesses == simulated[name]):.1%}" if name in simulated else ""
            line += f"  {own:>21}  {np.mean(guesses == reference):.1%}"
        print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="photographs")
    parser.add_argument("--rounds", type=int, default=100)
    options = parser.parse_args()
    images, _ = example.load_photographs(options.folder)
    paddle.seed(0)
    mobilenet = paddle.vision.models.mobilenet_v2()
    with paddle.no_grad():  # Without real BatchNorm statistics its activations vanish.
        for batch in example.in_batches(images[:120], 4):
            mobilenet(paddle.to_tensor(batch))
    print(processor())
    with tempfile.TemporaryDirectory() as folder:
        print("ResNet-18")
        compare(example.load_resnet18(), images[::2], images[1::2], Path(folder), options.rounds)
        print("MobileNetV2")
        compare(mobilenet.eval(), images[:20], images[:0], Path(folder), options.rounds)


if __name__ == "__main__":
    main()
