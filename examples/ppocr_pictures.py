"""Quantize PP-OCR's three networks on a folder of pictures, and compare the pipeline with float."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import ppocr_files
from paddle import nn
from ppocr_pipeline import LINE_SHAPES, Pipeline, compare, save_inputs

import paddle_qat
from paddle_qat._command.job import write_folder
from paddle_qat._command.progress import Progress
from paddle_qat._command.route import Settings
from paddle_qat._command.split import split_examples
from paddle_qat._pictures.config import Meaning
from paddle_qat._pictures.files import files_in, is_picture, warn_of_skipped

_ONE_HELD_OUT_IN, _MOST_PICTURES = 3, 40
_MEANINGS = {
    "det": Meaning("text-boxes", threshold=0.5, unclip_ratio=1.6),  # As RapidOCR has them.
    "cls": Meaning("class", ("upright", "upside down")),
    "rec": Meaning("text"),
}


def pictures_in(folder: Path) -> list[Path]:
    """Of a large folder, an even share."""
    files = files_in(folder)
    if not (pictures := list(filter(is_picture, files))):
        raise ValueError(f"{folder} holds no picture.")
    warn_of_skipped(sorted({*files} - {*pictures}), "no picture")
    if len(pictures) > _MOST_PICTURES:
        print(f"Taking {_MOST_PICTURES} of the {len(pictures)} pictures in {folder}.")
    drawn = np.random.default_rng(0).permutation(len(pictures))[:_MOST_PICTURES]
    return [pictures[index] for index in sorted(drawn)]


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
    learning: dict[str, Sequence]
    held_out: dict[str, Sequence]
    """The batches of each network."""
    pictures: list[Path]
    """Those that are held out."""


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
        for kind, usual in LINE_SHAPES.items()
    }
    pipeline = Pipeline(files, shapes)
    batches = []
    for name, pictures in (("learning", learning), ("held_out", scoring)):
        save_inputs(pipeline, pictures, scratch / name)
        batches.append(
            {k: paddle_qat.load_pictures(x, scratch / name / k) for k, x in models.items()}
        )
    return Task(models, metadata, files, shapes, *batches, scoring)


def run(options: argparse.Namespace, scratch: Path) -> None:
    task, files = prepare(options, scratch), {}
    for kind, meaning in _MEANINGS.items():
        if kind == "rec":
            characters = ppocr_files.alphabet_of(task.float_files[kind])[1:-1]
            meaning = replace(meaning, labels=tuple(characters))
        examples = task.learning[kind].examples, task.held_out[kind].examples
        split = split_examples(*examples, chooses=not options.quick, fewest=2)
        finetunes = False if options.quick else (options.finetune and kind == "rec") or None
        settings = Settings(finetunes=finetunes, metadata=task.metadata[kind])
        source = ppocr_files.folder_of(kind, getattr(options, kind))
        out = (options.output or Path("ppocr_int8")) / kind
        with Progress(f"{kind}: ") as progress:
            report = write_folder(source, meaning, split, settings, out, progress)
        print(report, end="\n\n")
        files[kind] = report.file
    pipelines = {"Float": task.float_files, "paddle_qat": files}
    pipelines = {name: Pipeline(each, task.line_shapes) for name, each in pipelines.items()}
    print(compare(pipelines, task.pictures, task.held_out["rec"]))
