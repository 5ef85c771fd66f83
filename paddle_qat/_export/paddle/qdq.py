"""``quantize_linear`` and ``dequantize_linear``, arranged so that Paddle computes what was trained.

Paddle Inference takes these ops out, keeps their ranges, and rounds again by itself.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from ..emitters import AffineParams, Marks, WeightMark
from ..formats import UnwritableError
from .program import LegacyOp, LegacyProgram, Variable

CONVOLUTIONS = ("conv2d", "depthwise_conv2d")
_KEEP_GRID = (
    *("assign", "shuffle_channel", "flatten_contiguous_range", "nearest_interp_v2", "reshape2"),
    *("slice", "split", "squeeze2", "strided_slice", "transpose2", "unsqueeze2"),
)
PASS_RANGES = (
    *("concat", "nearest_interp_v2", "pool2d", "reshape2", "scale", "slice", "split"),
    "transpose2",
)
"""The ops through which the runtime hands a range on."""
ACTIVATIONS = (
    *("abs", "clip", "gelu", "hard_sigmoid", "hard_swish", "leaky_relu", "mish", "relu", "relu6"),
    *("sigmoid", "sqrt", "swish", "tanh"),
)
"""Those that the runtime takes into the kernel in front."""
_LAYOUTS = ("data_format", "data_layout")
_WEIGHT_LEVELS = 127


def keeps_grid(op: LegacyOp) -> bool:
    return op.type in _KEEP_GRID or op.attributes.get("pooling_type") == "max"


def _only_axis(op: LegacyOp) -> int | None:
    """That of four which a squeeze or an unsqueeze is about."""
    axes = op.attributes.get("axes", ())
    return axes[0] % 4 if len(axes) == 1 else None


def _before_idle_clip(x: Variable, grid: AffineParams) -> Variable:
    """PACT's clip would keep the kernel in front from writing integers."""
    clip = x.produced_by("clip")
    if clip is None or len(clip.reads) > 1:
        return x
    if (relu := clip.reads[0].produced_by("relu")) and clip.attributes["min"] <= 0:
        clip.inputs["X"], clip.attributes["min"] = [relu.reads[0]], 0.0  # One activation of two.
    low, high = (np.rint(clip.attributes[end] / grid.scale) for end in ("min", "max"))
    return clip.reads[0] if low <= grid.low and grid.high <= high else x


