"""The pretrained models that accuracy is measured on, their data, and OpenVINO's side."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import paddle
from paddle import nn

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import ppocr_files
import resnet18_imagenet
import text_lines
from resnet18_imagenet import in_batches

# Neither OpenVINO nor NNCF may report to Intel.
sys.modules["openvino_telemetry"] = None
os.environ["NNCF_CI"] = "1"

Predictor = Callable[[np.ndarray], np.ndarray]


@dataclass
class Task:
    model: nn.Layer
    spec: list[paddle.static.InputSpec]
    batches: list[np.ndarray]
    """Unlabelled, to learn from."""
    inputs: np.ndarray
    truths: np.ndarray
    """Held out, to score on."""
    read: Callable[[np.ndarray], object] = np.argmax

    def answers(self, predict: Predictor) -> np.ndarray:
        batches = in_batches(self.inputs, 5)
        return np.array([self.read(row) for batch in batches for row in predict(batch)])

    def score(self, answers: np.ndarray) -> float:
        return float(np.mean(answers == self.truths))


def resnet18(photographs: Path) -> Task:
    images, labels = resnet18_imagenet.load_photographs(photographs)
    if labels is None:
        sys.exit("error: name each photograph after its ImageNet class, such as 123.jpg")
    model, spec = resnet18_imagenet.load_resnet18(), resnet18_imagenet.INPUT_SPEC
    return Task(model, spec, in_batches(images[::2]), images[1::2], labels[1::2])


def recogniser(learning: int = 64, scoring: int = 500, skipped: int = 500) -> Task:
    model, alphabet = (
        ppocr_files.load("rec"),
        ppocr_files.alphabet_of(ppocr_files.rapidocr_file("rec")),
    )
    lines = text_lines.draw_lines(skipped + scoring + learning, text_lines.find_fonts(None))[
        skipped:
    ]
    pixels = np.stack([line.pixels() for line in lines])

    def read(scores: np.ndarray) -> str:
        return "".join(ppocr_files.decode(scores.argmax(-1), alphabet).split())

    texts = np.array(["".join(line.text.split()) for line in lines[:scoring]])
    spec = [paddle.static.InputSpec([None, *pixels.shape[1:]], "float32", "x")]
    return Task(model, spec, in_batches(pixels[scoring:], 4), pixels[:scoring], texts, read)


def lcnet() -> Task:
    from suite_models import built

    images = paddle.randn([4, 3, 224, 224])
    model, nothing = built("PPLCNet_x1_0", images), np.zeros(0)
    return Task(model, resnet18_imagenet.INPUT_SPEC, [images.numpy()], nothing, nothing)


def tasks(photographs: Path) -> dict[str, Callable[[], Task]]:
    return {
        "ResNet-18": partial(resnet18, photographs),
        "recogniser": recogniser,
        "PP-LCNet": lcnet,
    }


def openvino_predictor(path: Path) -> Predictor:
    import openvino

    options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    request = openvino.Core().compile_model(str(path), "CPU", options).create_infer_request()
    return lambda batch: request.infer([batch])[0]


def nncf_file(source: Path, target: Path, batches: list[np.ndarray]) -> Path:
    """NNCF's default post-training quantization."""
    import nncf
    import openvino

    examples = [example[None] for batch in batches for example in batch]
    model = openvino.Core().read_model(str(source))
    quantized = nncf.quantize(model, nncf.Dataset(examples), subset_size=len(examples))
    openvino.save_model(quantized, str(target), compress_to_fp16=False)
    return target
