"""A layer's own attributes, past ``Layer.__getattr__`` and ``Layer.__setattr__``.

Those are slow, would register a layer or a tensor that is only referred to, and may be overridden
by the user's class.
"""

from __future__ import annotations

from typing import Any


def get_own(layer: object, name: str, default: Any = None) -> Any:
    return layer.__dict__.get(name, default)


def has_own(layer: object, name: str) -> bool:
    return name in layer.__dict__


def set_own(layer: object, **values: Any) -> None:
    layer.__dict__.update(values)


def pop_own(layer: object, name: str) -> Any:
    return layer.__dict__.pop(name, None)
