"""Recomputed blocks. Their second run must update nothing, and must repeat the first.

Paddle has no flag for either run, and the arguments are the same, so only the stack can tell. A
reentrant recompute is a ``PyLayer``, whose two methods share a context. The other kind runs again
in an ``unpack`` hook, which shares a ``storage`` with the function that made it.
"""

from __future__ import annotations

import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, TypeVar

from paddle.autograd import PyLayerContext

Value = TypeVar("Value")

_Role = tuple[str, bool]
"""The variable that holds what both runs share, and whether this is the second."""
_ROLES: dict[int, tuple[CodeType, _Role | None]] = {}
"""By id, since hashing code is slow. The code is kept, or its id would be used again."""
_MOST_ROLES = 1 << 14


class _Tape:
    def __init__(self) -> None:
        self.values: dict[int, list[Any]] = defaultdict(list)
        self.played: Counter[int] = Counter()


def _role_of(code: CodeType) -> _Role | None:
    if code.co_name in ("forward", "backward") and code.co_argcount:
        first = code.co_varnames[0]
        return (
            None
            if first == "self" and code.co_name == "forward"
            else (first, code.co_name == "backward")
        )
    if code.co_name == "unpack" and "storage" in code.co_freevars:
        return "storage", True
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return (
        ("storage", False) if any(_role_of(each) == ("storage", True) for each in inner) else None
    )


def _runs() -> Iterator[tuple[Any, bool]]:
    """The recomputes that this call is inside, innermost first."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        code = frame.f_code
        known = _ROLES.get(id(code))
        if known is None:
            if len(_ROLES) == _MOST_ROLES:
                _ROLES.clear()
            known = _ROLES[id(code)] = code, _role_of(code)
        if role := known[1]:
            shared = frame.f_locals.get(role[0])
            is_storage = role[0] == "storage" and hasattr(shared, "__dict__")
            if is_storage or isinstance(shared, PyLayerContext):
                yield shared, role[1]
        frame = frame.f_back


def is_recomputing() -> bool:
    return any(is_second for _, is_second in _runs())


def is_in_recompute() -> bool:
    """Whether this is either run."""
    return any(True for _ in _runs())


def as_in_first_run(owner: object, value: Value) -> Value:
    """``value``, or in a second run what ``owner`` gave at this point of the first."""
    key, recording = id(owner), []
    for shared, is_second in _runs():
        tape = vars(shared).setdefault("_paddle_qat_tape", _Tape())
        if not is_second:
            recording.append(tape)
            continue
        if earlier := tape.values.get(key):
            value = earlier[tape.played[key] % len(earlier)]  # A kept graph replays once more.
            tape.played[key] += 1
        break
    for tape in recording:
        tape.values[key].append(value)
    return value
