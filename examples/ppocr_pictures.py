"""Quantize PP-OCR's three networks on a folder of pictures, and compare the pipeline with float."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import NamedTuple

import ppocr_files
from paddle import nn
from ppocr_pipeline import Batches, Pipeline, compare, network_inputs, pictures_in
from tqdm import tqdm

import paddle_qat

_LINE_SHAPES = {"cls": [3, 48, 192], "rec": [3, 48, 320]}
_ONE_HELD_OUT_IN = 3


def quantize(
    model: nn.Layer, batches: Batches, path: Path, metadata: dict | None, tune: bool
) -> str:
    paddle_qat.quantize(model, batches[0], target="onnxruntime")
    if tune:
        paddle_qat.finetune(model, batches)
    else:
        paddle_qat.calibrate(model, batches)
    return str(paddle_qat.export(model, path, metadata=metadata))


def split_pictures(folder: Path, held_out: Path | None) -> tuple[list[Path], list[Path]]:
    """Those to learn from, and those to score on."""
    if held_out is None and (folder / "learn").is_dir() and (folder / "score").is_dir():
        folder, held_out = folder / "learn", folder / "score"
    pictures = pictures_in(folder)
    scoring = pictures[1::_ONE_HELD_OUT_IN] if held_out is None else pictures_in(held_out)
    taken = {picture.resolve() for picture in scoring}
    learning = [picture for picture in pictures if picture.resolve() not in taken]
    if not (learning and scoring):
        raise ValueError(f"{folder} needs at least two pictures: one is held out.")
    return learning, scoring


class Task(NamedTuple):
    models: dict[str, nn.Layer]
    metadata: dict[str, dict[str, str] | None]
    float_files: dict[str, Path]
    line_shapes: dict[str, list[int]]
    batches: dict[str, Batches]
    """To learn from."""
    pictures: list[Path]
    crops: Batches
    """Held out."""


def prepare(options: argparse.Namespace, scratch: Path) -> Task:
    learning, scoring = split_pictures(options.pictures, options.held_out)
    folders = {kind: getattr(options, kind) for kind in ppocr_files.FOLDERS}
    models = {kind: ppocr_files.load(kind, folder) for kind, folder in folders.items()}
    metadata = dict.fromkeys(models) | {
        "rec": ppocr_files.recogniser_metadata(options.rec, options.characters)
    }
    files = {kind: ppocr_files.rapidocr_file(kind) for kind in models}
    for kind, model in models.items():
        if folders[kind] is not None or (kind == "rec" and options.characters):
            files[kind] = scratch / "float" / kind / "inference.onnx"
            paddle_qat.export(model, files[kind], metadata=metadata[kind])
    ppocr_files.alphabet_of(files["rec"])
    shapes = {
        kind: [own if own > 0 else n for own, n in zip(models[kind].input_spec[0].shape[1:], usual)]
        for kind, usual in _LINE_SHAPES.items()
    }
    pipeline = Pipeline(files, shapes)
    batches = network_inputs(pipeline, learning, scratch / "learning")
    crops = network_inputs(pipeline, scoring, scratch / "scoring")["rec"]
    return Task(models, metadata, files, shapes, batches, scoring, crops)


def run(options: argparse.Namespace, scratch: Path) -> None:
    task = prepare(options, scratch)
    folder = options.output or Path("ppocr_int8")
    files = {kind: folder / kind / "inference.onnx" for kind in task.models}
    for kind, model in tqdm(task.models.items(), "quantize", unit="model", leave=False):
        tunes = options.finetune and kind == "rec"
        tqdm.write(quantize(model, task.batches[kind], files[kind], task.metadata[kind], tunes))
    pipelines = {"Float": task.float_files, "paddle_qat": files}
    pipelines = {name: Pipeline(each, task.line_shapes) for name, each in pipelines.items()}
    print(compare(pipelines, task.pictures, task.crops))
