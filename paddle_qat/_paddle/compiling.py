"""How the package's code behaves under ``paddle.jit.to_static``.

With ``full_graph=True`` it is traced as it stands, on the plain ops. The default mode simulates
bytecode and cannot follow this code, so there each quantized layer runs eagerly between graphs.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import paddle
from paddle import nn
from paddle.jit.dy2static.program_translator import (
    ASTStaticFunction,
    ProgramCache,
    StaticFunction,
    SymbolicStaticFunction,
    unwrap_decorators,
)
from paddle.jit.sot.psdb import fallback
from paddle.pir.core import _convert_into_value


def is_tracing() -> bool:
    return not paddle.in_dynamic_mode()


_CACHES: weakref.WeakSet[ProgramCache] = weakref.WeakSet()
"""Those that hold programs with this package's decisions traced into them."""


def _note_program_cache() -> None:
    frame: Any = sys._getframe(2)
    while frame is not None and frame.f_code is not ProgramCache.__getitem__.__code__:
        frame = frame.f_back
    if frame is not None:
        _CACHES.add(frame.f_locals["self"])


def forget_programs() -> None:
    """Have ``to_static`` trace again, after a change that a traced program would not see."""
    for cache in list(_CACHES):
        cache.clear()


def has_whole_program(function: Any) -> bool:
    """Whether ``to_static(full_graph=True)`` has traced it."""
    return isinstance(function, ASTStaticFunction) and function.get_traced_count() > 0


def _is_own_forward(layer: nn.Layer, function: Any) -> bool:
    is_its_own = getattr(function, "__self__", layer) is layer
    return is_its_own and getattr(function, "__func__", function) is type(layer).forward


@contextmanager
def uncompiled(model: nn.Layer) -> Iterator[None]:
    """Lets layers change their class under the default mode of ``to_static``.

    That mode sets ``forward`` on the layer that it is given, and leaves a bound one on each layer
    that it has run. Either would go on running the old class's.
    """
    simulated = []
    for layer in model.sublayers(include_self=True):
        own: Any = vars(layer).get("forward")
        is_simulated = isinstance(own, SymbolicStaticFunction)
        function = own.dygraph_function if is_simulated else own
        if _is_own_forward(layer, function):
            del vars(layer)["forward"]
            simulated += [(layer, type(layer), own)] if is_simulated else []
    yield
    for layer, earlier_class, own in simulated:
        if type(layer) is earlier_class:  # Any other runs eagerly in that mode.
            vars(layer)["forward"] = own


def remove_to_static(model: nn.Layer) -> None:
    """Inside ``temporary_eval``. Each ``forward`` is again the function that the user wrote."""
    for layer in model.sublayers(include_self=True):
        if isinstance(layer.forward, StaticFunction):
            vars(layer)["forward"] = unwrap_decorators(layer.forward)[1]


@contextmanager
def with_other_programs() -> Iterator[None]:
    """The same for a change that lasts only as long as the context."""
    earlier = {cache: cache._caches for cache in _CACHES}
    forget_programs()
    try:
        yield
    finally:
        forget_programs()
        for cache, programs in earlier.items():
            cache._caches = programs


def live(value: Any) -> Any:
    """A stored tensor as ops can take it here. Paddle lifts one only in code that it rewrites."""
    return _convert_into_value(value) if is_tracing() else value


def traceable(function: Callable[..., Any]) -> Callable[..., Any]:
    """A user's code may need its control flow converted."""
    return paddle.jit.dy2static.Call(function) if is_tracing() else function


def entry_point(method: Callable[..., Any]) -> Any:
    """Marks a method that Paddle calls: neither mode rewrites it or what it calls."""

    # No functools.wraps: Paddle would follow ``__wrapped__`` past this function.
    def entered(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_tracing():
            _note_program_cache()
        # This holds for one frame. Its ``recursive`` option does nothing on Python 3.13.
        fallback()
        simulator = paddle.base.core.set_eval_frame(None)
        try:
            return method(self, *args, **kwargs)
        finally:
            paddle.base.core.set_eval_frame(simulator)

    entered.__name__ = method.__name__  # Pickle finds a bound hook by it.
    return paddle.jit.not_to_static(entered)


def is_in_scope(value: Any) -> bool:
    """Whether an earlier result can be used here. One from inside another branch cannot."""
    if not isinstance(value, paddle.pir.Value) or (op := value.get_defining_op()) is None:
        return True
    own, block = op.get_parent_block(), paddle.pir.get_current_insertion_point().block()
    top = paddle.static.default_main_program().global_block()
    while block not in (own, top):
        block = block.parent_op.get_parent_block()
    return bool(block == own)
