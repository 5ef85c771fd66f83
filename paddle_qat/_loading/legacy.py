"""Programs of Paddle 1 and 2, with the meaning that Paddle Inference gives them.

Paddle's translator takes an op's attributes as they stand. So what an old file leaves unsaid, or
says in an old way, is put into today's words first.
"""

from __future__ import annotations

import math
from typing import Any

import paddle
from paddle.base import core
from paddle.base.proto import framework_pb2

from .._checks import first_few

_KINDS = framework_pb2.VarType
_NOT_SAVED = (_KINDS.FEED_MINIBATCH, _KINDS.FETCH_LIST, _KINDS.RAW, _KINDS.STEP_SCOPES)
_RESIZES = ("bilinear_interp", "nearest_interp")
_SUCCESSORS = {
    **{name: f"{name}_v2" for name in (*_RESIZES, "top_k")},
    **dict.fromkeys(("multiclass_nms", "multiclass_nms2"), "multiclass_nms3"),
    "expand": "tile",
    "flatten2": "flatten_contiguous_range",
    "reshape": "reshape2",
    "transpose": "transpose2",
}
"""Ops that the translator does not know, each with the one that took its place."""


def translate(content: bytes) -> tuple[paddle.static.Program, list[str]]:
    """The program, and the names of all that was saved with it, read by an op or not."""
    blocks = framework_pb2.ProgramDesc.FromString(content).blocks
    if not blocks or not blocks[0].ops:
        raise ValueError("it holds no ops")
    known = {*core.get_all_op_names(), *_SUCCESSORS}
    if unknown := sorted({op.type for block in blocks for op in block.ops} - known):
        raise MissingOpsError(first_few(unknown))
    program = core.ProgramDesc(content)
    for block in map(program.block, range(program.num_blocks())):
        for op in [block.op(index) for index in range(block.op_size())]:
            _Updater(op, block).update()
    saved = (x for x in blocks[0].vars if x.persistable and x.type.type not in _NOT_SAVED)
    return paddle.pir.translate_to_pir(program), [x.name for x in saved]


class MissingOpsError(Exception):
    """The file names ops that this Paddle no longer has, or does not have yet."""


class _Updater:
    def __init__(self, op: Any, block: Any) -> None:
        self._op, self._block = op, block

    def update(self) -> None:
        op, kind = self._op, self._op.type()
        if kind in ("feed", "fetch"):
            return
        if kind in _RESIZES:
            self._update_resize()
        elif kind == "flatten2":
            self._update_flatten()
        elif kind == "expand":
            self._update_expand()
        elif kind == "fc":
            self._split_fc()
        elif kind == "multiclass_nms":
            op.set_output("Index", self._new_variable([-1, 1], core.VarDesc.VarType.INT32))
        op.set_type(_SUCCESSORS.get(kind, op.type()))
        op.check_attrs()  # It fills in the attributes that came later.
        if op.has_attr("is_test"):
            op._set_bool_attr("is_test", True)
        if self._attribute("reduce_all"):
            axes = list(range(len(self._shape("X"))))
            op._set_int32s_attr("axis" if op.has_attr("axis") else "dim", axes)
        if kind.startswith("elementwise_"):
            self._align_operands()

    def _attribute(self, name: str) -> Any:
        return self._op.attr(name) if self._op.has_attr(name) else None

    def _input(self, slot: str) -> list[str]:
        return self._op.input(slot) if slot in self._op.input_names() else []

    def _variable(self, name: str) -> Any:
        return self._block.find_var_recursive(name.encode())

    def _shape(self, slot: str) -> list[int]:
        return self._variable(self._input(slot)[0]).shape()

    def _new_variable(self, shape: list[int], dtype: Any) -> list[str]:
        name = f"tmp_{len(self._block.all_vars())}_of_op_{self._op.id()}"
        variable = self._block.var(name.encode())
        variable.set_shape(shape)
        variable.set_dtype(dtype)
        return [name]

    def _insert(
        self,
        kind: str,
        inputs: dict[str, list[str]],
        shape: list[int],
        dtype: Any,
        **attributes: Any,
    ) -> list[str]:
        """An op in front of this one. Returns its result."""
        block = self._block
        op = block._insert_op(
            next(i for i in range(block.op_size()) if block.op(i).id() == self._op.id())
        )
        op.set_type(kind)
        for slot, names in inputs.items():
            op.set_input(slot, names)
        op.set_output("Out", self._new_variable(shape, dtype))
        for key, value in attributes.items():
            op._set_attr(key, value)
        op.check_attrs()
        return op.output("Out")

    def _insert_on(self, slot: str, kind: str, shape: list[int], **attributes: Any) -> None:
        x = self._input(slot)
        dtype = self._variable(x[0]).dtype()
        self._op.set_input(slot, self._insert(kind, {"X": x}, shape, dtype, **attributes))

    def _align_operands(self) -> None:
        """The translator heeds ``axis`` only for the second operand, and not in a power."""
        axis, ranks = self._attribute("axis"), {x: len(self._shape(x)) for x in "XY"}
        slot = min("YX", key=ranks.__getitem__)
        missing = 0 if axis in (None, -1) else max(ranks.values()) - ranks[slot] - axis
        if missing > 0 and (slot == "X" or self._op.type() == "elementwise_pow"):
            axes = list(range(ranks[slot], ranks[slot] + missing))
            self._insert_on(slot, "unsqueeze2", self._shape(slot) + [1] * missing, axes=axes)
            self._op._set_int32_attr("axis", -1)

    def _update_resize(self) -> None:
        """The first version has one scale for both axes."""
        op, scale = self._op, self._attribute("scale") or 0.0
        op.remove_attr("scale")
        op._set_float32s_attr("scale", [scale] * 2 if scale > 0 else [])

    def _update_flatten(self) -> None:
        """It gives a matrix, of the axes in front of ``axis`` and of the rest."""
        op, shape = self._op, self._shape("X")
        axis = 1 if self._attribute("axis") is None else self._attribute("axis")
        if axis != 1:
            rows = [_product(shape[:axis]), *shape[axis:]]
            if axis == 0:
                self._insert_on("X", "unsqueeze2", rows, axes=[0])
            else:
                self._insert_on(
                    "X", _SUCCESSORS["flatten2"], rows, start_axis=0, stop_axis=axis - 1
                )
        op.remove_attr("axis")
        op._set_int32_attr("start_axis", 1)
        op._set_int32_attr("stop_axis", -1)

    def _update_expand(self) -> None:
        op = self._op
        op._set_int32s_attr("repeat_times", self._attribute("expand_times") or [])
        op.set_input("RepeatTimes", self._input("ExpandTimes"))
        op.set_input("repeat_times_tensor", self._input("expand_times_tensor"))

    def _split_fc(self) -> None:
        """Paddle's optimiser made it of a product, a bias and a ReLU."""
        op, result = self._op, self._variable(self._op.output("Out")[0])
        like, count = (result.shape(), result.dtype()), self._attribute("in_num_col_dims") or 1
        factors = {"X": self._input("Input"), "Y": self._input("W")}
        y = self._insert("mul", factors, *like, x_num_col_dims=count)
        if self._input("Bias"):
            y = self._insert("elementwise_add", {"X": y, "Y": self._input("Bias")}, *like)
        op.set_type(self._attribute("activation_type") or "assign")
        for slot in op.input_names():
            op.remove_input(slot)
        op.set_input("X", y)


def _product(sizes: list[int]) -> int:
    return -1 if -1 in sizes else math.prod(sizes)
