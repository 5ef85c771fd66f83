"""Replacing names of modules and classes for a while."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import ModuleType
from typing import Any

from paddle import _C_ops

Replacement = tuple[Any, str, Any]
"""A module or class, one of its names, and what to put there."""


class _Swap:
    """The replacements in one module or class."""

    def __init__(self, owner: Any, values: dict[str, Any]) -> None:
        self._owner, self._new = owner, values
        self._old = {name: vars(owner)[name] for name in values if name in vars(owner)}
        self._added = values.keys() - self._old.keys()

    def is_current(self) -> bool:
        present = vars(self._owner)
        return self._old.items() <= present.items() and present.keys().isdisjoint(self._added)

    def do(self) -> None:
        self._put(self._new)

    def undo(self) -> None:
        self._put(self._old)
        for name in self._added:
            delattr(self._owner, name)

    def _put(self, values: dict[str, Any]) -> None:
        if type(self._owner) is ModuleType:
            vars(self._owner).update(values)
            return
        for name, value in values.items():
            setattr(self._owner, name, value)


def _swaps(replacements: Iterable[Replacement]) -> list[_Swap]:
    by_owner: dict[Any, dict[str, Any]] = {}
    for owner, name, value in replacements:
        by_owner.setdefault(owner, {})[name] = value
    return [_Swap(owner, values) for owner, values in by_owner.items()]


@contextmanager
def replaced(replacements: Iterable[Replacement]) -> Iterator[None]:
    swaps = _swaps(replacements)
    for swap in swaps:
        swap.do()
    try:
        yield
    finally:
        for swap in swaps:
            swap.undo()


class SharedReplacements:
    """They stay for as long as any thread needs them.

    A pass may enter dozens of times, so they are listed again only if an original has changed.
    """

    def __init__(self, replacements: Callable[[], list[Replacement]]) -> None:
        self._replacements, self._lock = replacements, threading.Lock()
        self._users = 0
        self._swaps: list[_Swap] = []
        self.is_outdated = True

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                if self.is_outdated or not all(map(_Swap.is_current, self._swaps)):
                    self.is_outdated = False
                    self._swaps = _swaps(self._replacements())
                for swap in self._swaps:
                    swap.do()
            self._users += 1

    def __exit__(self, *error: Any) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                for swap in self._swaps:
                    swap.undo()


def wrapped_ops(names: Iterable[str], wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """``wrapper`` gets each call of those compiled ops, with the op as its first argument."""
    return replaced(
        [(_C_ops, name, functools.partial(wrapper, getattr(_C_ops, name))) for name in names]
    )
