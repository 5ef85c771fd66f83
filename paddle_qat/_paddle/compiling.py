"""How the package's code behaves under ``paddle.jit.to_static``.

With ``full_graph=True`` it is traced as it stands, on the plain ops. The default mode simulates
bytecode and cannot follow this code, so there each quantized layer runs eagerly between graphs.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import paddle
from paddle.jit.sot.psdb import fallback


def is_tracing() -> bool:
    return not paddle.in_dynamic_mode()


def traceable(function: Callable[..., Any]) -> Callable[..., Any]:
    """A user's code may need its control flow converted."""
    return paddle.jit.dy2static.Call(function) if is_tracing() else function


def entry_point(method: Callable[..., Any]) -> Any:
    """Marks a method that Paddle calls: neither mode rewrites it or what it calls."""

    # No functools.wraps: Paddle would follow ``__wrapped__`` past this function.
    def entered(self: Any, *args: Any, **kwargs: Any) -> Any:
        # This holds for one frame. Its ``recursive`` option does nothing on Python 3.13.
        fallback()
        simulator = paddle.base.core.set_eval_frame(None)
        try:
            return method(self, *args, **kwargs)
        finally:
            paddle.base.core.set_eval_frame(simulator)

    entered.__name__ = method.__name__  # Pickle finds a bound hook by it.
    return paddle.jit.not_to_static(entered)
