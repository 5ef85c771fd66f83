"""ONNX files for OpenVINO and TensorRT."""

from __future__ import annotations

import os
from pathlib import Path

import onnx_ir as ir
from numpy import ndarray

from ..capture import Captured
from ..formats import Kernels, Speed
from ..runners.isolated import run_apart
from . import convert, files
from .builder import Builder
from .format import OnnxFormat
from .tensorrt_rules import check_tensorrt_rules
from .values import attributes_of, operand, with_outputs


def _count_padding_apart(builder: Builder, pool: ir.Node) -> None:
    """OpenVINO moves a shift behind an average, which is wrong if that counts its padding.

    So the average leaves the padding out, and is multiplied by the share of each window inside.
    """
    x, attributes, add = operand(pool), attributes_of(pool), builder.add
    shape = add("Concat", [1, 1], add("Slice", add("Shape", x), [2], [9], [0]), axis=0)
    shares = add("AveragePool", add("Expand", 1.0, shape), **attributes)
    means = add("AveragePool", x, **attributes | {"count_include_pad": 0})
    builder.change(pool, "Mul", means, shares)


class OpenVinoFormat(OnnxFormat):
    runtime = "OpenVINO"

    def _convert(self, captured: Captured) -> ir.Model:
        model = super()._convert(captured)
        builder = Builder(model)
        for node in builder.nodes("AveragePool"):
            attributes = attributes_of(node)
            if attributes.get("count_include_pad") and any(attributes.get("pads", [1])):
                _count_padding_apart(builder.at(node), node)
        model.graph.sort()
        return model

    def run_deployed(self, feeds: list[ndarray]) -> list[ndarray]:
        named = dict(zip(self._input_names, feeds))
        outputs, self._kernels = run_apart("openvino", os.path.abspath(self._path), named)
        return outputs

    def _speed_over(self, float_path: Path, feeds: dict[str, ndarray]) -> Speed:
        paths = [os.path.abspath(path) for path in (self._path, float_path)]
        return Speed(run_apart("openvino_speed", paths, feeds), {})

    def run_deployed_until(self, feeds: list[ndarray], mark: str) -> ndarray:
        path = self._path.absolute().with_name(".probed.onnx")
        files.save(with_outputs(self._graph.model, [self._graph.tensors[mark]]), path)
        return run_apart("openvino", str(path), dict(zip(self._input_names, feeds)))[0][0]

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
    @staticmethod
    def knows(op: str) -> bool:
        return OnnxFormat.knows(op) and op not in (
            "fft_r2c",
            "grid_sample",
            "masked_select",
            "topk",
        )

    @staticmethod
    def check_ops(captured: Captured) -> None:
        check_tensorrt_rules(convert(captured))

    def write(self, captured: Captured, path: Path, feeds: list[ndarray]) -> list[Path]:
        written = super().write(captured, path, feeds)
        check_tensorrt_rules(self._shipped)
        self.oldest_runtime = "TensorRT 9.0"  # For --stronglyTyped. Its ops need 8.6.
        self.remark = (
            "The file keeps TensorRT's rules, and was run in ONNX Runtime, not in TensorRT. "
            f"Build it with: trtexec --onnx={path.name} --stronglyTyped"
        )
        return written

    def kernels(self) -> Kernels:
        """By its rules, a product of two dequantized operands is one of integers."""
        return Kernels(set(self._graph.layers_on_grids().values()), {})

    def speed(self, captured: Captured, feeds: list[ndarray]) -> None:
        return None
