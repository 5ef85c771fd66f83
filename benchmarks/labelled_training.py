"""What training adds to ``calibrate``: float, calibrated and trained, scored on the exported file.

Each row follows the recipe of the manual, with every layer quantized and every default. A seed
draws the data to learn from. The data to score on is held out, and the same for all seeds.
"""

from __future__ import annotations

import argparse
import copy
import itertools
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnxruntime
import paddle
from paddle import nn
from paddle.nn import functional as F
from pretrained import recogniser
from timing import processor
from zoo_models import MODELS

import paddle_qat
from paddle_qat._command.progress import Progress
from paddle_qat._command.route import Route, Settings
from paddle_qat._command.split import split_examples
from paddle_qat._judging.running import file_runner
from paddle_qat._pictures.files import read_characters

# These are found through the path that ``pretrained`` adds.
import ppocr_files  # isort: skip
import text_lines  # isort: skip

FIRST_LINE = 1100
"""The lines before it are those that are scored."""


@dataclass
class Row:
    model: nn.Layer
    settings: dict[str, Any]
    batches: Callable[[int], Iterator[tuple[Any, Any]]]
    """For a seed, endless inputs with their labels."""
    loss: Callable[[Any, Any], paddle.Tensor] | None
    """``None`` for ``Distillation``."""
    score: Callable[[Any], float]
    """Of export's result."""
    steps: int
    rates: Sequence[float]
    calibration_batches: int
    spec: list[Any] = field(default_factory=list)
    trains_float: bool = False


def session(result: Any) -> Callable[[np.ndarray], np.ndarray]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    runner = onnxruntime.InferenceSession(str(result.files[0]), options)
    return lambda x: runner.run(None, {runner.get_inputs()[0].name: x})[0]


def drawn(items: Sequence[Any], size: int, seed: int) -> Iterator[list[Any]]:
    random = np.random.default_rng(seed)
    while True:
        order = random.permutation(len(items))
        yield from ([items[i] for i in order[at : at + size]] for at in range(0, len(order), size))


def directions(data: Path) -> Row:
    lines = text_lines.draw_lines(FIRST_LINE + 1920, text_lines.find_fonts(None))

    def labelled(group: list[text_lines.Line]) -> tuple[np.ndarray, np.ndarray]:
        labels, pixels = np.arange(len(group)) % 2, []
        for line, label in zip(group, labels):
            image = line.image.rotate(180 * label)
            image = image.resize((min(image.width, 4 * image.height), image.height))
            pixels.append(line._replace(image=image).pixels()[:, :, :192])
        return np.stack(pixels), labels

    pixels, labels = labelled(lines[:1000])

    def score(result: Any) -> float:
        scores = np.concatenate(list(map(session(result), np.split(pixels, 50))))
        return float(np.mean(scores.argmax(1) == labels))

    return Row(
        ppocr_files.load("cls"),
        {"target": "onnxruntime", "weight_bits": 4, "activation_bits": 4},
        lambda seed: map(labelled, drawn(lines[FIRST_LINE:], 16, seed)),
        lambda y, labels: F.nll_loss((y + 1e-12).log(), paddle.to_tensor(labels)),
        score,
        steps=60,
        rates=(1e-3, 1e-4, 1e-5),
        calibration_batches=8,
        trains_float=True,
    )


def ctc_loss(probabilities: paddle.Tensor, texts: list[list[int]]) -> paddle.Tensor:
    scores, lengths = (probabilities + 1e-12).log().transpose([1, 0, 2]), [len(x) for x in texts]
    labels = paddle.to_tensor([x + [0] * (max(lengths) - len(x)) for x in texts], "int32")
    frames = paddle.full([len(texts)], scores.shape[0], "int64")
    return F.ctc_loss(scores, labels, frames, paddle.to_tensor(lengths))


def drawn_lines(data: Path) -> Row:
    task = recogniser(learning=1, scoring=200)
    lines = text_lines.draw_lines(FIRST_LINE + 2000, text_lines.find_fonts(None))[FIRST_LINE:]
    alphabet = ppocr_files.alphabet_of(ppocr_files.rapidocr_file("rec"))
    index = {character: at for at, character in enumerate(alphabet)}

    def labelled(group: list[text_lines.Line]) -> tuple[np.ndarray, list[list[int]]]:
        return np.stack([x.pixels() for x in group]), [[index[c] for c in x.text] for x in group]

    return Row(
        task.model,
        {"weight_bits": 4, "activation_bits": 4},
        lambda seed: map(labelled, drawn(lines, 4, seed)),
        ctc_loss,
        lambda result: task.score(task.answers(session(result))),
        steps=180,
        rates=(3e-4,),
        calibration_batches=20,
        spec=task.spec,
    )


