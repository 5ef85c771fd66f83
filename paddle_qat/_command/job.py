"""From the command's arguments to a folder with the file, its config and the reports."""

from __future__ import annotations

import argparse
import json
import os
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from .._checks import check_choice
from .._config.targets import TARGETS
from .._export.api import export
from .._export.format_choice import writer_of
from .._files import publish, staging_folder
from .._judging.choice import TASKS
from .._loading.api import load_inference_model
from .._loading.files import find_program, name_of
from .._pictures.api import load_pictures
from .._pictures.config import Meaning
from .._pictures.files import read_characters
from .page import page_of
from .progress import Progress
from .report import Report
from .route import Route, Settings
from .split import Split, split_examples

_PADDLE_SUFFIXES = (".json", ".pdmodel", ".pdiparams")


def run_command(options: argparse.Namespace) -> Report:
    if options.task is not None:
        check_choice("--task", options.task, TASKS)
    writer_of(TARGETS[options.target])  # It says which package is missing.
    with Progress() as progress:
        progress.stage("Load the model and find the pictures")
        model: Any = load_inference_model(options.model)
        program = Path(os.path.abspath(find_program(options.model)))
        out = options.out or Path(f"{program.parent.name}_int{options.weight_bits}")
        check_out(out, program, options.target)
        preparation = {key: getattr(options, key) for key in ("config", "size", "mean", "std")}
        batches: Any = load_pictures(model, options.pictures, **preparation)
        held_out: Any = options.held_out and load_pictures(model, options.held_out, **preparation)
        meaning, metadata = batches.meaning, None
        if options.characters is not None:
            meaning = replace(meaning, labels=read_characters(options.characters))
        if meaning.labels and (options.characters or meaning.task == "text"):
            metadata = {"character": "\n".join(meaning.labels)}
        progress.stage("Read the pictures")
        split = split_examples(batches.examples, held_out and held_out.examples)
        bits = options.weight_bits, options.activation_bits
        settings = Settings(options.target, *bits, options.task, options.finetunes, metadata)
        config = Path(options.config or "").expanduser()
        extras = [config] if config.is_file() else []
        return write_folder(options.model, meaning, split, settings, out, progress, extras)


def check_out(out: Path, program: Path, target: str) -> None:
    """Only a folder that this command wrote may lose a Paddle model."""
    if out.is_dir() and os.path.samefile(out, program.parent):
        raise ValueError(f"{out} is the model's own folder. Give another one as --out.")
    stem = out / name_of(program)
    present = [x for end in _PADDLE_SUFFIXES if (x := Path(f"{stem}{end}")).exists()]
    if present and TARGETS[target].opset is None and not (out / "report.json").is_file():
        raise FileExistsError(f"{present[0]} would be overwritten. Give another folder as --out.")


def write_folder(
    source: Path,
    meaning: Meaning,
    split: Split,
    settings: Settings,
    out: Path,
    progress: Progress,
    extras: list[Path] | None = None,
) -> Report:
    """``out`` gets all of its files, or none. ``extras`` are configs to copy along."""
    is_onnx = TARGETS[settings.target].opset is not None
    settings = settings if is_onnx else replace(settings, metadata=None)
    with staging_folder(out) as staging:
        route = Route(source, meaning, split, settings, progress)
        if is_onnx:
            progress.stage("Check that each op can be written")
            export(route.model, staging / "float" / "model.onnx", metadata=settings.metadata)
        best, verdict = route.run(staging)
        progress.stage("Write the reports")
        report, home = Report(route, best, verdict, out), best.result.files[0].parent
        for extra in extras or ():
            if not (home / extra.name).exists():
                shutil.copyfile(extra, home / extra.name)
        facts = json.dumps(report.facts(), indent=2, ensure_ascii=False, allow_nan=False)
        for name, text in (("report.json", facts), ("report.html", page_of(report))):
            # A file's name need not be valid text.
            (home / name).write_text(f"{text}\n", "utf-8", "backslashreplace")
        stale = [f"{report.file.name}.data"] if is_onnx else [f"{report.file.stem}.json"]
        publish(sorted(home.iterdir()), out, stale)
    return report
