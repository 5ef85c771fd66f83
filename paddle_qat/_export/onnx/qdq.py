"""Markers become QuantizeLinear and DequantizeLinear, in the shapes that runtimes fuse.

ONNX Runtime runs an op on integers when each input comes from a DequantizeLinear and its output
goes to a QuantizeLinear. Training quantizes each tensor once, so pairs are moved and repeated
here, only in ways that change no value. The other runtimes need only the inputs' pairs.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import cast

import numpy as np
import onnx_ir as ir

from ..._config.ops import KEEPS_GRID, OPS, onnx_types
from ..._config.targets import Target
from ..emitters import AffineParams, BiasMark, Marks, WeightMark
from .blocks import write_blocks
from .builder import MARKER_DOMAIN, MARKER_OP, Builder
from .channel_scales import channel_affine, scale_channels_on_integers
from .scalars import expand_hard_sigmoid, keep_on_integers, scalar_affine
from .values import array_of, attributes_of, grid_of, is_private, operand, producer_of, redirect
from .weights import Storage, WeightWriter

_KEEP_GRID = onnx_types(*KEEPS_GRID)
_WEIGHTED = onnx_types("convolution", "matmul")
_DEQUANTIZE = "DequantizeLinear"


@dataclass
class QuantizedGraph:
    model: ir.Model
    """Each of ``tensors`` is an output too, so that it is made where only integers are needed."""
    outputs: list[str]
    tensors: dict[str, str]
    """The tensor of each marker that only labels one, outside branches and loops."""
    weights: dict[str, str]
    """The layer that each integer weight tensor belongs to."""

    def layers_on_grids(self) -> dict[str, str]:
        """The layer of each node that multiplies a dequantized input and weight."""
        layers = {}
        for node in self.model.graph.all_nodes():
            if node.op_type in _WEIGHTED and producer_of(node.inputs[0], _DEQUANTIZE):
                weight = producer_of(node.inputs[1], _DEQUANTIZE)
                if weight and (layer := self.weights.get(str(operand(weight).name))) is not None:
                    layers[str(node.name)] = layers[str(node.outputs[0].name)] = layer
        return layers


def insert_qdq(model: ir.Model, marks: Marks, storage: Storage, target: Target) -> QuantizedGraph:
    """``model`` is changed in place."""
    return _Rewriter(model, marks, storage, target).run()


def keeps_grid(node: ir.Node) -> bool:
    """Whether quantizing before or after the node gives the same values."""
    if node.op_type == "Resize":
        return node.attributes.get_string("mode", "nearest") == "nearest"
    if node.op_type == "Pad":
        return node.attributes.get_string("mode", "constant") != "constant"
    return node.op_type in _KEEP_GRID


def _keep_steep_average_float(builder: Builder, quantize: ir.Node) -> None:
    """ONNX Runtime's integer kernel raises if it must multiply a sum by 256 or more."""
    pool = operand(quantize).producer()
    if pool is None or pool.op_type not in ("AveragePool", "GlobalAveragePool"):
        return
    if (source := producer_of(operand(pool), "DequantizeLinear")) is not None:
        before, after = (array_of(node.inputs[1]) for node in (source, quantize))
        if before is not None and after is not None and before.max() >= 256 * after.min():
            quantize.replace_input_with(0, builder.fence(operand(quantize)))


def _keepers(x: ir.Value) -> list[ir.Node]:
    return [node for node in x.consumers() if keeps_grid(node) and node.inputs[0] is x]


def _bounds(node: ir.Node) -> tuple[float, float] | None:
    if node.op_type == "Relu":
        return 0.0, np.inf
    if node.op_type != "Clip":
        return None
    low, high = (
        np.array(default) if end is None else array_of(end)
        for end, default in zip([*node.inputs[1:], None, None], (-np.inf, np.inf))
    )
    if low is None or high is None or low.dtype.kind != "f":
        return None
    return low.item(), high.item()