class QdqWriter:
    def __init__(self, program: LegacyProgram, marks: Marks, in_float: bool) -> None:
        self.program, self._marks, self._in_float = program, marks, in_float
        self.tensors: dict[str, Variable] = {}
        """The tensor of each marker that only labels one."""
        self.layers: dict[Variable, str] = {}
        """The layer that each weight belongs to."""
        self.grids: dict[LegacyOp, AffineParams] = {}
        """That of each ``quantize_linear``."""
        self._weight_marks: dict[Variable, WeightMark] = {}
        self._planes: dict[Variable, Variable] = {}
        """For a tensor whose channels come last, the same with channels first. The runtime's
        integer kernels are right only for convolutions in that layout."""
        self._lifted: dict[Variable, tuple[Variable, int]] = {}
        """For a Conv1D's result, the same with the axis that Paddle adds for its 2-D kernel, and
        that axis. The kernel takes in only the ops that follow it in that shape."""

    def mark(self, key: str, x: Variable) -> Variable:
        mark = self._marks.get(key)
        if self._in_float and isinstance(mark, WeightMark):
            return self.program.constant("weight", mark.weight.values().astype(np.float32))
        if self._in_float:
            return x
        if isinstance(mark, AffineParams) and x in self._lifted:
            lifted, axis = self._lifted[x]
            return self._squeezed(self.mark(key, lifted), self.program.like(x), axis)
        if isinstance(mark, AffineParams) and x in self._planes:
            planes = self._pair(_before_idle_clip(self._planes[x], mark), mark)
            return self._from_planes(planes, self.program.like(x))
        if isinstance(mark, AffineParams):
            return self._pair(_before_idle_clip(x, mark), mark)
        if isinstance(mark, WeightMark):
            return self._weight(mark)
        self.tensors[key] = x
        return x

    def lifted_weight(self, x: Variable, shape: tuple[int, ...]) -> Variable | None:
        """A Conv1D's weight, stored in the shape that its 2-D kernel reads."""
        mark = self._weight_marks.get(x)
        if mark is None or len(x.shape) != 3 or shape[:2] != x.shape[:2]:
            return None
        weight = replace(mark.weight, levels=mark.weight.levels.reshape(shape))
        return self._weight(WeightMark(mark.layer, weight))

    def _linear(self, op_type: str, x: Variable, bound: Variable, **attributes: int) -> Variable:
        zero = self.program.constant("zero_point", np.zeros(bound.shape, np.float32))
        y = Variable(self.program.names.claim("t"), np.dtype("float32"), x.shape)
        inputs = {"X": [x], "Scale": [bound], "ZeroPoint": [zero]}
        attributes = {"quant_axis": -1, "bit_length": 8, "round_type": 0} | attributes
        self.program.add(LegacyOp(op_type, inputs, {"Y": [y]}, attributes))
        return y

    def _pair(self, x: Variable, grid: AffineParams) -> Variable:
        """The op's scale is the value of its highest level."""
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
            raise UnwritableError(
                f"The weight of {mark.layer!r} does not fit int8. Give it a symmetric 8-bit grid."
            )
        levels, axis = weight.levels, -1 if weight.axis is None else weight.axis
        if as_kernel:
            levels, axis = levels.T[:, :, None, None], min(axis, 0)
        # Each call has its own copy, since Paddle Lite's optimizer rewrites and deletes them.
        stored = constant(f"{mark.layer}.weight", np.ascontiguousarray(levels, np.int8))
        bounds = constant(f"{mark.layer}.bound", weight.scale * np.float32(_WEIGHT_LEVELS))
        y = self._linear("dequantize_linear", stored, bounds, quant_axis=axis)
        self.layers[stored], self._weight_marks[y] = mark.layer, mark
        return y

    def add(self, op: LegacyOp) -> None:
        if self._add_lifted(op) or self._add_as_convolution(op) or self._add_on_planes(op):
            return
        if op.type == "pool2d":
            self._pad_apart(op)
        is_convolution = op.type in CONVOLUTIONS
        for slot, operands in op.inputs.items():
            # Paddle Lite would take a float input for integers, beside such a weight.
            if not (is_convolution and slot == "Filter" and op.operands[0].grid is not None):
                operands[:] = map(self._without_pair, operands)
        x = op.operands[0] if is_convolution else None
        if x is not None and x.grid is not None and not x.produced_by("dequantize_linear"):
            op.operands[0] = self._pair(x, x.grid)
        if op.type == "elementwise_add":
            self._flatten_bias(op)
        self.program.add(op)
        for y in op.outputs["Out"] if keeps_grid(op) else ():
            y.grid = op.operands[0].grid

    def _add_lifted(self, op: LegacyOp) -> bool:
        """An activation or a sum behind a Conv1D. Between two of those, no axis comes or goes."""
        if op.type in CONVOLUTIONS and (lift := op.operands[0].produced_by("unsqueeze2")):
            lifted, axis = self._lifted.get(lift.operands[0], (None, None))
            if lifted is not None and _only_axis(lift) == axis:
                op.operands[0] = lifted
        if op.type == "squeeze2" and (axis := _only_axis(op)) in (1, 2):
            if (len(op.operands[0].shape), len(op.result.shape)) == (4, 3):
                self._lifted[op.result] = op.operands[0], axis
            return False
        axes = {self._lifted.get(x, (x, None))[1] for x in op.reads}
        if op.type not in (*ACTIVATIONS, "elementwise_add") or len(axes) > 1:
            return False
        y, axis = op.result, axes.pop()
        if axis is None:
            return False
        op.inputs = {slot: [self._lifted[x][0] for x in own] for slot, own in op.inputs.items()}
        op.outputs["Out"] = [self.program.like(y, (*y.shape[:axis], 1, *y.shape[axis:]))]
        result = op.result
        self.add(op)
        self._squeezed(result, y, axis)
        return True

    def _squeezed(self, lifted: Variable, y: Variable, axis: int) -> Variable:
        return self._move("squeeze2", lifted, y, axes=[axis])

    def _add_as_convolution(self, op: LegacyOp) -> bool:
        """A Linear. Paddle's integer fc mixes up its weight's scales."""
        if op.type != "matmul_v2":
            return False
        (x, other), y = op.reads, op.result
        mark = self._weight_marks.get(other)
        is_plain = not (op.attributes.get("trans_x") or op.attributes.get("trans_y"))
        if mark is None or x.grid is None or not is_plain or len(other.shape) != 2:
            return False
        if not 2 <= len(x.shape) <= 4 or mark.weight.axis == 0:
            return False
        inputs = {"Input": [self._to_planes(x)], "Filter": [self._weight(mark, as_kernel=True)]}
        planes = self.program.like(inputs["Input"][0])
        planes.shape = (planes.shape[0], y.shape[-1], *planes.shape[2:])
        self.add(LegacyOp("conv2d", inputs, {"Output": [planes]}))
        self._from_planes(planes, y)
        return True

    def _add_on_planes(self, op: LegacyOp) -> bool:
        """An op on channels that come last, or what the convolution in front can take in."""
        key = next((key for key in _LAYOUTS if op.attributes.get(key) == "NHWC"), None)
        if key is not None and len(op.operands[0].shape) == 4:
            op.attributes[key] = "NCHW"
        elif not op.reads or op.reads[0] not in self._planes:
            return False
        elif op.type == "elementwise_add":
            x, bias = op.reads
            if (
                bias.data is None
                or bias.shape[-1:] != (bias.data.size,)
                or op.result.shape != x.shape
            ):
                return False
            if bias.shape[-1] != x.shape[-1]:
                return False
            op.inputs["Y"] = [self.program.constant(bias.name, bias.values.ravel())]
            op.attributes["axis"] = 1
        elif op.type not in ACTIVATIONS or len(op.reads) > 1:
            return False
        op.operands[0], y = self._to_planes(op.operands[0]), op.result
        sizes = y.shape[1:-1] if len(y.shape) == 4 else op.operands[0].shape[2:]
        planes = self.program.like(y, (y.shape[0], y.shape[-1], *sizes))
        op.outputs = {
            slot: [planes if x is y else x for x in own] for slot, own in op.outputs.items()
        }
        self.add(op)
        self._from_planes(planes, y)
        return True

    def _pad_apart(self, pool: LegacyOp) -> None:
        """Under oneDNN an average that counts its padding counts what ceil_mode adds too."""
        attributes, x = pool.attributes, pool.operands[0]
        if (
            attributes["pooling_type"] != "avg"
            or attributes["exclusive"]
            or not attributes["ceil_mode"]
        ):
            return
        pads = attributes["paddings"]
        if attributes["padding_algorithm"] != "EXPLICIT" or len(pads) != 2:
            return
        attributes.update(exclusive=True, paddings=[0, 0])
        if any(pads):
            sizes = (size if size < 0 else size + 2 * pad for size, pad in zip(x.shape[2:], pads))
            pool.operands[0] = self.program.like(x, (*x.shape[:2], *sizes))
            self._pad(x, pool.operands[0], *pads)

    def _pad(self, x: Variable, y: Variable, rows: int, columns: int) -> None:
        """The op for four axes crashes the runtime."""
        deep, padded = (self.program.like(v, (*v.shape[:2], 1, *v.shape[2:])) for v in (x, y))
        self._move("unsqueeze2", x, deep, axes=[2])
        attributes = {"paddings": [columns, columns, rows, rows, 0, 0]}
        self.program.add(LegacyOp("pad3d", {"X": [deep]}, {"Out": [padded]}, attributes))
        self._move("squeeze2", padded, y, axes=[2])

    def _move(self, op_type: str, x: Variable, y: Variable, **attributes: Any) -> Variable:
        outputs = {"Out": [y], "XShape": [self.program.like(x)]}
        self.add(LegacyOp(op_type, {"X": [x]}, outputs, attributes))
        return y

    def _to_planes(self, x: Variable) -> Variable:
        if x in self._planes:
            return self._planes[x]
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

    def _from_planes(self, planes: Variable, y: Variable) -> Variable:
        self._planes[y] = planes
        rank, (batch, width, *sizes) = len(y.shape), planes.shape
        if rank > 2:
            rows = y if rank == 4 else self.program.like(y, (batch, *sizes, width))
            planes = self._move("transpose2", planes, rows, axis=[0, 2, 3, 1])
        if rank < 4:
            self._move("reshape2", planes, y, shape=[0] * (rank - 1) + [width])
        return y

    def _without_pair(self, x: Variable) -> Variable:
        """Paddle takes ``dequantize_linear`` off any weight, and makes up for that in few ops."""
        op, program = x.produced_by("dequantize_linear"), self.program
        if op is None or op.reads[0] not in self.layers:
            return x
        stored, bounds, _ = op.reads
        shape = [-1 if axis == op.attributes["quant_axis"] else 1 for axis in range(len(x.shape))]
        steps = program.constant(
            bounds.name, bounds.values.reshape(shape) / np.float32(_WEIGHT_LEVELS)
        )
        inputs, y = {"X": [program.cast(stored, "float32")], "Y": [steps]}, program.like(x)
        program.add(LegacyOp("elementwise_mul", inputs, {"Out": [y]}))
        return y

    def _flatten_bias(self, add: LegacyOp) -> None:
        """Only a vector is taken into the convolution in front."""
        x, bias = add.inputs["X"][0], add.inputs["Y"][0]
        is_bias = bias.data is not None and x.produced_by(*CONVOLUTIONS)
        if is_bias and bias.shape == (1, x.shape[1], 1, 1):
            add.inputs["Y"] = [self.program.constant(bias.name, bias.values.ravel())]
            add.attributes["axis"] = 1
