"""ONNX Runtime's own post-training quantizer, to compare with."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization


class _Feeder(quantization.CalibrationDataReader):
    def __init__(self, name: str, batches: Iterable[np.ndarray | dict]) -> None:
        self._feeds = (batch if isinstance(batch, dict) else {name: batch} for batch in batches)

    def get_next(self) -> dict | None:
        return next(self._feeds, None)


def quantize_with_runtime(
    source: Path, target: Path, batches: Iterable[np.ndarray | dict], seven_bits: bool = False
) -> None:
    """With the settings that its manual gives for x86, and a scale for each channel."""
    logging.disable(logging.WARNING)  # It warns of each tensor that it leaves alone.
    try:
        quantization.quant_pre_process(source, target, skip_symbolic_shape=True)
        quantization.quantize_static(
            target,
            target,
            _Feeder(onnx.load(source).graph.input[0].name, batches),
            per_channel=True,
            reduce_range=seven_bits,
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
        )
    finally:
        logging.disable(logging.NOTSET)
