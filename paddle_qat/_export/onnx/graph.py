"""The vocabulary of the converters: tensors whose types and sizes are known, and ops on them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Union

import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike

from ..walk import Unsupported
from .builder import Builder

OPSET = 21
IR_VERSION = 10

_RESULT_DTYPES = {
    **dict.fromkeys(("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"), "bool"),
    **dict.fromkeys(("IsInf", "IsNaN"), "bool"),
    **dict.fromkeys(("ArgMax", "ArgMin", "NonZero", "Shape", "Size"), "int64"),
}
# Constants up to this size are shapes and scalars, which converters want to see through.
_FOLDED_SIZE = 8


@dataclass(eq=False)
class Tensor:
    """A value, and what converters know of it. In ``shape``, None is a dynamic dimension."""

    value: ir.Value
    dtype: np.dtype
    shape: tuple[int | None, ...] = ()
    # The data of a constant or a parameter, or else what this tensor is computed from.
    data: np.ndarray | None = None
    operands: Sequence[Any] = ()
    # How many Paddle ops read it.
    readers: int = 0
    # Known for a vector of sizes: its entries. Known for an entry: whose size it is, on which axis.
    entries: list[Int] | None = None
    size_of: tuple[Tensor, int] | None = None
    bias_slot: BiasSlot | None = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    @property
    def op_type(self) -> str | None:
        node = self.value.producer()
        return None if node is None else node.op_type

    def typed(self, shape: Sequence[Any] | None) -> ir.Value:
        """The value with its type declared, as inputs and outputs need it."""
        self.value.dtype = ir.DataType.from_numpy(self.dtype)
        self.value.shape = None if shape is None else ir.Shape(shape)
        return self.value


@dataclass(frozen=True)
class BiasSlot:
    """Offered by the result of a product: ``fill(bias)`` computes it again, bias included."""

    axis: int
    layer: str
    fill: Callable[[Tensor], Tensor]


# An integer that is known now, or a one-element tensor that holds it at run time.
Int = Union[int, Tensor]
# Paddle passes a list of integers as one tensor or as a list of one-element tensors.
Ints = Union[Tensor, Sequence[Int]]


def channels_last(data_format: str) -> bool:
    return not data_format.startswith("NC")


class Graph(Builder):
    """``layer``, ``op`` and ``result_*`` describe the op being converted."""

    def __init__(self, reserved: Iterable[str]) -> None:
        root = ir.Graph([], [], nodes=[], opset_imports={"": OPSET}, name="model")
        super().__init__(
            ir.Model(root, ir_version=IR_VERSION, producer_name="paddle_qat"), reserved
        )
        self.op = ""
        self.result_dtype: np.dtype = np.dtype("float32")
        self.result_rank = 0
        self.used_results = 0
        """How many of the op's leading results it takes to cover all that are read."""
        self._small_constants: dict[tuple[Any, ...], Tensor] = {}

    @contextmanager
    def subgraph(self) -> Iterator[ir.Graph]:
        """Nodes go into a branch or a loop's body meanwhile."""
        outer, self.block = self.block, ir.Graph([], [], nodes=[], name=self.names.claim("block"))
        try:
            yield self.block
        finally:
            self.block = outer

    def emit(self, op_type: str, *inputs: Any, **attributes: Any) -> Tensor:
        """Add a node. A number takes the dtype of the tensors beside it; a list is int64."""
        return self.emit_many(1, op_type, *inputs, **attributes)[0]

    def emit_many(self, count: int, op_type: str, *inputs: Any, **attributes: Any) -> list[Tensor]:
        typed = inputs[1:] if op_type == "Where" else inputs
        dtype = next((x.dtype for x in typed if isinstance(x, Tensor)), np.dtype("int64"))
        tensors = [self._as_input(x, dtype) for x in inputs]
        node = self._node(op_type, [x and x.value for x in tensors], attributes, count)
        node.meta["rank"] = self.result_rank
        node.meta["dtype"] = dtype = np.dtype(_RESULT_DTYPES.get(op_type, dtype))
        return [Tensor(value, dtype, operands=tensors) for value in node.outputs]

    def _as_input(self, item: Any, dtype: np.dtype) -> Tensor | None:
        if item is None or isinstance(item, Tensor):
            return item
        if isinstance(item, (list, tuple)):
            return self.vector(item)
        return self.constant(item, item.dtype if isinstance(item, np.ndarray) else dtype)

    def constant(self, data: Any, dtype: DTypeLike) -> Tensor:
        with np.errstate(over="ignore"):
            array = np.asarray(data).astype(dtype)
        key = (array.dtype, array.shape, array.tobytes())
        if key in self._small_constants:
            return self._small_constants[key]
        tensor = self.stored("constant", array)
        if array.size <= _FOLDED_SIZE:
            self._small_constants[key] = tensor
        return tensor

    def stored(self, name: str, array: np.ndarray) -> Tensor:
        return Tensor(self._initializer(name, array), array.dtype, array.shape, array)

    def cast(self, x: Tensor, dtype: DTypeLike) -> Tensor:
        dtype = np.dtype(dtype)
        if x.dtype == dtype:
            return x
        if x.data is not None and x.data.size <= _FOLDED_SIZE:
            return self.constant(x.data, dtype)
        result = self.emit("Cast", x, to=int(ir.DataType.from_numpy(dtype)))
        result.dtype, result.shape = dtype, x.shape
        if dtype in (np.int32, np.int64):
            result.entries, result.size_of = x.entries, x.size_of
        return result

    def scalar(self, x: Int, dtype: DTypeLike = "int64") -> Tensor:
        """A number or a one-element tensor as a 0-D tensor."""
        if not isinstance(x, Tensor):
            return self.constant(x, dtype)
        if x.data is not None:
            return self.constant(x.data.reshape(()), dtype)
        return self.cast(self.emit("Reshape", x, []), dtype)

    def vector(self, items: Ints) -> Tensor:
        """Integers as one int64 tensor, which is a constant if they are all known."""
        if isinstance(items, Tensor) and items.entries is None and items.data is None:
            return self.cast(items if items.rank == 1 else self.emit("Reshape", items, [-1]), "i8")
        entries = self.entries(items)
        if not any(isinstance(entry, Tensor) for entry in entries):
            return self.constant(entries, "int64")
        pieces = [
            self.cast(self.emit("Reshape", entry, [1]), "int64")
            if isinstance(entry, Tensor)
            else [entry]
            for entry in entries
        ]
        result = self.emit("Concat", *pieces, axis=0)
        result.shape, result.entries = (len(entries),), entries
        return result

    def entries(self, items: Ints) -> list[Int]:
        """Integers one by one, as plain ints where they are known."""
        if not isinstance(items, Tensor):
            return [
                int(item.data.item())
                if isinstance(item, Tensor) and item.data is not None
                else item
                for item in items
            ]
        if items.data is not None:
            return [int(item) for item in items.data.flat]
        if items.entries is not None:
            return items.entries
        if items.shape in ((), (1,)):
            return [items]
        if items.shape[0] is None:
            raise Unsupported("a list of sizes whose length is only known at run time")
        return [self.emit("Gather", items, np.array(index)) for index in range(items.shape[0])]

    def known_ints(self, items: Ints, what: str) -> list[int]:
        entries = self.entries(items)
        known = [entry for entry in entries if not isinstance(entry, Tensor)]
        if len(known) < len(entries):
            raise Unsupported(f"{what} must be constant")
        return known

    def known_axis(self, axis: Tensor, rank: int) -> int:
        return self.known_ints(axis, "the axis")[0] % max(rank, 1)

    def size(self, x: Tensor, axis: int) -> Int:
        """The size of an operand on ``axis``."""
        axis %= x.rank
        if (known := x.shape[axis]) is not None:
            return known
        size = self.emit("Gather", self.emit("Shape", x), np.array(axis))
        size.size_of = (x, axis)
        return size

    def sizes(self, x: Tensor) -> list[Int]:
        return [self.size(x, axis) for axis in range(x.rank)]

    def transpose(self, x: Tensor, order: Sequence[int]) -> Tensor:
        if list(order) == list(range(x.rank)):
            return x
        result = self.emit("Transpose", x, perm=list(order))
        result.shape = tuple(x.shape[axis] for axis in order)
        return result

    def to_channels_first(self, x: Tensor, data_format: str) -> Tensor:
        if not channels_last(data_format):
            return x
        return self.transpose(x, [0, x.rank - 1, *range(1, x.rank - 1)])

    def from_channels_first(self, x: Tensor, rank: int, data_format: str) -> Tensor:
        if not channels_last(data_format) or rank == 2:
            return x
        return self.emit("Transpose", x, perm=[0, *range(2, rank), 1])
