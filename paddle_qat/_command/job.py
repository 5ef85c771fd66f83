"""From the command's arguments to a folder with the file, its config and the reports."""

from __future__ import annotations

import argparse
import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from .._checks import check_choice
from .._config.targets import TARGETS
from .._export.api import export
from .._export.destination import Destination
from .._export.format_choice import writer_of
from .._files import publish, staging_folder
from .._judging.choice import TASKS
from .._loading.api import load_inference_model
from .._loading.files import find_program
from .._loading.model import Interface
from .._pictures.api import load_pictures
from .._pictures.config import Meaning
from .._pictures.files import read_characters
from .other_runtime import openvino_speed
from .page import page_of
from .progress import Progress
from .report import Report
from .route import Route, Settings, file_name
from .split import Split, split_examples


def run_command(options: argparse.Namespace) -> Report:
    if options.task is not None:
        check_choice("--task", options.task, TASKS)
    writer_of(TARGETS[options.target])  # It says which package is missing.
    with Progress() as progress:
        progress.stage("Load the model and find the pictures")
        model: Any = load_inference_model(options.model)
        program = Path(os.path.abspath(find_program(options.model)))
        out = options.out or Path(f"{program.parent.name}_int{options.weight_bits}")
        _destination(out, program, model.interface, options.target)
        preparation = {key: getattr(options, key) for key in ("config", "size", "mean", "std")}
        batches: Any = load_pictures(model, options.pictures, **preparation)
        held_out: Any = options.held_out and load_pictures(model, options.held_out, **preparation)
        meaning, metadata = batches.meaning, None
        if options.characters is not None:
            meaning = replace(meaning, labels=read_characters(options.characters))
        if meaning.labels and (options.characters or meaning.task == "text"):
            metadata = {"character": "\n".join(meaning.labels)}
        progress.stage("Read the pictures")
        chooses = options.finetunes is not False
        split = split_examples(batches.examples, held_out and held_out.examples, chooses)
        bits = options.weight_bits, options.activation_bits
        settings = Settings(options.target, *bits, options.task, options.finetunes, metadata)
        return write_folder(options.model, meaning, split, settings, out, progress)


def _destination(out: Path, program: Path, interface: Interface, target: str) -> Destination:
    """Raises if files in ``out`` are in the way."""
    name = file_name(program, target)
    file = name if name.endswith(".onnx") else f"{name}.pdmodel"
    return Destination(out, {name: file}, interface.configs, interface.source_files)


def write_folder(
    source: Path, meaning: Meaning, split: Split, settings: Settings, out: Path, progress: Progress
) -> Report:
    """``out`` gets all of its files, or none."""
    is_onnx = TARGETS[settings.target].opset is not None
    settings = settings if is_onnx else replace(settings, metadata=None)
    with staging_folder(out) as staging:
        route = Route(source, meaning, split, settings, progress)
        if is_onnx:
            progress.stage("Check that each op can be written")
            export(route.model, staging / "float" / "model.onnx", metadata=settings.metadata)
        best, verdict = route.run(staging)
        report, file = Report(route, best, verdict, out), best.result.files[0]
        if settings.target == "onnxruntime":
            feeds, scratch = split.reporting[0].feeds(), staging / "openvino"
            report.openvino_speed = openvino_speed(route.program, file, feeds, scratch, progress)
        progress.stage("Write the reports")
        home = file.parent
        facts = json.dumps(report.facts(), indent=2, ensure_ascii=False, allow_nan=False)
        for name, text in (("report.json", facts), ("report.html", page_of(report))):
            # A file's name need not be valid text.
            (home / name).write_text(f"{text}\n", "utf-8", "backslashreplace")
        destination = _destination(out, route.program, route.model.interface, settings.target)
        files = [file for file in sorted(home.iterdir()) if file.name not in destination.kept]
        publish(files, out, destination.stale)
    return report
