"""Keeping Paddle Inference's own passes from changing what was trained.

The faults that are worked around here are those of Paddle 3.3.1. Each has a test.
"""

from __future__ import annotations

from collections import defaultdict

from ..emitters import AffineParams
from .program import LegacyOp, LegacyProgram, Variable
from .qdq import ACTIVATIONS, CONVOLUTIONS, PASS_RANGES, QdqWriter, keeps_grid

_MAY_ROUND = (
    *("concat", "elementwise_add", "elementwise_mul", "elementwise_sub", "matmul_v2", "pool2d"),
)


def fence(program: LegacyProgram, x: Variable) -> LegacyOp:
    """A copy, across which no range is handed on."""
    y = program.like(x)
    y.producer = LegacyOp("sum", {"X": [x]}, {"Out": [y]})
    return y.producer


def apply_workarounds(qdq: QdqWriter) -> None:
    _Workarounds(qdq).run()


def _is_convolved(x: Variable) -> bool:
    """Whether a convolution makes it, with what the runtime folds into one."""
    while (op := x.produced_by("batch_norm", "elementwise_add")) is not None:
        if any(constant.data is None for constant in op.reads[1:]):
            return False
        x = op.operands[0]
    return x.produced_by(*CONVOLUTIONS) is not None


def _keep_signed(op: LegacyOp) -> None:
    """Behind a ReLU the runtime takes unsigned integers, whose sums saturate without VNNI."""
    if op.type == "relu":
        op.type, op.attributes = "leaky_relu", {"alpha": 0.0}
    elif op.type == "relu6":
        op.type, op.attributes = "clip", {"min": 0.0, "max": 6.0}


class _Workarounds:
    def __init__(self, qdq: QdqWriter) -> None:
        self._qdq, self._program = qdq, qdq.program
        self._ops = self._program.live_ops(self._program.outputs)
        self._readers: dict[Variable, list[LegacyOp]] = defaultdict(list)
        for op in self._ops:
            for x in op.reads:
                self._readers[x].append(op)
        self._before: dict[LegacyOp, list[LegacyOp]] = defaultdict(list)
        self._on_integers: set[LegacyOp] = set()

    def run(self) -> None:
        for op in self._ops:
            if op in self._qdq.grids:
                self._confine_range(op, self._qdq.grids[op])
        for op in self._ops:
            if op.type == "elementwise_add" and self._would_fuse_wrongly(op):
                op.type, op.inputs, op.attributes = "sum", {"X": op.reads}, {}
            is_exact = op in self._on_integers or (keeps_grid(op) and op.result.grid)
            if op.type in _MAY_ROUND and not is_exact:
                op.attributes["skip_quant"] = 1
        for op in self._ops:
            if self._must_stay_apart(op):
                self._fence_off(op, 0)
        for op in self._ops:
            _keep_signed(op)
        # Ops that no output needs stay, since the check may ask for their results.
        self._program.ops = [x for op in self._program.ops for x in (*self._before[op], op)]

    def _fence_off(self, op: LegacyOp, index: int) -> None:
        self._before[op].append(fence(self._program, op.operands[index]))
        op.operands[index] = self._before[op][-1].result

    def _must_stay_apart(self, op: LegacyOp) -> bool:
        """A kernel that takes ops in loses a second activation, a scale, and a computed shape."""
        if op.type in ACTIVATIONS:
            return op.operands[0].produced_by(*ACTIVATIONS) is not None
        if op.type == "scale":
            is_tensor = op.result.dtype.kind == "f" and bool(op.result.shape)
            return op.operands[0].producer is not None and is_tensor
        is_computed = op.type == "reshape2" and len(op.reads) > 1
        return (
            is_computed and op.operands[0].produced_by("transpose2", "elementwise_add") is not None
        )

    def _confine_range(self, op: LegacyOp, grid: AffineParams) -> None:
        """Ranges are handed on in both directions, so that of an average would clip its terms."""
        for index, x in enumerate(op.operands):
            if (producer := x.producer) is None or x.grid == grid:
                continue
            passes = producer.type in PASS_RANGES
            is_exact = producer.type == "concat" or (
                keeps_grid(producer) and producer.type != "split"
            )
            is_shared = len(self._readers[x]) > 1 and op.type != "quantize_linear"
            if x.grid or is_shared or (passes and not is_exact):
                self._fence_off(op, index)
            elif passes:
                self._confine_range(producer, grid)
                self._on_integers.add(producer)

    def _has_range(self, x: Variable) -> bool:
        return x.grid is not None or any(
            op.type == "quantize_linear"
            or (op.type in PASS_RANGES and op in self._on_integers and self._has_range(op.result))
            for op in self._readers[x]
        )

    def _would_fuse_wrongly(self, add: LegacyOp) -> bool:
        """A convolution that takes in a sum falls back to float where either has no range."""
        operands, y = add.reads, add.result
        if any(x.data is not None or x.shape != y.shape for x in operands):
            return False
        fusable = [x for x in operands if _is_convolved(x) and len(self._readers[x]) == 1]
        if not fusable:
            return False
        other = operands[operands[0] is fusable[0]]
        if [op.type for op in self._readers[y]] in (["relu"], ["relu6"]):
            y = self._readers[y][0].result
        return not (self._has_range(y) and self._has_range(other))
