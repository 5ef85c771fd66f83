"""A layer whose ``forward`` has functional ops with sites."""

from __future__ import annotations

import copy
import functools
import inspect
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, ClassVar, Union

import paddle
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
    is_users_module,
    locate,
)
from .._paddle.overrides import overridable
from .._paddle.recompute import is_in_recompute
from .._paddle.structure import made_by
from .._runtime.control_flow import ByStatement, finds_by_statement
from .._runtime.op_specs import ByCallSite, ByScript, Event, OpQuantSpec, OpSequence, Override
from .._runtime.ports import Ports
from ._base import Wrapper
from ._merged import MergedConv2D

Finder = Union[ByCallSite, ByScript, ByStatement]


class OpInterceptor(Wrapper):
    _float_class: ClassVar[Any]
    _ports: Ports

    @classmethod
    def _members_for(cls, float_class: Any) -> dict[str, Any]:
        # ``to_static`` and ``recompute`` bind arguments by the signature.
        forward = entry_point(cls._forward)
        forward.__name__ = "forward"
        forward.__signature__ = inspect.signature(_undecorated(float_class.forward))
        methods = inspect.getmembers(float_class, inspect.isfunction)
        own = {
            name: _as_entrance(x) for name, x in methods if _is_users_method(float_class, name, x)
        }
        return own | {"forward": forward}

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
        finder: Finder = ByCallSite(program)
        if finds_by_statement():
            finder = ByStatement(program)
        elif is_tracing():
            finder = ByScript(program, program.scripts.get(self.training, program.scripts[False]))
        output = self._intercepted(program, finder, forward, args, kwargs)
        if not isinstance(finder, ByStatement):
            program.scripts[self.training] = finder.script
        return ports.quantize_outputs(output)

    @entry_point
    def _call_from_outside(self, method: Any, args: Any, kwargs: Any) -> Any:
        ports, bound = self._ports, traceable(method.__get__(self))
        program = ports.calls[0].program if len(ports.calls) == 1 and ports.is_enabled else None
        part = program and _part_in(program, method.__name__)
        if not part:
            return bound(*args, **kwargs)
        finder: Finder = ByStatement(part) if is_tracing() else ByCallSite(part)
        return self._intercepted(part, finder, bound, args, kwargs)

    def _intercepted(
        self, program: OpSequence, finder: Finder, function: Any, args: Any, kwargs: Any
    ) -> Any:
        ports = self._ports
        was_running, ports.is_running = ports.is_running, True
        try:
            output = intercepting(_Visit(self, program, finder), function, *args, **kwargs)
        finally:
            ports.is_running = was_running
        if missed := [step for step in finder.finish() if not _is_merged_by_hand(step)]:
            ports.warn_once(
                "This pass took another branch than the example inputs, and did not run "
                f"{first_few(repr(step.name) for step in missed)} as they did. Other ops stay "
                "float. If only training does so, call paddle_qat.calibrate after it."
            )
        return output


def _is_users_method(cls: type, name: str, function: Any) -> bool:
    is_plain = inspect.getattr_static(cls, name) is function and not name.startswith("__")
    return (
        is_plain
        and not hasattr(nn.Layer, name)
        and not hasattr(OpInterceptor, name)
        and is_users_module(function.__module__ or "")
    )


def _as_entrance(method: Any) -> Any:
    """A method such as ``encode`` has its sites also when it is called from outside."""

    def entrance(self: OpInterceptor, *args: Any, **kwargs: Any) -> Any:
        if self._ports.is_running or is_in_recompute():
            return traceable(method.__get__(self))(*args, **kwargs)
        return self._call_from_outside(method, args, kwargs)

    functools.update_wrapper(entrance, method)
    own = vars(entrance)  # Paddle would follow ``__wrapped__`` past this function.
    own["__signature__"] = inspect.signature(own.pop("__wrapped__"))
    return paddle.jit.not_to_static(entrance)


def _part_in(program: OpSequence, method: str) -> OpSequence | None:
    """The ops of a method that ``forward`` calls once. Else no range is surely its own."""
    part, callers = copy.copy(program), set()
    part.by_place, part.traced = {}, []
    for (op, place), steps in program.by_place.items():
        if depths := [depth for depth, at in enumerate(place, 1) if at[0] == method]:
            part.by_place[op, place[: depths[-1]]] = steps
            callers.add(place[depths[-1] :])
    own = (step for steps in part.by_place.values() for step in steps if step is not None)
    if any(isinstance(step.layer, MergedConv2D) for step in own):
        return None  # A block's own merge may probe its branches, and needs them in float.
    is_once = any(len(steps) == 1 for steps in part.by_place.values())
    return part if is_once and len(callers) == 1 else None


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

    def __init__(self, parent: OpInterceptor, program: OpSequence, finder: Finder) -> None:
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
