"""Reading a static program, and adding ops to one from eager mode."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import paddle
from paddle.autograd.backward_utils import ValueDict, ValueSet
from paddle.pir import Operation, Value


@contextmanager
def building(program: paddle.static.Program) -> Iterator[None]:
    """Paddle's functions add their ops to ``program``. Initializers go to one that is dropped."""
    static_mode = paddle.base.framework._dygraph_guard(None)
    with static_mode, paddle.static.program_guard(program, paddle.static.Program()):
        yield


class Names:
    """Names that are in use."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.taken = set(taken)
        self._numbers: Counter[str] = Counter()

    def claim(self, name: str) -> str:
        """``name``, numbered if it is taken already."""
        free = name
        while free in self.taken:
            self._numbers[name] += 1
            free = f"{name}_{self._numbers[name]}"
        self.taken.add(free)
        return free


def overwritten_value(op: Operation) -> Value | None:
    """The operand that an in-place op writes to."""
    if op.name() == "pd_op.assign_out_":
        return op.operand_source(1)
    # Batch norms end in an underscore because they update running statistics in training.
    if op.name().endswith("_") and not op.name().endswith("batch_norm_") and op.num_operands():
        return op.operand_source(0)
    return None


def operands(op: Operation) -> list[Value]:
    """All that ``op`` reads, in the branches and bodies of control flow too."""
    values = [value for value in op.operands_source() if value.initialized()]
    return values + [value for inner in _inner_ops(op) for value in operands(inner)]


def ops_behind(values: Iterable[Value], stops: Callable[[Operation], bool]) -> list[Operation]:
    """The ops that ``values`` are computed by, up to those that ``stops``, the last one first."""
    found: dict[int, Operation] = {}
    pending = list(values)
    while pending:
        op = pending.pop().get_defining_op()
        if op is not None and op.id() not in found and not stops(op):
            found[op.id()] = op
            pending += operands(op)
    return [found[number] for number in sorted(found, reverse=True)]


def depends_on_inputs(value: Value) -> bool:
    """Or on the turn of a loop, or on what is written in place."""
    ops = ops_behind([value], lambda _: False)
    values = [value, *(x for op in ops for x in operands(op))]
    is_written = any(
        (target := overwritten_value(op)) is not None and target.is_same(x)
        for x in values
        for op in x.all_used_ops()
    )
    makers = (x.get_defining_op() for x in values)
    return is_written or any(op is None or op.name() == "pd_op.data" for op in makers)


def is_same_value(first: Value, second: Value) -> bool:
    """A trace has ops for some copies and casts that eager mode leaves out."""
    while not first.is_same(second):
        op = second.get_defining_op()
        if op is None or op.name() not in ("pd_op.assign", "pd_op.cast"):
            return False
        second = op.operand_source(0)
    return True


def _inner_ops(op: Operation) -> list[Operation]:
    return [inner for block in op.blocks() for inner in block.ops]


def with_inner_ops(ops: Iterable[Operation]) -> list[Operation]:
    return [each for op in ops for each in (op, *with_inner_ops(_inner_ops(op)))]


def _written_values(op: Operation) -> list[Value]:
    target = overwritten_value(op)
    values = [] if target is None else [target]
    return values + [value for inner in _inner_ops(op) for value in _written_values(inner)]


def live_ops(program: paddle.static.Program, outputs: Iterable[Value]) -> list[Operation]:
    """The ops that ``outputs`` depend on, in program order."""
    return needed_ops(program.global_block().ops, outputs)


def needed_ops(ops: Sequence[Operation], outputs: Iterable[Value]) -> list[Operation]:
    # The result of an in-place op is another name for the memory that it wrote.
    memory = ValueDict()

    def memory_of(value: Value) -> Value:
        return memory[value] if value in memory else value  # noqa: SIM401 (ValueDict has no get)

    for op in ops:
        if (target := overwritten_value(op)) is not None:
            memory[op.result(0)] = memory_of(target)
    needed = ValueSet(memory_of(value) for value in outputs)
    live = []
    for op in reversed(ops):
        if any(memory_of(value) in needed for value in [*op.results(), *_written_values(op)]):
            live.append(op)
            for value in operands(op):
                needed.add(memory_of(value))
    return live[::-1]


def repeated(op: Any, operands: dict[int, Any]) -> Any:
    """The first result of a copy of a traced op, which has other operands at those indices."""
    mapping = paddle.pir.IrMapping()
    for operand in op.operands_source():
        mapping.add(operand, operand)
    copy = op.clone(mapping, paddle.pir.CloneOptions(False, True, True))
    for index, operand in operands.items():
        copy.operand(index).set_source(operand)
    return copy.result(0)
