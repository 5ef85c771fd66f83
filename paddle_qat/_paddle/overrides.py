"""The one way to observe or replace what a site, a quantizer or a wrapper does.

Export, calibration and reports use it. A method of ours must be marked ``@overridable``. Paddle's
and the user's layers cannot be, so they get ``replace_forward``. Overrides end with ``overriding``,
or with the ``temporary_eval`` that they were made in.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar, cast

from .attributes import get_own, has_own, pop_own, set_own
from .compiling import entry_point

Method = TypeVar("Method", bound=Callable[..., Any])


def overridable(method: Method) -> Method:
    name = method.__name__

    @functools.wraps(method)
    def dispatch(self: Any, *args: Any) -> Any:
        overrides = self.__dict__.get("_overrides")
        return overrides[name](*args) if overrides and name in overrides else method(self, *args)

    dispatch.default = method  # type: ignore[attr-defined]
    return cast(Method, dispatch)


def is_overridden(layer: object) -> bool:
    return has_own(layer, "_overrides")


def original(layer: object, name: str) -> Callable[..., Any]:
    """The method, past any override."""
    return functools.partial(getattr(type(layer), name).default, layer)


def override(layer: object, name: str, function: Callable[..., Any]) -> None:
    if not hasattr(getattr(type(layer), name), "default"):
        raise TypeError(f"{type(layer).__name__}.{name} is not marked as overridable.")
    set_own(layer, _overrides=get_own(layer, "_overrides", {}) | {name: function})


def replace_forward(layer: object, function: Callable[..., Any]) -> None:
    """Inside ``temporary_eval``, for a BatchNorm or a user's plug-in."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    set_own(layer, forward=types.MethodType(entry_point(forward), layer))


def observe(layer: object, name: str, callback: Callable[..., object]) -> None:
    """``callback`` gets the method's arguments first."""
    proceed = get_own(layer, "_overrides", {}).get(name, original(layer, name))

    def observed(*args: Any) -> Any:
        callback(*args)
        return proceed(*args)

    override(layer, name, observed)


@contextmanager
def overriding(
    name: str, functions: Mapping[Any, Callable[..., Any]], how: Callable[..., None] = override
) -> Iterator[None]:
    """For each layer, its function. ``how`` is ``override`` or ``observe``."""
    earlier = {layer: get_own(layer, "_overrides") for layer in functions}
    try:
        for layer, function in functions.items():
            how(layer, name, function)
        yield
    finally:
        for layer, overrides in earlier.items():
            pop_own(layer, "_overrides")
            if overrides:
                set_own(layer, _overrides=overrides)
