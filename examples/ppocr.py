"""Quantize PP-OCR from its downloaded inference folders, and compare the files with float.

With PICTURES, all three networks become drop-in files for RapidOCR and PaddleX. Without, the
recogniser alone is quantized, on drawn lines or on those of --labels.
"""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import ppocr_pictures
import ppocr_recognition

from paddle_qat._command.cli import as_command


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("pictures", type=Path, nargs="?", help="a folder of pictures with text")
    source.add_argument("--labels", type=Path, help="your lines: a PaddleOCR label file")
    source.add_argument("--fonts", type=Path, help="a folder of fonts to draw lines in")
    for kind, name in (("det", "detector"), ("cls", "direction classifier"), ("rec", "recogniser")):
        text = f"your {name}'s inference folder; default: a test copy"
        parser.add_argument(f"--{kind}", type=Path, metavar="FOLDER", help=text)
    text = "the recogniser's, one on each line, if its folder has no inference.yml"
    parser.add_argument("--characters", type=Path, metavar="FILE", help=text)
    text = "default: the folder ppocr_int8, or without PICTURES the file ppocr_recognition.onnx"
    parser.add_argument("--output", type=Path, help=text)

    pictures = parser.add_argument_group("with PICTURES")
    text = "pictures to score on; default: PICTURES/score beside PICTURES/learn, or every third"
    pictures.add_argument("--held-out", type=Path, metavar="FOLDER", help=text)
    effort = pictures.add_mutually_exclusive_group()
    effort.add_argument("--finetune", action="store_true", help="the recogniser, even without need")
    effort.add_argument("--quick", action="store_true", help="only calibrate, however it ends")

    lines = parser.add_argument_group("without PICTURES")
    lines.add_argument("--data-dir", type=Path, help="where --labels' paths start")
    lines.add_argument("--model", type=Path, help="the recogniser's float ONNX file, to compare")
    lines.add_argument("--calibration-lines", type=int, default=32, metavar="N")
    lines.add_argument("--training-lines", type=int, default=96, metavar="N")
    lines.add_argument("--test-lines", type=int, default=1000, metavar="N")
    lines.add_argument("--keep", type=Path, help="a folder for the other files of the table")

    options = parser.parse_args(argv)
    if options.pictures is None and (options.det or options.cls or options.held_out):
        parser.error("--det, --cls and --held-out need a folder of pictures")
    if options.output and (options.output.suffix == ".onnx") == bool(options.pictures):
        parser.error(
            "--output must name a folder" if options.pictures else "--output must end in .onnx"
        )
    if min(options.calibration_lines, options.test_lines) < 1 or options.training_lines < 0:
        parser.error("it takes at least one line to calibrate and one to test")
    return options


def main(argv: list[str] | None = None) -> int:
    options = parse(argv)
    example = ppocr_recognition if options.pictures is None else ppocr_pictures

    def work() -> int:
        with tempfile.TemporaryDirectory() as folder:
            example.run(options, Path(folder))
        return 0

    return as_command(work)


if __name__ == "__main__":
    sys.exit(main())
