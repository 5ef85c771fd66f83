"""Finding sites in a trace that has branches or loops on tensors.

Such a trace takes every branch, and each loop once, so it repeats no eager pass. Its ops and calls
are found as eager ones are: by their place in the source, and their turn there. Each turn of a loop
has ranges of its own, so the turns that have some are written out one by one.
"""

from __future__ import annotations

import itertools
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import paddle
from paddle.jit import dy2static

from .._paddle.interception import CallSite, OpCall, locate
from .._paddle.replacing import replaced
from .._paddle.statements import leads_to, statements
from .op_specs import Event, OpQuantSpec, OpSequence

Item = TypeVar("Item")

_DEEPEST_NESTING = 8
"""A turn inside the one before reads its integers. Protobuf limits how deep a file may nest."""


class _State(threading.local):
    is_on = False
    unfinished = 0
    """How often a turn was taken at a place that has further ones."""


_state = _State()


def finds_by_statement() -> bool:
    return _state.is_on


@contextmanager
def by_statement() -> Iterator[None]:
    _state.is_on = True
    try:
        with replaced([(dy2static, "While", _turn_by_turn(dy2static.While))]):
            yield
    finally:
        _state.is_on = False


def take_turn(items: Sequence[Item], turn: int) -> Item | None:
    _state.unfinished += any(item is not None for item in items[turn + 1 :])
    return items[turn] if turn < len(items) else None


def _turn_by_turn(loop: Callable[..., None]) -> Callable[..., None]:
    def unrolled(
        condition: Any,
        body: Any,
        getter: Any,
        setter: Any,
        return_name_ids: Any = None,
        push_pop_names: Any = None,
    ) -> None:
        variables = getter, setter, return_name_ids, push_pop_names
        goes_on = isinstance(condition(), paddle.pir.Value) and not push_pop_names

        def turns(depth: int) -> None:
            def turn() -> None:
                nonlocal goes_on
                before = _state.unfinished
                body()
                goes_on = _state.unfinished > before
                if goes_on and depth < _DEEPEST_NESTING:
                    turns(depth + 1)

            dy2static.IfElse(condition(), turn, lambda: None, *variables)

        while goes_on:
            turns(1)
        loop(condition, body, *variables)

    return unrolled


class ByStatement:
    """Finds the steps of a traced pass."""

    def __init__(self, program: OpSequence) -> None:
        self._program = program
        self._turns: Counter[tuple[tuple[str, CallSite], ...]] = Counter()
        self.script: list[Event] = []

    def find(self, call: OpCall, place: CallSite, outer: int) -> OpQuantSpec | None:
        way, known = statements(sys._getframe(), locate(sys._getframe())[1]), self._program.by_place
        keys = tuple(key for key in known if key[0] == call.op and leads_to(key[1], way))
        # The ops of one statement take their turns one after the other.
        steps = [*itertools.chain(*itertools.zip_longest(*(known[key] for key in keys)))]
        self._turns[keys] += 1
        step = take_turn(steps, self._turns[keys] - 1)
        self.script.append(Event(call.op, call.rank, step))
        return step

    def finish(self) -> list[OpQuantSpec]:
        return []
