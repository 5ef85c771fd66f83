"""Quantization-aware training for PaddlePaddle's imperative mode."""

from . import preprocess, quantizers, slim, wrappers
from ._calibration.batch_norm import reestimate_batch_norm
from ._calibration.calibrate import calibrate
from ._checkpoints import load_state_dict
from ._distillation import Distillation
from ._export.api import export
from ._finetuning.api import finetune
from ._imperative import ImperativeQuantAware
from ._modes import disabled, freeze
from ._padding import padding_mask
from ._quantize import Quantizable, quantize
from ._report.search import search_bits
from ._report.summary import summary
from ._rules import Rule
from .wrappers._precision import reduce_precision

__all__ = [
    "Distillation",
    "ImperativeQuantAware",
    "Quantizable",
    "Rule",
    "calibrate",
    "disabled",
    "export",
    "finetune",
    "freeze",
    "load_state_dict",
    "padding_mask",
    "preprocess",
    "quantize",
    "quantizers",
    "reduce_precision",
    "reestimate_batch_norm",
    "search_bits",
    "slim",
    "summary",
    "wrappers",
]
