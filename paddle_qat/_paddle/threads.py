"""Letting several threads call one model."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")

_LOCKS: weakref.WeakKeyDictionary[Any, threading.RLock] = weakref.WeakKeyDictionary()


def lock_of(layer: Any) -> threading.RLock:
    """For a layer that puts other values in its own attributes while it runs."""
    return _LOCKS.get(layer) or _LOCKS.setdefault(layer, threading.RLock())


class _Local(threading.local):
    def __reduce__(self) -> tuple[Any, ...]:
        return _Local, ()


class PerThread(Generic[Value]):
    """An attribute that belongs to the pass under way. A copy of its owner starts afresh."""

    def __init__(self, default: Callable[[Any], Value]) -> None:
        self._default = default

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: Any, owner: Any = None) -> Value:
        try:
            return instance._per_thread.__dict__[self._name]
        except (AttributeError, KeyError):
            value = self._default(instance)
            self.__set__(instance, value)
            return value

    def __set__(self, instance: Any, value: Value) -> None:
        local = vars(instance).get("_per_thread") or vars(instance).setdefault(
            "_per_thread", _Local()
        )
        local.__dict__[self._name] = value
