"""What the recogniser's files read on x86 without VNNI, where sums of signed weights saturate.

Give it files from ``./run ppocr --keep FOLDER``. ONNX Runtime's exact sums are
those of VNNI, on any processor. On one that has VNNI, pass ``--emulate``, which needs qemu-user.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
from timing import processor

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import ppocr
import ppocr_files
import ppocr_recognition as example

# Paddle is not imported here, since that takes minutes under emulation.
READER = """
import sys, numpy, onnxruntime
options = onnxruntime.SessionOptions()
options.add_session_config_entry("session.x64quantprecision", sys.argv[4])
session = onnxruntime.InferenceSession(sys.argv[1], options)
best = [session.run(None, {"x": x[None]})[0][0].argmax(-1) for x in numpy.load(sys.argv[2])]
numpy.save(sys.argv[3], best)
"""


def read(path: Path, images: Path, exact_sums: bool, emulate: bool) -> np.ndarray:
    launcher = ["qemu-x86_64", "-cpu", "Haswell"] if emulate else []
    result = images.with_name("classes.npy")
    arguments = [path, images, result, str(int(exact_sums))]
    subprocess.run(
        [*launcher, sys.executable, "-c", READER, *arguments], check=True, capture_output=True
    )
    return np.load(result)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--lines", type=int, default=1000)
    parser.add_argument("--emulate", action="store_true", help="a Haswell: AVX2 and no more")
    options = parser.parse_args()
    lines = example.split_lines(ppocr.parse([]))[2][: options.lines]
    alphabet = ppocr_files.alphabet_of(ppocr_files.rapidocr_file("rec"))
    print(processor())
    with tempfile.TemporaryDirectory() as folder:
        images = Path(folder) / "lines.npy"
        np.save(images, np.stack([line.pixels() for line in lines]))
        for path in options.files:
            for title, exact in (("exact sums", True), ("16-bit sums", False)):
                classes = read(path, images, exact, options.emulate and not exact)
                texts = (ppocr_files.decode(best, alphabet) for best in classes)
                print(
                    f"{path.name:26}{title:13}{np.mean([*map(example.is_right, texts, lines)]):.1%}"
                )


if __name__ == "__main__":
    main()
