"""Quantization-aware training for PaddlePaddle's imperative mode."""

from . import preprocess, quantizers, wrappers
from ._calibration.calibrate import calibrate
from ._export.api import export
from ._imperative import ImperativeQuantAware
from ._modes import disabled, freeze
from ._quantize import Quantizable, quantize
from ._rules import Rule
from ._summary import summary

__all__ = [
    "ImperativeQuantAware",
    "Quantizable",
    "Rule",
    "calibrate",
    "disabled",
    "export",
    "freeze",
    "preprocess",
    "quantize",
    "quantizers",
    "summary",
    "wrappers",
]
