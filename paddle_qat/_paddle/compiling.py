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
from paddle.jit.dy2static.program_translator import ASTStaticFunction, ProgramCache
from paddle.jit.sot.opcode_translator.executor.executor_cache import OpcodeExecutorCache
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


def forget_simulated_frames() -> None:
    """The default mode would go on running what it compiled of a layer that is now another."""
    OpcodeExecutorCache().cache.clear()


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
