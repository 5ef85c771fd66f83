"""PP-OCRv4's recogniser at low bits, trained with its CTC loss in a plain loop, on drawn lines.

Ours and Paddle's built-in get the same batches, steps and optimizer, with every layer quantized.
"""

from __future__ import annotations

import argparse
import os
import time

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import paddle
from paddle import nn
from paddle.quantization import ImperativeQuantAware
from pretrained import recogniser
from tqdm import tqdm

import paddle_qat

# These are found through the path that ``pretrained`` adds.
import ppocr_files  # isort: skip
import text_lines  # isort: skip

BATCH, RATE, FIRST_LINE = 8, 1e-4, 1100
Batch = tuple[np.ndarray, list[list[int]]]


def labelled_batches(count: int) -> list[Batch]:
    """Lines that follow those which are scored."""
    alphabet = ppocr_files.alphabet_of(ppocr_files.rapidocr_file("rec"))
    index = {character: at for at, character in enumerate(alphabet)}
    lines = text_lines.draw_lines(FIRST_LINE + count * BATCH, text_lines.find_fonts(None))
    groups = (lines[start : start + BATCH] for start in range(FIRST_LINE, len(lines), BATCH))
    return [
        (np.stack([x.pixels() for x in group]), [[index[c] for c in x.text] for x in group])
        for group in groups
    ]


def train(model: nn.Layer, batches: list[Batch]) -> None:
    rate = paddle.optimizer.lr.CosineAnnealingDecay(RATE, len(batches))
    optimizer = paddle.optimizer.Adam(rate, parameters=model.parameters())
    model.train()
    for pixels, texts in tqdm(batches, leave=False, mininterval=30):
        scores = (model(paddle.to_tensor(pixels)) + 1e-12).log().transpose([1, 0, 2])
        lengths = [len(text) for text in texts]
        labels = paddle.to_tensor([x + [0] * (max(lengths) - len(x)) for x in texts], "int32")
        frames = paddle.full([len(texts)], scores.shape[0], "int64")
        nn.functional.ctc_loss(scores, labels, frames, paddle.to_tensor(lengths)).backward()
        optimizer.step()
        optimizer.clear_grad()
        rate.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--activation-bits", type=int, nargs="+", default=[8, 4])
    options = parser.parse_args()
    task, batches = recogniser(scoring=300), labelled_batches(options.steps)

    @paddle.no_grad()
    def right(model: nn.Layer) -> str:
        model.eval()
        return f"{task.score(task.answers(lambda x: model(paddle.to_tensor(x)).numpy())):.1%}"

    print("float:", right(task.model), flush=True)
    for bits in options.activation_bits:
        model, start = ppocr_files.load("rec"), time.process_time()
        settings = {"weight_bits": 4, "activation_bits": bits}
        paddle_qat.quantize(model, task.batches[0], target="onnxruntime", **settings)
        paddle_qat.calibrate(model, task.batches)
        print(f"W4A{bits}, ours, calibrated: {right(model)}", flush=True)
        train(model, batches)
        minutes = (time.process_time() - start) / 60
        print(f"W4A{bits}, ours, trained: {right(model)} in {minutes:.1f} minutes", flush=True)
        model = ppocr_files.load("rec")
        ImperativeQuantAware(weight_quantize_type="channel_wise_abs_max", **settings).quantize(
            model
        )
        train(model, batches)
        print(f"W4A{bits}, built-in, trained: {right(model)}", flush=True)


if __name__ == "__main__":
    main()
