"""Quantize PP-OCR's text recogniser alone, and compare the files that result.

It calibrates, trains briefly towards the float model, exports, and then reads lines that took no
part in any of that. The lines are drawn here unless you give your own.
"""

from __future__ import annotations

import argparse
import time
from pathlib import Path

import numpy as np
import onnxruntime
import paddle
import ppocr_files
import text_lines
from paddle import nn
from runtime_peer import quantize_with_runtime
from text_lines import Line
from tqdm import tqdm

import paddle_qat

BATCH_SIZE = 4
BASELINE = "RapidOCR's float file"


def in_batches(lines: list[Line]) -> list[np.ndarray]:
    parts = (lines[at : at + BATCH_SIZE] for at in range(0, len(lines), BATCH_SIZE))
    return [np.stack([line.pixels() for line in part]) for part in parts]


def quantize(model: nn.Layer, calibration: list[np.ndarray], training: list[np.ndarray]) -> None:
    distill = paddle_qat.Distillation(model)
    paddle_qat.quantize(model, calibration[0][:1], target="onnxruntime")
    paddle_qat.calibrate(model, calibration, adapt_weights=True)

    paddle_qat.freeze(model)  # A few small batches would only spoil the ranges and statistics.
    model.train()
    rate = paddle.optimizer.lr.CosineAnnealingDecay(3e-6, max(len(training), 1))
    optimizer = paddle.optimizer.Adam(rate, parameters=model.parameters())
    for batch in tqdm(training, "train", leave=False):
        images = paddle.to_tensor(batch)
        distill(model(images), images).backward()
        optimizer.step()
        optimizer.clear_grad()
        rate.step()
    model.eval()


def open_session(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])


def is_right(text: str, line: Line) -> bool:
    """PaddleOCR scores whole lines, and leaves spaces out."""
    return "".join(text.split()) == "".join(line.text.split())


def compare(files: dict[str, Path], lines: list[Line], alphabet: list[str]) -> str:
    """All files read each line in turn, so that a busy machine slows them alike."""
    sessions = {name: open_session(path) for name, path in files.items()}
    right: dict[str, list[bool]] = {name: [] for name in files}
    seconds: dict[str, list[float]] = {name: [] for name in files}
    shuffler = np.random.default_rng(0)
    for line in tqdm(lines, "read", leave=False, mininterval=1):
        feeds = {"x": line.pixels()[None]}
        for name in shuffler.permutation(list(files)):
            start = time.perf_counter()
            scores = sessions[name].run(None, feeds)[0][0]
            seconds[name].append(time.perf_counter() - start)
            right[name].append(is_right(ppocr_files.decode(scores.argmax(-1), alphabet), line))
    rows = [f"{f'On {len(lines)} other lines':30}Lines right  Speed over RapidOCR's  Size"]
    for name, path in files.items():
        speed = np.median(np.divide(seconds[BASELINE], seconds[name]))
        size = path.stat().st_size / 1e6
        rows.append(f"{name:30}{np.mean(right[name]):11.1%}  {speed:21.2f}  {size:4.1f} MB")
    return "\n".join(rows)


def check_is_the_same(given: Path, own: Path, batch: np.ndarray) -> None:
    try:
        outputs = [open_session(path).run(None, {"x": batch})[0] for path in (given, own)]
    except Exception as error:
        raise ValueError(f"{given} cannot be run as a recogniser: {error}") from None
    if outputs[0].shape != outputs[1].shape or not np.allclose(*outputs, atol=0.01):
        raise ValueError(f"{given} is another recogniser. Give its inference folder as --rec.")


def split_lines(options: argparse.Namespace) -> list[list[Line]]:
    """Those that calibrate, train and score. Of too few, half score."""
    counts = np.array([options.calibration_lines, options.training_lines, options.test_lines])
    if options.labels is None:
        lines = text_lines.draw_lines(counts.sum(), text_lines.find_fonts(options.fonts))
    else:
        # An image that is listed twice must not end up on both sides.
        listed = text_lines.read_label_file(options.labels, options.data_dir)
        lines = list({line.image: line for line in listed}.values())
        lines = [lines[index] for index in np.random.default_rng(0).permutation(len(lines))]
    if len(lines) < 2:
        raise ValueError(f"{options.labels} must list at least two images, not {len(lines)}.")
    learning = min(counts[:2].sum(), max(len(lines) - counts[2], len(lines) // 2))
    first = min(counts[0], learning)
    parts = [lines[:first], lines[first:learning], lines[learning : learning + counts[2]]]
    for line in parts[2]:
        line.pixels()  # A broken image should stop the run now, not after training.
    return parts


def run(options: argparse.Namespace, folder: Path) -> None:
    calibration, training, held_out = split_lines(options)
    batches, training_batches = in_batches(calibration), in_batches(training)
    folder, output = options.keep or folder, options.output or Path("ppocr_recognition.onnx")
    model = ppocr_files.load("rec", options.rec)
    metadata = ppocr_files.recogniser_metadata(options.rec, options.characters)
    shipped = options.model or (
        folder / "float.onnx" if options.rec else ppocr_files.rapidocr_file("rec")
    )
    files = {
        BASELINE: shipped,
        "Float": folder / "float.onnx",
        "Ours, default": output,
        "Ours, signed_weights=True": folder / "signed.onnx",
        "ONNX Runtime's own quantizer": folder / "peer.onnx",
    }
    paddle_qat.export(model, files["Float"], metadata=metadata)
    alphabet = ppocr_files.alphabet_of(files["Float"])
    check_is_the_same(shipped, files["Float"], batches[0])
    quantize_with_runtime(files["Float"], files["ONNX Runtime's own quantizer"], batches)

    quantize(model, batches, training_batches)
    print(paddle_qat.export(model, output, metadata=metadata))
    signed = files["Ours, signed_weights=True"]
    paddle_qat.export(model, signed, metadata=metadata, signed_weights=True)
    print(compare(files, held_out, alphabet))
