"""ONNX Runtime, loaded so that it does not report to its makers. Import it only from here."""

import os
import sys

# A program that loads it first, or sets the variable, has made its own choice.
_is_ours = "onnxruntime" not in sys.modules
if _is_ours:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime  # noqa: E402

if _is_ours and os.environ["ORT_DISABLE_TELEMETRY"] == "1":
    onnxruntime.disable_telemetry_events()  # Windows' own tracing does not read the variable.

__all__ = ["onnxruntime"]
