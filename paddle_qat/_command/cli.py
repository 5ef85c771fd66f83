"""The command line: its flags, its messages and its exit codes."""

from __future__ import annotations

import argparse
import io
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from tqdm import tqdm

from .._config.targets import TARGETS
from .._export.capture import CaptureError
from .._export.check import ExportMismatchError
from .._export.runners.isolated import RunnerError
from .._pictures.api import require_packages
from .._pictures.presets import PRESETS

FAILED, SHORT, INTERRUPTED = 1, 3, 130
_REFUSALS = (ValueError, OSError, ImportError, ExportMismatchError, CaptureError, RunnerError)

_DESCRIPTION = """\
Quantize a downloaded Paddle inference model on your own pictures, without labels.

It calibrates, and compares the file with float at the model's task. The bar is the floor: what
float itself keeps when the picture moves by a pixel. While the file is more than a point below
that, it fine-tunes, and then leaves the most harmful layers float."""
_EPILOG = """\
examples:
  paddle-qat PP-OCRv4_mobile_det my_pictures --out det_int8
  paddle-qat ch_PP-OCRv4_rec_infer my_lines --config ppocr-rec --characters ppocr_keys_v1.txt
  paddle-qat my_model photos --size 224 224 --mean 0.5 0.5 0.5 --std 0.5 0.5 0.5
  paddle-qat my_model folder_of_npz_files --target openvino --weight-bits 4

exit codes:
  0 the file is within a point of the floor     3 the best file was written, but is further off
  1 an error, and nothing was written           2 wrong flags"""


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "paddle-qat",
        usage="%(prog)s MODEL PICTURES [--out FOLDER] [options]",
        description=_DESCRIPTION,
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )

    def add(group: argparse._ActionsContainer, name: str, text: str, **options: object) -> None:
        group.add_argument(name, help=text, **options)  # type: ignore[arg-type]

    add(parser, "model", "the model's folder, or its file", type=_path, metavar="MODEL")
    text = "a folder of real pictures, or of inputs in .npy or .npz files"
    add(parser, "pictures", text, type=_path, metavar="PICTURES")
    text = "for the file, its config and the reports; default: MODEL_int8, here"
    add(parser, "--out", text, type=_path, metavar="FOLDER")
    text = "pictures to report on; default: about a third of PICTURES"
    add(parser, "--held-out", text, type=_path, metavar="FOLDER")

    group = parser.add_argument_group("if the model's folder has no config")
    add(group, "--config", f"a suite's YAML file, or one of {', '.join(PRESETS)}")
    text = "height and width to resize to; default: the model's"
    add(group, "--size", text, type=int, nargs="+", metavar="N")
    add(group, "--mean", "of red, green and blue, from 0 to 1", nargs="+", metavar="X")
    add(group, "--std", "their standard deviations", nargs="+", metavar="X")
    add(group, "--characters", "a recogniser's, one on each line", type=_path, metavar="FILE")
    text = "class, labels, text, text-boxes, boxes, masks or values; default: what the outputs show"
    add(group, "--task", text)

    group = parser.add_argument_group("the file")
    text = "the runtime; default: onnxruntime"
    add(group, "--target", text, choices=TARGETS, default="onnxruntime")
    for kind in ("weight", "activation"):
        add(group, f"--{kind}-bits", "default: 8", type=int, default=8, metavar="N")
    effort = group.add_mutually_exclusive_group()
    flag = {"dest": "finetunes", "default": None}
    add(effort, "--quick", "only calibrate, however it ends", action="store_false", **flag)
    add(effort, "--finetune", "fine-tune even if there is no need", action="store_true", **flag)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    for kind in ("weight_bits", "activation_bits"):
        if getattr(options, kind) not in (valid := getattr(TARGETS[options.target], kind)):
            span = f"from {valid[0]} to {valid[-1]}" if len(valid) > 1 else valid[0]
            parser.error(f"--{kind.replace('_', '-')} must be {span} for {options.target}")

    def work() -> int:
        require_packages()
        from .job import run_command

        report = run_command(options)
        print(report)
        return 0 if report.is_met else SHORT

    return as_command(work)


def as_command(work: Callable[[], int]) -> int:
    """Warnings, refusals and Ctrl-C become plain lines, and the last two exit codes."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):  # A Windows pipe cannot take every label.
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings(), _noting_interrupts() as interrupts:
        warnings.showwarning = lambda text, *_, **__: tqdm.write(f"warning: {text}", sys.stderr)
        try:
            return work()
        except BaseException as error:
            # Paddle turns a Ctrl-C in a backward pass into another error.
            if interrupts or isinstance(error, KeyboardInterrupt):
                print("Interrupted. No unfinished file was left.", file=sys.stderr)
                return INTERRUPTED
            if not isinstance(error, _REFUSALS):
                raise
            print(f"error: {error}", file=sys.stderr)
            return FAILED


@contextmanager
def _noting_interrupts() -> Iterator[list[bool]]:
    def interrupt(*_: object) -> None:
        interrupts.append(True)
        raise KeyboardInterrupt

    interrupts: list[bool] = []
    if threading.current_thread() is not threading.main_thread():
        yield interrupts
        return
    before = signal.signal(signal.SIGINT, interrupt)
    try:
        yield interrupts
    finally:
        signal.signal(signal.SIGINT, before)
