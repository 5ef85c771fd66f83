"""Markers become QuantizeLinear and DequantizeLinear, in the shapes that runtimes fuse.

ONNX Runtime runs an op on integers when each input comes from a DequantizeLinear and its output
goes to a QuantizeLinear. Training quantizes each tensor once, so pairs are moved and repeated
here, only in ways that change no value. The other runtimes need only the inputs' pairs.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import NodeProto, helper

from ..._config.ops import KEEPS_GRID, OPS, onnx_types
from ..._config.targets import Target
from ..emitters import AffineParams, BiasMark, Marks, WeightMark
from .editing import Editor
from .graph import MARKER_OP
from .scalars import expand_hard_sigmoid, keep_on_integers, scalar_affine
from .weights import Storage, WeightWriter

_KEEP_GRID = onnx_types(*KEEPS_GRID)
_WEIGHTED = onnx_types("convolution", "matmul")


@dataclass
class QuantizedGraph:
    model: onnx.ModelProto
    """It also makes each of ``tensors``, where its outputs need only the integers."""
    tensors: dict[str, str]
    """The tensor of each marker that only labels one."""
    weights: dict[str, str]
    """The layer that each integer weight tensor belongs to."""

    def layers_on_grids(self) -> dict[str, str]:
        """The layer of each node that multiplies a dequantized input and weight."""
        nodes = self.model.graph.node
        stored = {n.output[0]: n.input[0] for n in nodes if n.op_type == "DequantizeLinear"}
        return {
            name: self.weights[stored[node.input[1]]]
            for node in nodes
            if node.op_type in _WEIGHTED
            and node.input[0] in stored
            and stored.get(node.input[1]) in self.weights
            for name in (node.name, *node.output)
        }


def insert_qdq(
    model: onnx.ModelProto, marks: Marks, storage: Storage, target: Target
) -> QuantizedGraph:
    return _Rewriter(model, marks, storage, target).run()


def keeps_grid(node: NodeProto) -> bool:
    """Whether quantizing before or after the node gives the same values."""
    modes = [attribute.s for attribute in node.attribute if attribute.name == "mode"]
    if node.op_type == "Resize":
        return modes in ([], [b"nearest"])
    if node.op_type == "Pad":
        return modes not in ([], [b"constant"])
    return node.op_type in _KEEP_GRID


class _Rewriter:
    def __init__(
        self, model: onnx.ModelProto, marks: Marks, storage: Storage, target: Target
    ) -> None:
        self._editor, self._marks, self._target = Editor(model), marks, target
        self._weights = WeightWriter(self._editor, storage)
        self._pair_inputs: dict[AffineParams, list[str]] = {}
        self._grids: dict[str, AffineParams] = {}
        self._grids_by_scale: dict[str | None, AffineParams] = {}
        self._integer_ops = _WEIGHTED.union(*(OPS[op].onnx for op in target.integer_ops))
        self._sharing_ops = {name for op in target.shared_scales for name in OPS[op].onnx}

    def run(self) -> QuantizedGraph:
        editor = self._editor
        markers = [
            (node, helper.get_attribute_value(node.attribute[0]).decode())
            for node in editor.nodes
            if node.op_type == MARKER_OP
        ]
        tensors = {key: editor.bypass(node) for node, key in markers if key not in self._marks}
        for node, key in markers:
            if isinstance(mark := self._marks.get(key), AffineParams):
                self._quantize(node, mark)
        for name, grid in list(self._grids.items()):
            self._carry_forward(name, grid)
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
        for node in list(editor.nodes) if self._target.rounds_outputs else ():
            if node.op_type in _WEIGHTED - {"MatMul"} and node.input:
                self._keep_float_weight(node)
        layers = self._weights.layers
        return QuantizedGraph(editor.finish([*tensors.values()], {*layers}), tensors, layers)

    def _stay_on_integers(self) -> None:
        editor = self._editor
        for node in [node for node in editor.nodes if node.op_type == "QuantizeLinear"]:
            keep_on_integers(editor, node)
        for node in editor.nodes:  # A size can be read from the integers.
            if node.op_type == "Shape" and node.input and self._is_dequantized(node.input[0]):
                editor.set_inputs(node, [editor.producers[node.input[0]].input[0]])

    def _pair(
        self, source: str, grid: AffineParams, like: NodeProto, clip: AffineParams | None = None
    ) -> NodeProto:
        """Q and DQ. They are unsigned if they can be: signed ones break fusions on x86."""
        editor, is_signed = self._editor, self._target.zero_points == "none"
        dtype = np.int8 if is_signed else np.uint8 if grid.high - grid.low <= 255 else np.uint16
        limits, zero_point = np.iinfo(dtype), 0 if is_signed else -grid.low
        if grid not in self._pair_inputs:
            self._pair_inputs[grid] = [
                editor.constant(f"{like.doc_string}.scale", np.array(grid.scale, np.float32)),
                editor.constant(f"{like.doc_string}.zero_point", np.array(zero_point, dtype)),
            ]
            self._grids_by_scale[self._pair_inputs[grid][0]] = grid
        parameters = self._pair_inputs[grid]
        levels = (clip.low, clip.high) if clip else (limits.min - zero_point, limits.max)
        needs_clip = levels[0] + zero_point > limits.min or levels[1] + zero_point < limits.max
        # Clip has no 16-bit kernel, and the other runtimes want nothing between Q and DQ.
        clips_integers = dtype is np.uint8 and self._target.rounds_outputs
        if needs_clip and not clips_integers:
            source = self._clip(source, [np.array(end * grid.scale, "f4") for end in levels], like)
        integers = editor.add("QuantizeLinear", [source, *parameters], like).output[0]
        if needs_clip and clips_integers:
            ends = [np.array(end + zero_point, dtype) for end in levels]
            integers = self._clip(integers, ends, like)
        return editor.add("DequantizeLinear", [integers, *parameters], like)

    def _clip(self, source: str, ends: list[np.ndarray], like: NodeProto) -> str:
        names = [self._editor.constant(f"{like.doc_string}.limit", end) for end in ends]
        return str(self._editor.add("Clip", [source, *names], like).output[0])

    def _quantize(self, marker: NodeProto, grid: AffineParams) -> None:
        """Put the pair right behind the op that made the tensor, absorbing clips on the way."""
        editor, clip, passed = self._editor, grid, []
        name = marker.input[0]
        while editor.is_private(name) and (node := editor.producers.get(name)) is not None:
            is_gate = node.op_type == "HardSigmoid" and node.op_type in self._integer_ops
            if is_gate and self._is_on_grid(node.input[0]):
                expand_hard_sigmoid(editor, node)
                continue
            bounds = self._bounds(node) if self._target.rounds_outputs else None
            if bounds is None and not keeps_grid(node):
                break
            if len(node.output) > 1:
                break
            passed.append((node, bounds))
            name = node.input[0]
        source = editor.producers.get(name)
        if source is None or source.op_type not in self._integer_ops or not editor.is_private(name):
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
            editor.bypass(node)
        pair = self._pair(top.input[0], grid, marker, clip)
        if top is marker:
            editor.replace(marker, pair)
        else:
            editor.set_inputs(top, [pair.output[0], *top.input[1:]])
            editor.replace(marker, self._pair(marker.input[0], grid, marker))
        self._grids[pair.output[0]] = self._grids[marker.output[0]] = grid

    def _quantize_operands(self, op: NodeProto, grid: AffineParams) -> None:
        """Rounding a concat rounds its operands, whose own kernels can do that."""
        editor = self._editor
        for name in dict.fromkeys(op.input):
            if name in editor.producers and not self._is_on_grid(name):
                marker = editor.add(MARKER_OP, [name], op)
                editor.redirect(name, marker.output[0], [op])
                self._quantize(marker, grid)

    def _is_on_grid(self, name: str) -> bool:
        while (node := self._editor.producers.get(name)) is not None and keeps_grid(node):
            name = node.input[0]
        return name in self._grids

    def _bounds(self, node: NodeProto) -> tuple[float, float] | None:
        if node.op_type == "Relu":
            return 0.0, np.inf
        if node.op_type != "Clip":
            return None
        names = [*node.input[1:], "", ""][:2]
        low, high = (
            self._editor.value(name) if name else np.array(default)
            for name, default in zip(names, (-np.inf, np.inf))
        )
        if low is None or high is None or low.dtype.kind != "f":
            return None
        return low.item(), high.item()

    def _keepers(self, name: str) -> list[NodeProto]:
        readers = self._editor.readers(name)
        return [node for node in readers if keeps_grid(node) and node.input[0] == name]

    def _leads_to_integers(self, name: str) -> bool:
        users = (node.op_type for node in self._editor.readers(name))
        return any(op in self._integer_ops or op == "QuantizeLinear" for op in users) or any(
            self._leads_to_integers(later) for node in self._keepers(name) for later in node.output
        )

    def _carry_forward(self, name: str, grid: AffineParams) -> None:
        """Repeat the pair after each pooling or reshape, up to the ops that take integers."""
        editor = self._editor
        for node in self._keepers(name):
            for result in node.output:
                readers = editor.readers(result)
                if any(reader.op_type == "QuantizeLinear" for reader in readers):
                    continue
                if self._leads_to_integers(result):
                    repeated = self._pair(result, grid, node).output[0]
                    editor.redirect(result, repeated, readers)
                    self._carry_forward(repeated, grid)
        for node in editor.readers(name) if "scale" in self._target.integer_ops else ():
            affine, result = scalar_affine(editor, node), node.output[0]
            if affine and affine[1] and not affine[2] and self._is_operand(result):
                scaled = grid.times(affine[1])
                readers = editor.readers(result)
                repeated = self._pair(result, scaled, node).output[0]
                editor.redirect(result, repeated, readers)
                self._carry_forward(repeated, scaled)

    def _is_operand(self, name: str) -> bool:
        """Whether an integer op reads the tensor as it is: neither a layer nor a quantizer does."""
        editor = self._editor
        for node in editor.readers(name):
            if keeps_grid(node) and any(map(self._is_operand, node.output)):
                return True
            others = (editor.producers.get(other) for other in node.input)
            is_layer = any(other and other.op_type == MARKER_OP for other in others)
            if (
                node.op_type in self._integer_ops
                and not is_layer
                and not scalar_affine(editor, node)
            ):
                return True
        return False

    def _is_dequantized(self, name: str) -> bool:
        producer = self._editor.producers.get(name)
        return producer is not None and producer.op_type == "DequantizeLinear"

    def _has_integer_use(self, marker: NodeProto) -> bool:
        """Whether a weight goes into a convolution, or a product whose other side is integer."""
        return any(
            op.op_type.startswith("Conv")
            or (op.op_type in _WEIGHTED and self._is_dequantized(op.input[0]))
            for op in self._editor.readers(marker.output[0])
        )

    def _place_bias(self, marker: NodeProto, mark: BiasMark) -> None:
        editor, bias, weight = self._editor, mark.bias, mark.weight
        readers = editor.readers(marker.output[0])
        op = readers[0] if len(readers) == 1 and readers[0].op_type in _WEIGHTED else None
        grid = self._grids_into(op)
        has_kernel = op is not None and op.op_type != "ConvTranspose" and weight.fits_a_byte
        if has_kernel and bias.is_rounded and bias.input_scale:
            scale = np.float32(bias.input_scale) * weight.scale
            steps = np.rint(bias.values / scale.astype(np.float64)).astype(np.int32)
            scale = scale.reshape(()) if weight.axis is None else scale
            inputs = [
                editor.constant(f"{marker.doc_string}.bias", steps),
                editor.constant(f"{marker.doc_string}.bias_scale", scale),
            ]
            editor.replace(marker, editor.add("DequantizeLinear", inputs, marker, axis=0))
            return
        editor.bypass(marker)
        if not self._target.rounds_bias:
            return
        # A runtime rounds a float bias of its own accord. Where training did not, that is
        # harmless only on fine grids, and worth it only for a convolution.
        is_fine = grid is not None and grid.high - grid.low >= 126 and weight.levels.max() >= 63
        if op is not None and not (has_kernel and op.op_type == "Conv" and is_fine):
            self._add_apart(op, bias.values, weight.levels.ndim)

    def _keep_float_weight(self, op: NodeProto) -> None:
        """Between two pairs, ONNX Runtime would quantize a float weight of its own accord."""
        if self._is_dequantized(op.input[0]) and not self._is_dequantized(op.input[1]):
            hidden = self._editor.add("Sum", [op.input[0]], op).output[0]
            self._editor.set_inputs(op, [hidden, *op.input[1:]])

    def _grids_into(self, op: NodeProto | None) -> AffineParams | None:
        producer = None if op is None else self._editor.producers.get(op.input[0])
        scale = producer.input[1] if producer and producer.op_type == "DequantizeLinear" else None
        return self._grids_by_scale.get(scale)

    def _add_apart(self, op: NodeProto, values: np.ndarray, rank: int) -> None:
        editor = self._editor
        attributes = {a.name: helper.get_attribute_value(a) for a in op.attribute}
        if op.op_type != "Gemm":
            product = editor.add(op.op_type, list(op.input[:2]), op, **attributes)
        elif attributes.get("transA") or attributes.get("transB"):
            product = editor.add("Gemm", list(op.input[:2]), op, **attributes)
        else:
            product = editor.add("MatMul", list(op.input[:2]), op)
        # A subtraction, because the runtime would merge an addition into the product again.
        name = editor.constant(
            f"{op.doc_string}.minus_bias", -values.reshape(-1, *[1] * (rank - 2))
        )
        editor.replace(op, editor.add("Sub", [product.output[0], name], op))
