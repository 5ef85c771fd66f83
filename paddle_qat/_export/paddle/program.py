"""A program of Paddle's legacy ops, and its two files."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy import ndarray
from paddle.base import core
from paddle.base.framework import OpProtoHolder
from paddle.base.proto import framework_pb2

from ..._paddle.programs import Names
from ..emitters import AffineParams

_KINDS = {"float16": "FP16", "float32": "FP32", "float64": "FP64"}
_ATTRIBUTE_TYPES = {
    getattr(framework_pb2, name): convert
    for names, convert in (
        ("INT INTS LONG LONGS", int),
        ("FLOAT FLOATS FLOAT64", float),
        ("BOOLEAN", bool),
    )
    for name in names.split()
}


@dataclass(eq=False)
class Variable:
    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    data: ndarray | None = None
    producer: LegacyOp | None = None
    grid: AffineParams | None = None
    """The one that its values are known to lie on."""

    @property
    def values(self) -> ndarray:
        assert self.data is not None
        return self.data

    def produced_by(self, *types: str) -> LegacyOp | None:
        return self.producer if self.producer is not None and self.producer.type in types else None


@dataclass(eq=False)
class LegacyOp:
    type: str
    inputs: dict[str, list[Variable]]
    outputs: dict[str, list[Variable]]
    attributes: dict[str, Any] = field(default_factory=dict)

    @property
    def reads(self) -> list[Variable]:
        return [x for slot in self.inputs.values() for x in slot]

    @property
    def operands(self) -> list[Variable]:
        """Those of the main slot."""
        return self.inputs.get("X") or self.inputs["Input"]

    @property
    def result(self) -> Variable:
        return self.results[0]

    @property
    def results(self) -> list[Variable]:
        return [y for slot in self.outputs.values() for y in slot if y.data is None]


def kind_of(dtype: Any) -> Any:
    name = np.dtype(dtype).name
    return getattr(core.VarDesc.VarType, _KINDS.get(name, name.upper()))


@functools.cache
def proto_of(op_type: str) -> Any:
    """The op's slots and attributes, or ``None`` if Paddle has no legacy op of that name."""
    return OpProtoHolder.instance().op_proto_map.get(op_type)


class LegacyProgram:
    def __init__(self, input_names: Iterable[str]) -> None:
        self.ops: list[LegacyOp] = []
        self.inputs: list[Variable] = []
        self.outputs: list[Variable] = []
        self.names = Names([*input_names, "feed", "fetch"])
        self.stamp = ""

    def constant(self, name: str, data: Any) -> Variable:
        array = np.asarray(data)
        return Variable(self.names.claim(name), array.dtype, array.shape, array)

    def like(self, x: Variable, shape: tuple[int, ...] | None = None) -> Variable:
        return Variable(self.names.claim("t"), x.dtype, shape or x.shape)

    def add(self, op: LegacyOp) -> LegacyOp:
        for y in op.results:
            y.producer = op
        self.ops.append(op)
        return op

    def cast(self, x: Variable, dtype: Any) -> Variable:
        y = Variable(self.names.claim("t"), np.dtype(dtype), x.shape)
        kinds = {"in_dtype": int(kind_of(x.dtype)), "out_dtype": int(kind_of(dtype))}
        self.add(LegacyOp("cast", {"X": [x]}, {"Out": [y]}, kinds))
        return y

    def live_ops(self, outputs: list[Variable]) -> list[LegacyOp]:
        needed = {y.producer for y in outputs}
        for op in reversed(self.ops):
            if op in needed:
                needed.update(x.producer for x in op.reads)
        return [op for op in self.ops if op in needed]

    def constants(self, outputs: list[Variable]) -> list[Variable]:
        reads = (x for op in self.live_ops(outputs) for x in op.reads)
        return list(dict.fromkeys(x for x in reads if x.data is not None))

    def save(self, path: Path, outputs: list[Variable], parameters: dict[str, ndarray]) -> None:
        """``parameters`` are all that the other file holds."""
        desc = core.ProgramDesc()
        block, ops = desc.block(0), self.live_ops(outputs)
        made = (y for op in ops for y in op.results)
        stored = (Variable(name, data.dtype, data.shape, data) for name, data in parameters.items())
        for x in (*self.inputs, *made, *stored):
            variable = block.var(x.name.encode())
            variable.set_shape(list(x.shape))
            variable.set_dtype(kind_of(x.dtype))
            variable.set_persistable(x.data is not None)
        ends = {}
        for name, kind in (("feed", "FEED_MINIBATCH"), ("fetch", "FETCH_LIST")):
            variable = block.var(name.encode())
            variable.set_type(getattr(core.VarDesc.VarType, kind))
            variable.set_persistable(True)
            ends[name] = [Variable(name, np.dtype("float32"), ())]
        feeds = (
            LegacyOp("feed", {"X": ends["feed"]}, {"Out": [x]}, {"col": i})
            for i, x in enumerate(self.inputs)
        )
        fetches = (
            LegacyOp("fetch", {"X": [y]}, {"Out": ends["fetch"]}, {"col": i})
            for i, y in enumerate(outputs)
        )
        for op in (*feeds, *ops, *fetches):
            _append(block, op)
        block.op(0)._set_attr("op_namescope", self.stamp)  # A label, which any op may have.
        desc._set_version()
        core.save_op_version_info(desc)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(desc.serialize_to_string())


def _append(block: Any, op: LegacyOp) -> None:
    desc, proto = block.append_op(), proto_of(op.type)
    desc.set_type(op.type)
    for slot in proto.inputs:
        desc.set_input(slot.name, [x.name for x in op.inputs.get(slot.name, ())])
    for slot in proto.outputs:
        desc.set_output(slot.name, [y.name for y in op.outputs.get(slot.name, ())])
    types = {attribute.name: attribute.type for attribute in proto.attrs}
    for name, value in op.attributes.items():
        if (convert := _ATTRIBUTE_TYPES.get(types.get(name))) is not None:
            value = [*map(convert, value)] if isinstance(value, list) else convert(value)
        desc._set_attr(name, value)
    desc.check_attrs()
    desc.remove_attr("op_callstack")
