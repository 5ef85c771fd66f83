"""Breaks each major step on purpose, and says which test notices.

    python tests/breaks.py [NAME ...]

It takes a few minutes, and fails if the tests pass with a step broken.
"""

import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

CALIBRATION, EXPORT = "tests/calibration", "tests/export"
TRAINING = "tests/training/test_calibrated_training.py"


def nothing(*args, **kwargs):
    return None


# What is replaced, by what, and the tests that should notice.
BREAKS = {
    "fold": ("wrappers._batch_norm.Fold.bias", lambda _, bias: bias, "tests/wrappers"),
    "costs": ("_planning.regions.Regions._cut", lambda *_: set(), "tests/targets -k cost"),
    "bad batches": ("_calibration.sample._odd", lambda _: set(), f"{CALIBRATION} -k bad_data"),
    "harm": ("_calibration.ranges.Ranges._weigh", lambda *_: 0, CALIBRATION),
    "gains": ("_calibration.ranges.choose_gains", lambda *_: {}, f"{CALIBRATION} -k gains"),
    "own tail": ("_calibration.headroom._of_own_tail", lambda x: 0 * x.counts, CALIBRATION),
    "peers": ("_calibration.headroom.Headroom.note", nothing, f"{CALIBRATION} -k other_data"),
    "refit": ("_calibration.pipeline.refit", nothing, CALIBRATION),
    "ridge": ("_calibration.refitting._share_that_holds", lambda *_: 0.0, "tests/finetuning"),
    "float sites": ("_calibration.float_sites._AILING", float("inf"), CALIBRATION),
    "means": ("_runtime.input_mean.InputMean.is_known", lambda _: False, CALIBRATION),
    "shifts": ("_calibration.bias_correction._CLEARLY_BETTER", 0, f"{CALIBRATION} -k flat_back"),
    "held statistics": ("_calibration.calibrate.hold_statistics", nothing, TRAINING),
    "held biases": ("_calibration.pipeline.hold_corrections", nothing, f"{TRAINING} -k no_level"),
    "held ranges": (
        "quantizers._ranges.MovingAverage.held",
        lambda self, ops, state, *_: self._stored_ends(ops, state),
        f"{TRAINING} -k really_change",
    ),
    "settle": ("_calibration.calibrate.settle", nothing, "tests/training -k calibrating_again"),
    "restart": ("_runtime.restarts._forget_calibration", nothing, TRAINING),
    "steps": ("_finetuning.descent.Descent.step", nothing, "tests/finetuning"),
    "check": ("_export.check._agree", lambda *_: True, f"{EXPORT} -k right"),
    "saturation": (
        "_export.onnx.format.make_unsigned",
        nothing,
        f"{EXPORT}/test_signed_weights.py",
    ),
    "padding": ("_export.onnx.onnx_runtime.pad_channels", nothing, f"{EXPORT} -k kernel_shapes"),
    "others' files": (
        "_export.destination.Destination._claim_model",
        nothing,
        f"{EXPORT}/test_destination.py",
    ),
    "old checkpoints": (
        "_compat.checkpoints._completed",
        lambda values, *_: values,
        "tests/compat/test_released_models.py",
    ),
}


def pytest_sessionstart():
    target, stand_in, _ = BREAKS[os.environ["BREAK"]]
    mock.patch(f"paddle_qat.{target}", stand_in).start()


def witness(name):
    root = Path(__file__).parents[1]
    path = os.pathsep.join(filter(None, (str(root / "tests"), os.environ.get("PYTHONPATH"))))
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-xq", "-p", "breaks", *BREAKS[name][2].split()],
        cwd=root,
        env=os.environ | {"BREAK": name, "PYTHONPATH": path, "ORT_DISABLE_TELEMETRY": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    if run.returncode > 1:
        sys.exit(f"pytest could not try {name!r}:\n{run.stdout[-2000:]}{run.stderr[-2000:]}")
    return next(iter(re.findall(r"^(?:FAILED|ERROR) (\S+)", run.stdout, re.MULTILINE)), None)


def main():
    missed = 0
    for name in sys.argv[1:] or BREAKS:
        found = witness(name)
        missed += found is None
        print(f"{name:18}{found or 'NO TEST NOTICES'}", flush=True)
    return missed


if __name__ == "__main__":
    sys.exit(main())
