"""Files for ONNX Runtime itself."""

from __future__ import annotations

import contextlib
from pathlib import Path

import onnx_ir as ir
from numpy import ndarray

from ..formats import Kernels, Speed, UnwritableError
from . import files, versions
from .blocks import DOMAIN
from .builder import Builder
from .conversions import count_conversions
from .converter import UnsupportedOpsError
from .float_convolutions import keep_blocked_layout, run_in_float
from .format import OnnxFormat
from .graph import OPSET
from .layouts import shape_for_kernels
from .narrow_outputs import merge_groups, pack_pixels
from .opsets import lower_opset
from .padding import pad_channels
from .saturation import risky_products, with_exact_sums
from .speed import speed_in_runtime
from .values import with_outputs


class OnnxRuntimeFormat(OnnxFormat):
    takes_unsigned_weights = takes_zero_points = has_block_kernel = True
    saturation_fix = "Leave out signed_weights"

    def _tuned(self, model: ir.Model) -> ir.Model:
        """The same results, sooner."""
        builder = Builder(model)
        pack_pixels(builder, self._target, self._graph.weights)
        pad_channels(builder, self._graph.weights)
        merge_groups(builder, self._target, self._graph.weights)
        run_in_float(builder, self.is_models_own)
        keep_blocked_layout(builder)
        shape_for_kernels(builder)
        model.graph.sort()
        model = with_outputs(model, self._graph.outputs)
        self.oldest_runtime = versions.oldest_runtime(model)
        return model

    def _lower_opset(self) -> None:
        model = self._graph.model
        if DOMAIN in model.opset_imports:
            if self._opset < OPSET:
                raise UnwritableError(
                    f"opset={self._opset} is for tool chains that have no MatMulNBits, the kernel "
                    "of recipe='transformer'. Leave out opset, or quantize with the default recipe."
                )
        elif self._is_opset_chosen:
            lower_opset(model, self._opset)
        elif versions.has_integer_matmul(model):
            with contextlib.suppress(UnsupportedOpsError):  # Then it needs the newest.
                lower_opset(model, OPSET - 1)

    def _run(self, model: ir.Model | Path, feeds: list[ndarray]) -> dict[str, ndarray]:
        """With exact sums, so that all processors give one verdict."""
        bits = self._target.pair_sum_bits
        if bits and risky_products(self._shipped if isinstance(model, Path) else model, bits):
            loaded = ir.load(model, "protobuf") if isinstance(model, Path) else model
            model = with_exact_sums(loaded, bits)
        return files.run(model, dict(zip(self._input_names, feeds)), self._path.parent)

    def kernels(self) -> Kernels:
        """Read from the graph that the runtime makes of the file."""
        graph, weights = files.optimized_graph(self._path), self._graph.weights
        kernels = (n for n in graph.all_nodes() if n.op_type in self._target.integer_kernels)
        read = (value.name for node in kernels for value in node.inputs if value is not None)
        return Kernels(
            {weights[name] for name in read if name in weights}, count_conversions(graph)
        )

    def _speed_over(self, float_path: Path, feeds: dict[str, ndarray]) -> Speed:
        return speed_in_runtime(self._path, float_path, feeds)
