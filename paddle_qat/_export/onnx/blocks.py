"""Weights in blocks: ONNX Runtime's MatMulNBits, and look-ups that unpack only their rows.

A table that is also a head is stored once, since both read the same bytes.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from ..emitters import BlockInput, BlockWeight, Marks
from ..formats import UnwritableError
from .builder import MARKER_OP, Builder
from .values import attributes_of, layer_of, operand, producer_of

DOMAIN = "com.microsoft"
_ON_INTEGERS, _IN_FLOAT = 4, 1
"""The kernel's ``accuracy_level``."""


def write_blocks(builder: Builder, marks: Marks) -> dict[ir.Value, str]:
    """Returns the layer of each weight that a kernel multiplies by integers."""
    writer = _Writer(builder, marks)
    for node in builder.nodes(MARKER_OP):
        if isinstance(weight := writer.mark_of(node), BlockWeight):
            writer.write(node, weight)
    for node in builder.nodes(MARKER_OP):
        if isinstance(writer.mark_of(node), BlockInput):
            if any(x.op_type != "Shape" for x in node.outputs[0].consumers()):
                raise UnwritableError(
                    f"The input of {layer_of(node)!r} is rounded for a kernel that its product "
                    "cannot use. Nothing was written. Export the model in float32."
                )
            builder.bypass(node)
    return writer.layers


class _Writer:
    def __init__(self, builder: Builder, marks: Marks) -> None:
        self._builder, self._marks = builder, marks
        self._stored: dict[int, tuple[ir.Value, ir.Value]] = {}
        self._zeros: dict[tuple[int, int], ir.Value] = {}
        self.layers: dict[ir.Value, str] = {}

    def mark_of(self, node: ir.Node | None) -> Any:
        return None if node is None else self._marks.get(node.attributes["key"].as_string())

    def write(self, marker: ir.Node, weight: BlockWeight) -> None:
        builder, result = self._builder.at(marker), marker.outputs[0]
        if id(weight) not in self._stored:
            shape = ir.Shape([*weight.scales.shape, weight.block * weight.bits // 8])
            on_disk = ir.LazyTensor(lambda: ir.tensor(weight.packed()), ir.DataType.UINT8, shape)
            packed = builder.store(on_disk, "weight")
            self._stored[id(weight)] = packed, builder.store(weight.scales, "weight_scale")
        swaps = (node for node in result.consumers() if node.op_type == "Transpose")
        for value, is_swapped in [(result, False), *((node.outputs[0], True) for node in swaps)]:
            for node, index in list(value.uses()):
                flags = attributes_of(node)
                has_outputs_first = weight.is_table != (is_swapped != bool(flags.get("transB")))
                if node.op_type in ("Gemm", "MatMul") and index == 1:
                    if not (has_outputs_first or flags.get("transA")):
                        self._multiply(node, weight)
                elif (
                    node.op_type == "Gather"
                    and has_outputs_first
                    and not (index or flags.get("axis"))
                ):
                    self._look_up(node, weight)
        # Anything else reads all of it, which the runtime unpacks when it loads.
        every = builder.store(np.arange(len(weight.scales), dtype=np.int32), "rows")
        rows = self._rows(marker, weight, every)
        builder.change(marker, "Transpose", rows, perm=[0, 1] if weight.is_table else [1, 0])

    def _multiply(self, node: ir.Node, weight: BlockWeight) -> None:
        builder, x, (packed, scales) = self._builder, operand(node), self._stored[id(weight)]
        rows = producer_of(x, "Reshape")  # As Gemm wants them.
        rounding = producer_of(operand(rows) if rows else x, MARKER_OP)
        is_rounded = isinstance(self.mark_of(rounding), BlockInput)
        if rounding and is_rounded:
            self.layers[packed] = weight.layer
            if rows:
                rows.replace_input_with(0, operand(rounding))
            else:
                x = operand(rounding)
        attributes: dict[str, Any] = {
            "K": weight.inputs,
            "N": len(weight.scales),
            "bits": weight.bits,
            "block_size": weight.block,
            "accuracy_level": _ON_INTEGERS if is_rounded else _IN_FLOAT,
        }
        operands = [
            x,
            packed,
            scales,
            *([self._zero_points(node, weight)] if is_rounded and weight.bits == 4 else []),
        ]
        if len(node.inputs) > 2:
            kernel = builder.at(node).add("MatMulNBits", *operands, **attributes)
            builder.change(node, "Add", kernel, node.inputs[2])
        else:
            kernel = builder.change(node, "MatMulNBits", *operands, **attributes)
        kernel.producer().domain = DOMAIN  # type: ignore[union-attr]
        builder.model.opset_imports[DOMAIN] = 1

    def _zero_points(self, like: ir.Node, weight: BlockWeight) -> ir.Value:
        """They are the default ones. Without them ARM takes KleidiAI's kernel, which rounds each
        token with one range, and not each block of its features."""
        outputs, blocks = weight.scales.shape
        shape = outputs, (blocks + 1) // 2
        if shape not in self._zeros:
            self._zeros[shape] = self._builder.at(like).store(
                np.full(shape, 0x88, np.uint8), "zero_points"
            )
        return self._zeros[shape]

    def _look_up(self, node: ir.Node, weight: BlockWeight) -> None:
        self._builder.change(node, "Identity", self._rows(node, weight, operand(node, 1)))

    def _rows(self, like: ir.Node, weight: BlockWeight, ids: ir.Value) -> ir.Value:
        add, (packed, scales) = self._builder.at(like).add, self._stored[id(weight)]
        flat = add("Reshape", ids, [-1])
        levels = add("Cast", add("Gather", packed, flat), to=int(ir.DataType.FLOAT))
        if weight.bits == 4:
            high = add("Floor", add("Div", levels, np.float32(16)))
            low = add("Sub", levels, add("Mul", high, np.float32(16)))
            pairs = add("Concat", *(add("Unsqueeze", x, [3]) for x in (low, high)), axis=3)
            levels = add("Reshape", pairs, [0, 0, weight.block])
        levels = add("Sub", levels, np.float32(2 ** (weight.bits - 1)))
        rows = add("Mul", levels, add("Unsqueeze", add("Gather", scales, flat), [2]))
        rows = add("Slice", add("Flatten", rows), [0], [weight.inputs], [1])
        return add("Reshape", rows, add("Concat", add("Shape", ids), [weight.inputs], axis=0))
