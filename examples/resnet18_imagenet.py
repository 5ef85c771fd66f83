"""Quantize a pretrained ResNet-18 on unlabelled photographs and export it as an integer model.

Half of the folder's photographs calibrate the model; the other half compare it with float.
The weights are timm/resnet18.a1_in1k (Ross Wightman and others), from Hugging Face.
"""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Callable
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnxruntime
import paddle
from huggingface_hub import hf_hub_download
from image_files import open_rgb
from paddle import nn
from PIL import Image, ImageOps
from safetensors.numpy import load_file
from tqdm import tqdm

import paddle_qat

SIZE = 224
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
INPUT_SPEC = [paddle.static.InputSpec([None, 3, SIZE, SIZE], "float32", "images")]


def load_resnet18() -> nn.Layer:
    state = {}
    for key, value in load_file(
        hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    ).items():
        if not key.endswith("num_batches_tracked"):
            name = key.replace("running_mean", "_mean").replace("running_var", "_variance")
            state[name] = value.T.copy() if key == "fc.weight" else value
    model = paddle.vision.models.resnet18()
    if (unmatched := model.set_state_dict(state)) != ([], []):
        raise ValueError(f"The weights do not fit ResNet-18: {unmatched}")
    model.eval()
    return model


def read_photograph(path: Path) -> np.ndarray:
    image = ImageOps.fit(open_rgb(path), (SIZE, SIZE), Image.Resampling.BICUBIC)
    return ((np.asarray(image, "float32") / 255 - MEAN) / DEVIATION).transpose(2, 0, 1)


def load_photographs(folder: Path) -> tuple[np.ndarray, np.ndarray | None]:
    """The photographs, and their classes if every file is named after its ImageNet class index."""
    paths = sorted(
        path
        for path in Path(folder).rglob("*")
        if path.suffix.lower() in (".jpg", ".jpeg", ".png", ".bmp", ".webp")
        and not path.name.startswith(".")
    )
    if len(paths) < 2:
        raise ValueError(f"{folder} must be a folder with at least two JPEG or PNG photographs.")
    is_labelled = all(path.stem.isdecimal() and int(path.stem) < 1000 for path in paths)
    labels = np.array([int(path.stem) for path in paths]) if is_labelled else None
    return np.stack([read_photograph(path) for path in paths]), labels


def in_batches(images: np.ndarray, size: int = 10) -> list[np.ndarray]:
    return [images[start : start + size] for start in range(0, len(images), size)]


def classes(
    predict: Callable[[np.ndarray], np.ndarray], images: np.ndarray, title: str
) -> np.ndarray:
    batches = tqdm(in_batches(images), title, leave=False, mininterval=1)
    return np.concatenate([predict(batch).argmax(axis=1) for batch in batches])


def paddle_predictor(model: nn.Layer) -> Callable[[np.ndarray], np.ndarray]:
    return paddle.no_grad()(lambda batch: model(paddle.to_tensor(batch)).numpy())


def onnx_predictor(path: Path, threads: int = 1) -> Callable[[np.ndarray], np.ndarray]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
    return lambda batch: session.run(None, {session.get_inputs()[0].name: batch})[0]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="photographs; 123.jpg is taken to be class 123")
    parser.add_argument("--weight-bits", type=int, choices=range(1, 17), default=8, metavar="1..16")
    parser.add_argument(
        "--adapt-weights",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="round weights to suit the photographs, which takes a minute or two",
    )
    parser.add_argument("--report", type=Path, help="write a report to this .html or .json file")
    parser.add_argument("--output", type=Path, default=Path("resnet18.onnx"))
    options = parser.parse_args(argv)
    if options.output.suffix != ".onnx":
        parser.error("--output must end in .onnx")
    if options.report and options.report.suffix not in (".html", ".json"):
        parser.error("--report must end in .html or .json")
    try:
        images, labels = load_photographs(options.folder)
    except ValueError as error:
        sys.exit(f"error: {error}")
    calibration, held_out = images[::2], images[1::2]

    model = load_resnet18()
    predicted = {"float": classes(paddle_predictor(model), held_out, "float")}
    # The first and the last layer are small, and lose the most below 8 bits.
    ends = [paddle_qat.Rule(name, weight_bits=8) for name in ("conv1", "fc")]
    rules = ends if options.weight_bits < 7 else []
    paddle_qat.quantize(model, calibration[:1], weight_bits=options.weight_bits, rules=rules)
    paddle_qat.calibrate(model, in_batches(calibration), adapt_weights=options.adapt_weights)
    if options.report:
        paddle_qat.summary(model, [calibration[:8]]).save(options.report)
    predicted["quantized"] = classes(paddle_predictor(model), held_out, "quantized")
    print(paddle_qat.export(model, options.output, INPUT_SPEC, inputs=held_out[:2]))
    predicted["exported"] = classes(onnx_predictor(options.output), held_out, "exported")

    print(f"on {len(held_out)} photographs that were not used to calibrate:")
    for name in ("quantized", "float"):
        print(
            f"exported agrees with {name}: {np.mean(predicted['exported'] == predicted[name]):.1%}"
        )
    if labels is not None:
        for name, guesses in predicted.items():
            print(f"{name} top-1: {np.mean(guesses == labels[1::2]):.1%}")


if __name__ == "__main__":
    main()
