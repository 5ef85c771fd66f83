"""Quantization-aware training for PaddlePaddle's imperative mode."""

from . import preprocess, quantizers, wrappers
from ._calibration.calibrate import calibrate
from ._export.api import export
from ._imperative import ImperativeQuantAware
from ._modes import disabled, freeze
from ._quantize import Quantizable, quantize
from ._report.search import search_bits
from ._report.summary import summary
from ._rules import Rule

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
    "search_bits",
    "summary",
    "wrappers",
]
