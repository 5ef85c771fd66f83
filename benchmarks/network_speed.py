"""Speed in ONNX Runtime of LeNet and of each PP-OCR network, at small and at real sizes.

FOLDER is what ``./run ppocr PICTURES`` wrote. Speeds are over our float export, which is the
fastest float file.
"""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import paddle
from timing import interleaved, processor, ratio

import paddle_qat

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import ppocr_files
from resnet18_imagenet import onnx_predictor
from runtime_peer import quantize_with_runtime

SHAPES = {
    "LeNet": [(128, 1, 28, 28)],
    "cls": [(1, 3, 48, 192), (6, 3, 48, 192)],
    "det": [(1, 3, 320, 320), (1, 3, 960, 736)],
    "rec": [(1, 3, 48, 320), (6, 3, 48, 640)],
}


def noise(shape: tuple[int, ...]) -> np.ndarray:
    return np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)


def files_of(name: str, folder: Path, scratch: Path) -> dict[str, Path]:
    own, peer, x = scratch / "float.onnx", scratch / "peer.onnx", noise(SHAPES[name][0])
    if name == "LeNet":
        model, files = paddle.vision.models.LeNet(), {"float": own, "ours": scratch / "ours.onnx"}
        paddle_qat.export(model, own, [x])
        paddle_qat.calibrate(paddle_qat.quantize(model, x, target="onnxruntime"), [x])
        paddle_qat.export(model, files["ours"], [x])
    else:
        paddle_qat.export(ppocr_files.load(name), own)
        files = {"float": own, "ours": folder / name / "inference.onnx"}
    quantize_with_runtime(own, peer, [x])
    return files | {"peer": peer}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    options = parser.parse_args()
    print(f"{processor()}\n{'Speed over float':28}threads  {'ours':22}its quantizer")
    for name, shapes in SHAPES.items():
        with tempfile.TemporaryDirectory() as scratch:
            files = files_of(name, options.folder, Path(scratch))
            for threads in options.threads:
                predictors = {kind: onnx_predictor(path, threads) for kind, path in files.items()}
                for shape, rounds in zip(shapes, (40, 9)):
                    runs = {kind: partial(run, noise(shape)) for kind, run in predictors.items()}
                    seconds = interleaved(runs, rounds, warm_up=1)
                    ours, peer = (ratio(seconds["float"], seconds[x]) for x in ("ours", "peer"))
                    print(f"{name:6}{shape!s:22}{threads:<9}{ours:22}{peer}", flush=True)


if __name__ == "__main__":
    main()