class _Rewriter:
    def __init__(self, model: ir.Model, marks: Marks, storage: Storage, target: Target) -> None:
        self._builder, self._marks, self._target = Builder(model), marks, target
        self._weights = WeightWriter(self._builder, storage)
        self._pair_inputs: dict[AffineParams, list[ir.Value]] = {}
        self._integer_ops = _WEIGHTED.union(*(OPS[op].onnx for op in target.integer_ops))
        self._sharing_ops = {name for op in target.shared_scales for name in OPS[op].onnx}

    def run(self) -> QuantizedGraph:
        builder, graph = self._builder, self._builder.model.graph
        markers = [(node, node.attributes["key"].as_string()) for node in builder.nodes(MARKER_OP)]
        tensors = {key: builder.bypass(node) for node, key in markers if key not in self._marks}
        self._weights.layers |= write_blocks(builder, self._marks)
        for node, key in markers:
            if isinstance(mark := self._marks.get(key), AffineParams):
                self._quantize(node, mark)
        for node in builder.nodes(_DEQUANTIZE):
            if grid := grid_of(node.outputs[0]):
                self._carry_forward(node.outputs[0], grid)
        self._dequantize_inside_subgraphs()
        if self._target.rounds_outputs:
            self._stay_on_integers()
        for node, key in markers:
            if isinstance(mark := self._marks.get(key), WeightMark):
                # TensorRT cannot cast 8-bit integers.
                is_for_kernel = self._target.zero_points == "none" or self._has_integer_use(node)
                self._weights.write(node, mark, is_for_kernel)
        for node, key in markers:
            if isinstance(mark := self._marks.get(key), BiasMark):
                self._place_bias(node, mark)
        for node in builder.nodes(*_WEIGHTED - {"MatMul"}) if self._target.rounds_outputs else ():
            self._keep_float_weight(node)
        graph.opset_imports.pop(MARKER_DOMAIN, None)
        outputs = [str(y.name) for y in graph.outputs]
        tensors = {key: x for key, x in tensors.items() if x.producer() and x.graph is graph}
        graph.outputs.extend(tensors.values())
        builder.finish({*self._weights.layers})
        return QuantizedGraph(
            builder.model,
            outputs,
            {key: str(x.name) for key, x in tensors.items()},
            {str(x.name): layer for x, layer in self._weights.layers.items()},
        )

    def _dequantize_inside_subgraphs(self) -> None:
        """A runtime fuses only what is in one graph."""
        for node in self._builder.nodes(_DEQUANTIZE):
            for reader, index in node.outputs[0].uses():
                if reader.graph is not node.graph:
                    again = self._builder.at(reader).add(_DEQUANTIZE, *node.inputs)
                    reader.replace_input_with(index, again)

    def _stay_on_integers(self) -> None:
        builder = self._builder
        for node in builder.nodes("QuantizeLinear"):
            scale_channels_on_integers(builder.at(node), node)
            keep_on_integers(builder.at(node), node)
            _keep_steep_average_float(builder.at(node), node)
        for node in builder.nodes("Shape"):  # A size can be read from the integers.
            if source := producer_of(node.inputs[0], _DEQUANTIZE):
                node.replace_input_with(0, operand(source))

    def _pair(
        self, x: ir.Value, grid: AffineParams, like: ir.Node, clip: AffineParams | None = None
    ) -> ir.Value:
        return self._builder.at(like).add(_DEQUANTIZE, *self._quantized(x, grid, like, clip))

    def _quantized(
        self, x: ir.Value, grid: AffineParams, like: ir.Node, clip: AffineParams | None = None
    ) -> list[ir.Value]:
        """What a DQ takes. It is unsigned if it can be: signed pairs break fusions on x86."""
        builder, is_signed = self._builder.at(like), self._target.zero_points == "none"
        dtype = np.int8 if is_signed else np.uint8 if grid.high - grid.low <= 255 else np.uint16
        limits, zero_point = np.iinfo(dtype), 0 if is_signed else -grid.low
        if grid not in self._pair_inputs:
            self._pair_inputs[grid] = [
                builder.store(np.array(grid.scale, np.float32), "scale"),
                builder.store(np.array(zero_point, dtype), "zero_point"),
            ]
            self._pair_inputs[grid][0].meta["grid"] = grid
        parameters = self._pair_inputs[grid]
        levels = (clip.low, clip.high) if clip else (limits.min - zero_point, limits.max)
        needs_clip = levels[0] + zero_point > limits.min or levels[1] + zero_point < limits.max
        # Clip has no 16-bit kernel, and the other runtimes want nothing between Q and DQ.
        clips_integers = dtype is np.uint8 and self._target.rounds_outputs
        if needs_clip and not clips_integers:
            x = builder.add("Clip", x, *(np.float32(end * grid.scale) for end in levels))
        integers = builder.add("QuantizeLinear", x, *parameters)
        if needs_clip and clips_integers:
            integers = builder.add("Clip", integers, *(dtype(end + zero_point) for end in levels))
        return [integers, *parameters]

    def _quantize(self, marker: ir.Node, grid: AffineParams) -> None:
        """Put the pair right behind the op that made the tensor, absorbing clips on the way."""
        builder, clip, passed = self._builder, grid, []
        x = operand(marker)
        while is_private(x) and (node := x.producer()) is not None:
            is_gate = node.op_type == "HardSigmoid" and node.op_type in self._integer_ops
            divided = is_gate and channel_affine(operand(node).producer())
            if is_gate and self._is_on_grid(divided[0] if divided else operand(node)):
                expand_hard_sigmoid(builder.at(node), node)
                continue
            bounds = _bounds(node) if self._target.rounds_outputs else None
            if (bounds is None and not keeps_grid(node)) or len(node.outputs) > 1:
                break
            passed.append((node, bounds))
            x = operand(node)
        source = x.producer()
        if source is None or source.op_type not in self._integer_ops or not is_private(x):
            passed = passed[: next((i for i, (_, b) in enumerate(passed) if b is None), None)]
        elif source.op_type in self._sharing_ops:
            self._quantize_operands(source, grid)
        top = marker
        for node, bounds in passed:
            if bounds is None:
                top = node
                continue
            low, high = (
                int(np.clip(np.rint(end / np.float32(grid.scale)), clip.low, clip.high))
                for end in bounds
            )
            clip = dataclasses.replace(grid, low=low, high=high)
            builder.bypass(node)
        if top is not marker:
            top.replace_input_with(0, self._pair(operand(top), grid, marker, clip))
        inputs = self._quantized(operand(marker), grid, marker, clip if top is marker else None)
        builder.change(marker, _DEQUANTIZE, *inputs)

    def _quantize_operands(self, op: ir.Node, grid: AffineParams) -> None:
        """Rounding a concat rounds its operands, whose own kernels can do that."""
        for x in dict.fromkeys(op.inputs):
            if x is not None and x.producer() and not self._is_on_grid(x):
                marked = self._builder.at(op).add(MARKER_OP, x)
                redirect(x, marked, [op])
                self._quantize(cast(ir.Node, marked.producer()), grid)

    def _is_on_grid(self, x: ir.Value) -> bool:
        while (node := x.producer()) is not None and keeps_grid(node):
            x = operand(node)
        return grid_of(x) is not None

    def _leads_to_integers(self, x: ir.Value) -> bool:
        users = (node.op_type for node in x.consumers())
        return any(op in self._integer_ops or op == "QuantizeLinear" for op in users) or any(
            self._leads_to_integers(later) for node in _keepers(x) for later in node.outputs
        )

    def _carry_forward(self, x: ir.Value, grid: AffineParams) -> None:
        """Repeat the pair after each pooling or reshape, up to the ops that take integers."""
        for node in _keepers(x):
            for result in node.outputs:
                is_rounded = any(each.op_type == "QuantizeLinear" for each in result.consumers())
                if not is_rounded and self._leads_to_integers(result):
                    self._repeat_pair(result, grid, node)
        for node in x.consumers() if "scale" in self._target.integer_ops else ():
            affine = scalar_affine(node)
            if affine and affine[1] and not affine[2] and self._is_operand(node.outputs[0]):
                self._repeat_pair(node.outputs[0], grid.times(affine[1]), node)

    def _repeat_pair(self, x: ir.Value, grid: AffineParams, like: ir.Node) -> None:
        readers = x.consumers()
        repeated = self._pair(x, grid, like)
        redirect(x, repeated, readers)
        self._carry_forward(repeated, grid)

    def _is_operand(self, x: ir.Value) -> bool:
        """Whether an integer op reads the tensor as it is: neither a layer nor a quantizer does."""
        for node in x.consumers():
            if keeps_grid(node) and any(map(self._is_operand, node.outputs)):
                return True
            is_layer = any(producer_of(other, MARKER_OP) for other in node.inputs)
            if node.op_type in self._integer_ops and not is_layer and not scalar_affine(node):
                return True
        return False

    def _has_integer_use(self, marker: ir.Node) -> bool:
        """Whether a weight goes into a convolution, or a product whose other side is bytes.

        ONNX Runtime would round a wider other side to 8 bits.
        """
        return any(
            op.op_type.startswith("Conv") or (op.op_type in _WEIGHTED and self._reads_bytes(op))
            for op in marker.outputs[0].consumers()
            if not self._has_only_float_kernel(op)
        )

    def _has_only_float_kernel(self, op: ir.Node) -> bool:
        return op.op_type == "ConvTranspose" and self._target.rounds_outputs

    def _reads_bytes(self, op: ir.Node) -> bool:
        grid = grid_of(op.inputs[0])
        is_wide = grid is not None and grid.high - grid.low > 255
        return producer_of(op.inputs[0], _DEQUANTIZE) is not None and not is_wide

    def _place_bias(self, marker: ir.Node, mark: BiasMark) -> None:
        builder, bias, weight = self._builder.at(marker), mark.bias, mark.weight
        readers = marker.outputs[0].consumers()
        op = readers[0] if len(readers) == 1 and readers[0].op_type in _WEIGHTED else None
        grid = grid_of(op.inputs[0]) if op else None
        has_kernel = op is not None and op.op_type != "ConvTranspose" and weight.fits_a_byte
        if has_kernel and bias.is_rounded and bias.input_scale:
            scale = np.float32(bias.input_scale) * weight.scale
            steps = np.rint(bias.values / scale.astype(np.float64)).astype(np.int32)
            scale = scale.reshape(()) if weight.axis is None else scale
            builder.change(marker, _DEQUANTIZE, builder.store(steps, "bias"), scale, axis=0)
            return
        builder.bypass(marker)
        if op is None or not self._target.rounds_bias or self._has_only_float_kernel(op):
            return
        if not producer_of(op.inputs[0], _DEQUANTIZE):
            return
        # A runtime rounds a float bias of its own accord. Where training did not, that is
        # harmless only on fine grids, and worth it only for a convolution.
        is_fine = grid is not None and grid.high - grid.low >= 126 and weight.levels.max() >= 63
        if not (has_kernel and op.op_type == "Conv" and is_fine):
            self._add_apart(op, bias.values, weight.levels.ndim)

    def _keep_float_weight(self, op: ir.Node) -> None:
        """Between two pairs, ONNX Runtime would quantize a float weight of its own accord."""
        if producer_of(op.inputs[0], _DEQUANTIZE) and not producer_of(op.inputs[1], _DEQUANTIZE):
            op.replace_input_with(0, self._builder.at(op).fence(operand(op)))

    def _add_apart(self, op: ir.Node, values: np.ndarray, rank: int) -> None:
        builder, attributes = self._builder.at(op), attributes_of(op)
        if op.op_type == "Gemm" and not (attributes.get("transA") or attributes.get("transB")):
            product = builder.add("MatMul", *op.inputs[:2])
        else:
            product = builder.add(op.op_type, *op.inputs[:2], **attributes)
        # A subtraction, because the runtime would merge an addition into the product again.
        builder.change(op, "Sub", product, -values.reshape(-1, *[1] * (rank - 2)))
