"""``quantize_linear`` and ``dequantize_linear``, arranged so that Paddle computes what was trained.

Paddle Inference takes these ops out, keeps their ranges, and rounds again by itself.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ..emitters import AffineParams, Marks, WeightMark
from ..formats import UnwritableError
from .program import Op, Program, Variable

CONVOLUTIONS = ("conv2d", "depthwise_conv2d")
_KEEP_GRID = (
    *("assign", "channel_shuffle", "flatten_contiguous_range", "nearest_interp_v2", "reshape2"),
    *("slice", "split", "squeeze2", "strided_slice", "transpose2", "unsqueeze2"),
)
PASS_RANGES = (
    *("concat", "nearest_interp_v2", "pool2d", "reshape2", "scale", "slice", "split"),
    "transpose2",
)
"""The ops through which the runtime hands a range on."""
_PAIR = ("quantize_linear", "dequantize_linear")
_WEIGHT_LEVELS = 127


def keeps_grid(op: Op) -> bool:
    return op.type in _KEEP_GRID or op.attributes.get("pooling_type") == "max"


def is_unsigned(x: Variable) -> bool:
    """As the runtime sees it."""
    while op := x.made_by(*_PAIR, *PASS_RANGES):
        if op.type not in _PAIR and not keeps_grid(op):
            return False
        x = op.operands[0]
    return x.made_by("relu", "relu6") is not None


def _before_idle_clip(x: Variable, grid: AffineParams) -> Variable:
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
        self.grids: dict[Op, AffineParams] = {}
        """That of each ``quantize_linear``."""
        self._weights: dict[tuple[int, bool], tuple[Variable, Variable]] = {}
        self._weight_marks: dict[Variable, WeightMark] = {}
        self._planes: dict[Variable, Variable] = {}
        """For the result of each Linear, that of the convolution in its place."""

    def mark(self, key: str, x: Variable) -> Variable:
        mark = self._marks.get(key)
        if isinstance(mark, AffineParams):
            return self._pair(_before_idle_clip(x, mark), mark)
        if isinstance(mark, WeightMark):
            return self._weight(mark)
        self.tensors[key] = x
        return x

    def _linear(self, op_type: str, x: Variable, bound: Variable, **attributes: int) -> Variable:
        zero = self.program.constant("zero_point", np.zeros(bound.shape, np.float32))
        y = Variable(self.program.names.claim("t"), np.dtype("float32"), x.shape)
        inputs = {"X": [x], "Scale": [bound], "ZeroPoint": [zero]}
        attributes = {"quant_axis": -1, "bit_length": 8, "round_type": 0} | attributes
        self.program.add(Op(op_type, inputs, {"Y": [y]}, attributes))
        return y

    def _pair(self, x: Variable, grid: AffineParams) -> Variable:
        """The op's scale is the value of its highest level."""
        if grid.low == 0 and not is_unsigned(x):
            x = self.program.add(Op("relu", {"X": [x]}, {"Out": [self.program.like(x)]})).result
        bound = self.program.constant("bound", np.array([grid.scale * grid.high], np.float32))
        limits = {"qmin": grid.low, "qmax": grid.high}
        levels = self._linear("quantize_linear", x, bound, **limits)
        self.grids[self.program.ops[-1]] = grid
        y = self._linear("dequantize_linear", levels, bound, **limits)
        y.grid = grid
        return y

    def _weight(self, mark: WeightMark, as_kernel: bool = False) -> Variable:
        weight, constant = mark.weight, self.program.constant
        if np.abs(weight.levels + 0.5).max() > _WEIGHT_LEVELS + 1:
            raise UnwritableError(f"The weight of {mark.layer!r} does not fit int8.")
        levels, axis = weight.levels, -1 if weight.axis is None else weight.axis
        if as_kernel:
            levels, axis = levels.T[:, :, None, None], min(axis, 0)
        if (key := (id(weight), as_kernel)) not in self._weights:
            self._weights[key] = (
                constant(f"{mark.layer}.weight", np.ascontiguousarray(levels, np.int8)),
                constant(f"{mark.layer}.bound", weight.scale * np.float32(_WEIGHT_LEVELS)),
            )
        stored, bounds = self._weights[key]
        y = self._linear("dequantize_linear", stored, bounds, quant_axis=axis)
        self.layers[stored], self._weight_marks[y] = mark.layer, mark
        return y

    def add(self, op: Op) -> None:
        if self._add_as_convolution(op):
            return
        is_convolution = op.type in CONVOLUTIONS
        for slot, operands in op.inputs.items():
            if not (is_convolution and slot == "Filter"):
                operands[:] = map(self._without_pair, operands)
        x = op.operands[0] if is_convolution else None
        if x is not None and x.grid is not None and not x.made_by("dequantize_linear"):
            op.operands[0] = self._pair(x, x.grid)
        if op.type == "elementwise_add":
            self._flatten_bias(op)
        self.program.add(op)
        for y in op.outputs["Out"] if keeps_grid(op) else ():
            y.grid = op.operands[0].grid

    def _add_as_convolution(self, op: Op) -> bool:
        """A Linear, or the sum with its bias. Paddle's integer fc mixes up its weight's scales."""
        if op.type not in ("elementwise_add", "matmul_v2"):
            return False
        (x, other), y = op.reads, op.result
        if op.type == "elementwise_add":
            if x not in self._planes or other.data is None or other.shape != y.shape[-1:]:
                return False
            inputs, planes = (
                {"X": [self._planes[x]], "Y": [other]},
                self.program.like(self._planes[x]),
            )
            self.program.add(Op("elementwise_add", inputs, {"Out": [planes]}, {"axis": 1}))
            self._from_planes(planes, y)
            return True
        mark = self._weight_marks.get(other)
        is_plain = not (op.attributes.get("trans_x") or op.attributes.get("trans_y"))
        if mark is None or x.grid is None or not is_plain or len(other.shape) != 2:
            return False
        if not 2 <= len(x.shape) <= 4 or mark.weight.axis == 0:
            return False
        inputs = {"Input": [self._to_planes(x)], "Filter": [self._weight(mark, as_kernel=True)]}
        planes = self._planes[y] = self.program.like(inputs["Input"][0])
        planes.shape = (planes.shape[0], y.shape[-1], *planes.shape[2:])
        self.add(Op("conv2d", inputs, {"Output": [planes]}))
        self._from_planes(planes, y)
        return True

    def _move(self, op_type: str, x: Variable, y: Variable, **attributes: Any) -> Variable:
        outputs = {"Out": [y], "XShape": [self.program.like(x)]}
        self.add(Op(op_type, {"X": [x]}, outputs, attributes))
        return y

    def _to_planes(self, x: Variable) -> Variable:
        *leading, width = x.shape
        if len(leading) == 1:
            return self._move(
                "reshape2", x, self.program.like(x, (*x.shape, 1, 1)), shape=[0, width, 1, 1]
            )
        if len(leading) == 2:
            x = self._move(
                "reshape2", x, self.program.like(x, (*leading, 1, width)), shape=[0, 0, 1, width]
            )
        shape = (x.shape[0], width, *x.shape[1:3])
        return self._move("transpose2", x, self.program.like(x, shape), axis=[0, 3, 1, 2])

    def _from_planes(self, planes: Variable, y: Variable) -> None:
        rank, (batch, width, *sizes) = len(y.shape), planes.shape
        if rank > 2:
            rows = y if rank == 4 else self.program.like(y, (batch, *sizes, width))
            planes = self._move("transpose2", planes, rows, axis=[0, 2, 3, 1])
        if rank < 4:
            self._move("reshape2", planes, y, shape=[0] * (rank - 1) + [width])

    def _without_pair(self, x: Variable) -> Variable:
        """Paddle takes ``dequantize_linear`` off any weight, and makes up for that in few ops."""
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
        is_bias = bias.data is not None and x.made_by(*CONVOLUTIONS)
        if is_bias and bias.shape == (1, x.shape[1], 1, 1):
            add.inputs["Y"] = [self.program.constant(bias.name, bias.values.ravel())]
            add.attributes["axis"] = 1
