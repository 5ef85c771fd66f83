"""Quantization-aware training for PaddlePaddle's imperative mode."""

from . import preprocess, quantizers, slim, wrappers
from ._calibration.batch_norm import reestimate_batch_norm
from ._calibration.calibrate import calibrate
from ._compat.checkpoints import load_state_dict
from ._compat.imperative import ImperativeQuantAware
from ._compat.old_pickles import accept_old_pickles as _accept_old_pickles
from ._compat.pickles import give_stored_names as _give_stored_names
from ._compat.quant_config import QuantConfig
from ._compat.quantization import PTQ, QAT
from ._config.rules import Rule
from ._export.api import export
from ._finetuning.api import finetune
from ._finetuning.distillation import Distillation
from ._loading.api import load_inference_model
from ._pictures.api import load_pictures
from ._planning.quantize import Quantizable, quantize
from ._report.search import search_bits
from ._report.summary import summary
from ._report.training import statistics
from ._runtime.modes import disabled, freeze
from ._runtime.padding import padding_mask
from .wrappers._precision import reduce_precision

_give_stored_names()
_accept_old_pickles()

__version__ = "0.3.0"

__all__ = [
    "PTQ",
    "QAT",
    "Distillation",
    "ImperativeQuantAware",
    "QuantConfig",
    "Quantizable",
    "Rule",
    "calibrate",
    "disabled",
    "export",
    "finetune",
    "freeze",
    "load_inference_model",
    "load_pictures",
    "load_state_dict",
    "padding_mask",
    "preprocess",
    "quantize",
    "quantizers",
    "reduce_precision",
    "reestimate_batch_norm",
    "search_bits",
    "slim",
    "statistics",
    "summary",
    "wrappers",
]
