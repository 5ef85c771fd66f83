"""Keeping Paddle Inference's own passes from changing what was trained.

The faults that are steered round here are those of Paddle 3.3.1. Each has a test.
"""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from ..forms import Grid
from .pairs import CONVOLUTIONS, Pairs, keeps_grid
from .program import Op, Program, Variable

_PASS_RANGES = (
    *("concat", "nearest_interp_v2", "pool2d", "reshape2", "scale", "slice", "split"),
    "transpose2",
)
_MAY_ROUND = (
    *("concat", "elementwise_add", "elementwise_mul", "elementwise_sub", "matmul_v2", "pool2d"),
)
_PAIR = ("quantize_linear", "dequantize_linear")


def fence(program: Program, x: Variable) -> Op:
    """A copy, across which no range is handed on."""
    y = program.like(x)
    y.maker = Op("sum", {"X": [x]}, {"Out": [y]})
    return y.maker


def steer(pairs: Pairs) -> None:
    _Steering(pairs).run()


def _is_unsigned(x: Variable) -> bool:
    """As the runtime sees it."""
    while (op := x.maker) is not None and (op.type in _PAIR or keeps_grid(op)):
        if op.type not in (*_PAIR, *_PASS_RANGES):
            return False
        x = op.operands[0]
    return x.made_by("relu", "relu6") is not None


def _is_convolved(x: Variable) -> bool:
    """Whether a convolution makes it, with what the runtime folds into one."""
    while (op := x.made_by("batch_norm", "elementwise_add")) is not None:
        if any(constant.data is None for constant in op.reads[1:]):
            return False
        x = op.operands[0]
    return x.made_by(*CONVOLUTIONS) is not None


class _Steering:
    def __init__(self, pairs: Pairs) -> None:
        self._pairs, self._program = pairs, pairs.program
        self._ops = self._program.live_ops(self._program.outputs)
        self._readers: dict[Variable, list[Op]] = defaultdict(list)
        for op in self._ops:
            for x in op.reads:
                self._readers[x].append(op)
        self._before: dict[Op, list[Op]] = defaultdict(list)
        self._after: dict[Op, list[Op]] = defaultdict(list)
        self._on_integers: set[Op] = set()

    def run(self) -> None:
        for op in self._ops:
            if op.type == "matmul_v2" and self._is_layer(op):
                self._widen_if_square(op)
            elif op in self._pairs.grids:
                self._confine_range(op, self._pairs.grids[op])
        for op in self._ops:
            if op.type == "elementwise_add" and self._would_fuse_wrongly(op):
                op.type, op.inputs, op.attributes = "sum", {"X": op.reads}, {}
            is_layer = op.type == "matmul_v2" and self._is_layer(op)
            is_exact = is_layer or op in self._on_integers or (keeps_grid(op) and op.result.grid)
            if op.type in _MAY_ROUND and not is_exact:
                op.attributes["skip_quant"] = 1
        self._program.ops = [
            each for op in self._ops for each in (*self._before[op], op, *self._after[op])
        ]

    def _is_layer(self, product: Op) -> bool:
        weight = product.inputs["Y"][0].made_by("dequantize_linear")
        return weight is not None and weight.operands[0] in self._pairs.layers

    def _confine_range(self, op: Op, grid: Grid) -> None:
        """Ranges are handed on in both directions, so that of an average would clip its terms."""
        for index, x in enumerate(op.operands):
            if (maker := x.maker) is None or x.grid == grid:
                continue
            passes = maker.type in _PASS_RANGES
            is_exact = maker.type == "concat" or (keeps_grid(maker) and maker.type != "split")
            is_shared = len(self._readers[x]) > 1 and op.type != "quantize_linear"
            if x.grid or is_shared or (passes and not is_exact):
                self._before[op].append(fence(self._program, x))
                op.operands[index] = self._before[op][-1].result
            elif passes:
                self._confine_range(maker, grid)
                if len(set(map(_is_unsigned, maker.operands))) == 1:  # A mixed concat raises.
                    self._on_integers.add(maker)

    def _has_range(self, x: Variable) -> bool:
        return x.grid is not None or any(
            op.type == "quantize_linear"
            or (op.type in _PASS_RANGES and op in self._on_integers and self._has_range(op.result))
            for op in self._readers[x]
        )

    def _would_fuse_wrongly(self, add: Op) -> bool:
        """A convolution that takes in a sum writes its result in the other operand's type.

        Where their signs differ, that clips it. Where either has no range, it falls back to float.
        """
        operands, y = add.reads, add.result
        if any(x.data is not None or x.shape != y.shape for x in operands):
            return False
        fusable = [x for x in operands if _is_convolved(x) and len(self._readers[x]) == 1]
        if not fusable:
            return False
        other = operands[operands[0] is fusable[0]]
        if [op.type for op in self._readers[y]] in (["relu"], ["relu6"]):
            y = self._readers[y][0].result
        has_ranges = self._has_range(y) and self._has_range(other)
        return not has_ranges or _is_unsigned(y) != _is_unsigned(other)

    def _widen_if_square(self, product: Op) -> None:
        """The scales of a square matrix would be taken for its rows'. So it gets a spare column."""
        weight = product.inputs["Y"][0]
        assert weight.maker is not None
        stored, bounds, zeros = weight.maker.reads
        width, last = product.result.shape[-1], product
        if weight.maker.attributes["quant_axis"] != 1 or stored.shape[0] != width:
            return
        if stored.shape[1] == width:  # Otherwise an earlier call of the layer has seen to it.
            for x in (stored, bounds, zeros):
                _pad(x, 1 if x is not zeros else 0)
        readers = self._readers[product.result]
        if [op.type for op in readers] == ["elementwise_add"] and readers[0].reads[
            1
        ].data is not None:
            bias = readers[0].reads[1]
            if bias.shape == (width,):
                last, product.result.shape = readers[0], (*product.result.shape[:-1], width + 1)
                last.inputs["Y"] = [_pad(self._program.constant(bias.name, bias.data), 0)]
        y, wide = last.result, self._program.like(last.result)
        weight.shape, wide.shape, wide.maker = stored.shape, (*y.shape[:-1], width + 1), last
        last.outputs["Out"] = [wide]
        bounds_kept = {"axes": [len(y.shape) - 1], "starts": [0], "ends": [width]}
        y.maker = Op("slice", {"Input": [wide]}, {"Out": [y]}, bounds_kept)
        self._after[last].append(y.maker)


def _pad(x: Variable, value: int) -> Variable:
    x.data = np.pad(x.values, [*[(0, 0)] * (len(x.shape) - 1), (0, 1)], constant_values=value)
    x.shape = x.data.shape
    return x
