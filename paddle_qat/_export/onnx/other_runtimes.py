"""ONNX files for OpenVINO and TensorRT. ONNX Runtime checks their arithmetic, node for node."""

from __future__ import annotations

import os
from pathlib import Path

from numpy import ndarray

from ..capture import Captured
from ..formats import Kernels
from ..runners.isolated import run_apart
from .format import OnnxFormat
from .tensorrt_rules import check_tensorrt_rules


class OpenVinoFormat(OnnxFormat):
    runtime = "OpenVINO"

    def run_deployed(self, feeds: list[ndarray]) -> list[ndarray]:
        named = dict(zip(self._input_names, feeds))
        outputs, self._kernels = run_apart("openvino", os.path.abspath(self._path), named)
        return outputs

    def kernels(self) -> Kernels:
        """Read from the precision that OpenVINO gives each of its kernels."""
        layers = self._graph.layers_on_grids()
        names = (
            name.removesuffix("/WithoutBiases")
            for kernel in self._kernels
            if kernel["layerType"] in self._target.integer_kernels
            and kernel["runtimePrecision"] in ("i8", "u8")
            for name in kernel["originalLayersNames"].split(",")
        )
        return Kernels({layers[name] for name in names if name in layers}, {})


class TensorRTFormat(OnnxFormat):
    def write(self, captured: Captured, path: Path, feeds: list[ndarray]) -> list[Path]:
        files = super().write(captured, path, feeds)
        check_tensorrt_rules(self._shipped)
        self.remark = (
            "The file keeps TensorRT's rules, and was run in ONNX Runtime, not in TensorRT. "
            f"Build it with: trtexec --onnx={path.name} --stronglyTyped"
        )
        return files

    def kernels(self) -> Kernels:
        """By its rules, a product of two dequantized operands is one of integers."""
        return Kernels(set(self._graph.layers_on_grids().values()), {})
