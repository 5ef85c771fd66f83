"""``quantize_linear`` and ``dequantize_linear``, arranged so that Paddle computes what was trained.

Paddle Inference takes these ops out, keeps their ranges, and rounds again by itself.
"""

from __future__ import annotations

import numpy as np

from ..forms import Grid, Marks, WeightMark
from .program import Op, Program, Variable

CONVOLUTIONS = ("conv2d", "depthwise_conv2d")
_PRODUCTS = {**dict.fromkeys(CONVOLUTIONS, ("Input", "Filter")), "matmul_v2": ("X", "Y")}
_KEEP_GRID = (
    *("assign", "channel_shuffle", "flatten_contiguous_range", "nearest_interp_v2", "reshape2"),
    *("slice", "split", "squeeze2", "strided_slice", "transpose2", "unsqueeze2"),
)
_WEIGHT_LEVELS = 127


def keeps_grid(op: Op) -> bool:
    return op.type in _KEEP_GRID or op.attributes.get("pooling_type") == "max"


def _before_idle_clip(x: Variable, grid: Grid) -> Variable:
    """PACT's clip would keep the kernel in front from writing integers."""
    clip = x.made_by("clip")
    if clip is None or len(clip.reads) > 1:
        return x
    low, high = (np.rint(clip.attributes[end] / grid.scale) for end in ("min", "max"))
    return clip.reads[0] if low <= grid.low and grid.high <= high else x


class Pairs:
    def __init__(self, program: Program, marks: Marks) -> None:
        self.program, self._marks = program, marks
        self.tensors: dict[str, Variable] = {}
        """The tensor of each marker that only labels one."""
        self.layers: dict[Variable, str] = {}
        """The layer that each weight belongs to."""
        self.grids: dict[Op, Grid] = {}
        """That of each ``quantize_linear``."""

    def mark(self, key: str, x: Variable) -> Variable:
        mark = self._marks.get(key)
        if isinstance(mark, Grid):
            return self._pair(_before_idle_clip(x, mark), mark)
        if isinstance(mark, WeightMark):
            return self._weight(mark, x)
        self.tensors[key] = x
        return x

    def _linear(self, op_type: str, x: Variable, bound: Variable, **attributes: int) -> Variable:
        zero = self.program.constant("zero_point", np.zeros(bound.shape, np.float32))
        y = Variable(self.program.names.claim("t"), np.dtype("float32"), x.shape)
        inputs = {"X": [x], "Scale": [bound], "ZeroPoint": [zero]}
        attributes = {"quant_axis": -1, "bit_length": 8, "round_type": 0} | attributes
        self.program.add(Op(op_type, inputs, {"Y": [y]}, attributes))
        return y

    def _pair(self, x: Variable, grid: Grid) -> Variable:
        """The op's scale is the value of its highest level."""
        bound = self.program.constant("bound", np.array([grid.scale * grid.high], np.float32))
        limits = {"qmin": grid.low, "qmax": grid.high}
        y = self._linear("quantize_linear", x, bound, **limits)
        y = self._linear("dequantize_linear", y, bound, **limits)
        y.grid = self.grids[y.maker.reads[0].maker] = grid
        return y

    def _weight(self, mark: WeightMark, stand_in: Variable) -> Variable:
        weight = mark.weight
        stored = self.program.constant(f"{mark.layer}.weight", weight.levels.astype(np.int8))
        bounds = self.program.constant(
            f"{mark.layer}.bound", weight.scale * np.float32(_WEIGHT_LEVELS)
        )
        self.layers[stored] = mark.layer
        axis = -1 if weight.axis is None else weight.axis
        return self._linear("dequantize_linear", stored, bounds, quant_axis=axis)

    def add(self, op: Op) -> None:
        slot, weight_slot = _PRODUCTS.get(op.type, ("", ""))
        for key, operands in op.inputs.items():
            operands[:] = operands if key == weight_slot else map(self._without_pair, operands)
        if slot:
            x = op.inputs[slot][0]
            if x.grid is not None and not x.made_by("dequantize_linear"):
                op.inputs[slot] = [self._pair(x, x.grid)]
        elif op.type == "elementwise_add":
            self._flatten_bias(op)
        self.program.add(op)
        if keeps_grid(op):
            for y in op.outputs["Out"]:
                y.grid = op.operands[0].grid

    def _without_pair(self, x: Variable) -> Variable:
        """Paddle takes ``dequantize_linear`` off any weight, but makes up for it only in products."""
        op, program = x.made_by("dequantize_linear"), self.program
        if op is None or op.reads[0] not in self.layers:
            return x
        stored, bounds, _ = op.reads
        shape = [-1 if axis == op.attributes["quant_axis"] else 1 for axis in range(len(x.shape))]
        steps = program.constant(
            bounds.name, bounds.values.reshape(shape) / np.float32(_WEIGHT_LEVELS)
        )
        inputs, y = {"X": [program.cast(stored, "float32")], "Y": [steps]}, program.like(x)
        program.add(Op("elementwise_mul", inputs, {"Out": [y]}))
        return y

    def _flatten_bias(self, add: Op) -> None:
        """Only a vector is taken into the convolution in front."""
        x, bias = add.inputs["X"][0], add.inputs["Y"][0]
        if bias.data is None or not x.made_by(*CONVOLUTIONS):
            if x.made_by("matmul_v2") and len(bias.shape) == 1:
                add.attributes["axis"] = len(x.shape) - 1
        elif bias.shape == (1, x.shape[1], 1, 1):
            add.inputs["Y"] = [self.program.constant(bias.name, bias.data.ravel())]
            add.attributes["axis"] = 1
