"""A layer whose ``forward`` has functional ops with sites."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, ClassVar

from paddle import nn
from paddle.jit.dy2static.program_translator import StaticFunction

from .._checks import first_few
from .._paddle.attributes import has_own
from .._paddle.compiling import entry_point, is_tracing, traceable
from .._paddle.interception import (
    OpCall,
    compute,
    handled_by,
    intercepting,
    is_intercepting,
    locate,
)
from .._paddle.overrides import overridable
from .._paddle.structure import made_by
from .._runtime.ports import Ports
from .._runtime.steps import ByCallSite, ByScript, Event, OpQuantSpec, Override, Program
from ._base import Wrapper


class OpInterceptor(Wrapper):
    _float_class: ClassVar[Any]
    _ports: Ports

    @classmethod
    def _members_for(cls, float_class: Any) -> dict[str, Any]:
        # ``to_static`` and ``recompute`` bind arguments by the signature.
        forward = entry_point(cls._forward)
        forward.__name__ = "forward"
        forward.__signature__ = inspect.signature(_undecorated(float_class.forward))
        return {"forward": forward}

    @overridable
    def _stand_in_for(self, step: OpQuantSpec) -> Override | None:
        """Export and reports run some ops in their own way."""
        return None

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        ports = self._ports
        args, kwargs = ports.quantize_inputs(args, kwargs)
        program, forward = ports.current.program, _undecorated(self._float_class.forward)
        forward = traceable(forward.__get__(self))
        if program is None or not ports.is_enabled:
            with handled_by(None):
                return ports.quantize_outputs(forward(*args, **kwargs))
        finder: ByCallSite | ByScript = ByCallSite(program)
        if is_tracing():
            finder = ByScript(program, program.scripts.get(self.training, program.scripts[False]))
        output = intercepting(_Visit(self, program, finder), forward, *args, **kwargs)
        if missed := [step for step in finder.finish() if not _is_merged_by_hand(step)]:
            ports.warn_once(
                "This pass took another branch than the example inputs, and did not run "
                f"{first_few(repr(step.name) for step in missed)} as they did. Other ops stay "
                "float. If only training does so, call paddle_qat.calibrate after it."
            )
        program.scripts[self.training] = finder.script
        return ports.quantize_outputs(output)


def _is_merged_by_hand(step: OpQuantSpec) -> bool:
    return getattr(step.layer, "_reparam_conv", None) is not None


def _undecorated(forward: Any) -> Any:
    """A compiled ``forward`` would run its ops where they cannot be caught."""
    return forward.dygraph_function if isinstance(forward, StaticFunction) else forward


def can_intercept(layer: nn.Layer) -> bool:
    is_plain = inspect.isfunction(_undecorated(inspect.getattr_static(type(layer), "forward")))
    is_taken = isinstance(layer, Wrapper) or has_own(layer, "_ports")
    return is_plain and not is_taken and not has_own(layer, "forward")


class _Visit:
    """One call of a layer whose ops are intercepted."""

    def __init__(
        self, parent: OpInterceptor, program: Program, finder: ByCallSite | ByScript
    ) -> None:
        self._parent, self._program, self._finder = parent, program, finder
        self._outer = 0

    def handle(self, call: OpCall, caller: FrameType) -> Any:
        if call.op not in self._program.ops:
            return None
        place, boundary = locate(caller)
        step = self._finder.find(call, place, self._outer) if is_intercepting(boundary) else None
        if step is None:
            return None
        override, ports = self._parent._stand_in_for(step), self._parent._ports
        run = functools.partial(step.run, call, ports=ports, override=override)
        return made_by(step.name, compute(call, run))

    def recomputed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        scripts: list[list[Event]] = []

        def run(*args: Any, **kwargs: Any) -> Any:
            if scripts:
                replay = _Visit(self._parent, self._program, ByScript(self._program, scripts[0]))
                return intercepting(replay, function, *args, **kwargs)
            start, outer = len(self._finder.script), self._outer
            self._outer = len(locate(sys._getframe())[0])
            output = function(*args, **kwargs)
            self._outer = outer
            scripts.append(self._finder.script[start:])
            return output

        return run
