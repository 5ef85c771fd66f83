"""The walk over a captured program that each format's translation builds on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from paddle.autograd.backward_utils import ValueDict
from paddle.pir import Operation, Value

from .._paddle.programs import live_ops, overwritten_value
from .capture import Captured, op_name
from .formats import Refusal


class Unsupported(Exception):
    """Raised, with the reason, for an op that a format cannot express exactly."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


@dataclass
class _Memory:
    """What a value holds now. In-place ops change it for every later reader."""

    content: Any


class Walk:
    def __init__(self, captured: Captured) -> None:
        self.captured = captured
        self.ops = live_ops(captured.program, [*captured.inputs, *captured.outputs])
        self._memories = ValueDict()

    def translate(self, op: Operation) -> Sequence[Any]:
        """The op's results in the format. It may raise ``Unsupported``."""
        raise NotImplementedError

    def placeholder(self, value: Value) -> Any:
        """For a result of a refused op, so that the ops after it are checked too."""
        raise NotImplementedError

    def run(self) -> list[Refusal]:
        refusals = []
        for op in self.ops:
            try:
                self.visit(op)
            except Unsupported as reason:
                refusals.append((op_name(op), str(reason), self.captured.layer_of(op)))
                for value in op.results():
                    self.write(value, self.placeholder(value))
        return refusals

    def visit(self, op: Operation) -> None:
        for value, result in zip(op.results(), self.translate(op)):
            self.write(value, result)
        if (target := overwritten_value(op)) is not None:
            self._memories[target].content = self.read(op.result(0))
            self._memories[op.result(0)] = self._memories[target]

    def read(self, value: Value) -> Any:
        return self._memories[value].content if value.initialized() else None

    def write(self, value: Value, content: Any) -> None:
        if value.initialized():
            self._memories[value] = _Memory(content)