def distilled(name: str, data: Path, bits: int, steps: int, rate: float) -> Row:
    """The score is the agreement with float, as ``paddle-qat`` judges it."""
    entry = MODELS[name](data)
    model = paddle_qat.load_inference_model(entry.folder)
    learning, held_out = (
        folder and paddle_qat.load_pictures(model, folder, config=entry.config)
        for folder in (entry.pictures, entry.held_out)
    )
    split = split_examples(learning.examples, held_out and held_out.examples)
    labels = read_characters(entry.characters) if entry.characters else learning.meaning.labels
    route = Route(
        entry.folder,
        replace(learning.meaning, labels=labels),
        split._replace(reporting=split.reporting[:200]),
        Settings(),
        Progress("", True),
    )
    return Row(
        model,
        {"target": "onnxruntime", "weight_bits": bits},
        lambda seed: ((x.feeds(), None) for (x,) in drawn(split.learning, 1, seed)),
        None,
        lambda result: (
            route.reporting.verdict_on(file_runner(result.files[0], "onnxruntime")).agreement
        ),
        steps,
        (rate,),
        calibration_batches=32,
    )


ROWS: dict[str, Callable[[Path], Row]] = {
    "directions": directions,
    "ocr4-rec": drawn_lines,
    "ocr3-rec": lambda data: distilled("ocr3-rec", data, 8, 200, 1e-5),
    "picodet": lambda data: distilled("picodet", data, 4, 400, 1e-4),
}


def trained(model: nn.Layer, row: Row, rate: float, seed: int) -> nn.Layer:
    model = copy.deepcopy(model).train()
    distill = None if row.loss else paddle_qat.Distillation(model)
    schedule = paddle.optimizer.lr.CosineAnnealingDecay(rate, row.steps)
    optimizer = paddle.optimizer.Adam(schedule, parameters=model.parameters())
    for inputs, labels in itertools.islice(row.batches(seed), row.steps):
        outputs = model(inputs)
        (row.loss(outputs, labels) if row.loss else distill(outputs, inputs)).backward()
        optimizer.step()
        optimizer.clear_grad()
        schedule.step()
    return model.eval()


def scored(model: nn.Layer, row: Row) -> float:
    with tempfile.TemporaryDirectory() as folder:
        return row.score(paddle_qat.export(model, Path(folder, "m.onnx"), row.spec or None))


def report(name: str, row: Row, seeds: Sequence[int]) -> None:
    print(f"{name}, {row.settings}, {row.steps} steps; float: {scored(row.model, row):.1%}")
    results: dict[str, list[float]] = {}
    for seed in seeds:
        start, model = time.process_time(), copy.deepcopy(row.model)
        batches = [x for x, _ in itertools.islice(row.batches(seed), row.calibration_batches)]
        paddle_qat.calibrate(paddle_qat.quantize(model, batches[0], **row.settings), batches)
        own = {"calibrated": scored(model, row)}
        for rate in row.rates:
            own[f"trained at {rate:g}"] = scored(trained(model, row, rate, seed), row)
            if row.trains_float:
                own[f"float at {rate:g}"] = scored(trained(row.model, row, rate, seed), row)
        figures = ", ".join(f"{key} {score:.1%}" for key, score in own.items())
        print(f"  seed {seed}: {figures}; {(time.process_time() - start) / 60:.1f} min", flush=True)
        for key, score in own.items():
            results.setdefault(key, []).append(score)
    print("  worst:", ", ".join(f"{key} {min(scores):.1%}" for key, scores in results.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    default = os.environ.get("PADDLE_QAT_DATA", Path(__file__).parents[2] / "shared" / "data")
    parser.add_argument("--data", type=Path, default=default, help="as for zoo.py")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, help="in place of each row's own")
    parser.add_argument("--rates", type=float, nargs="+", help="in place of each row's own")
    options = parser.parse_args()
    print(processor(), flush=True)
    for name in options.rows:
        row = ROWS[name](options.data)
        row = replace(row, steps=options.steps or row.steps, rates=options.rates or row.rates)
        report(name, row, options.seeds)


if __name__ == "__main__":
    main()
