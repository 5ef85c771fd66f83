"""Catching functional ops. Paddle has no hook for them, so its names are replaced during a call.

A stand-in passes straight through in every thread that has no handler, so other threads compute
what they did. Whether an op belongs to the handler's own layer is told from the stack.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import itertools
import operator
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import CodeType, FrameType, ModuleType
from typing import Any, NamedTuple, Protocol

import paddle
from paddle import Tensor, _C_ops, nn

from .._config.ops import OPS, WITH_OPERANDS
from .builds import functions_in_parts
from .compiling import entry_point, is_tracing
from .replacing import Replacement, SharedReplacements
from .structure import is_float_tensor, made_by, maker_of

CallSite = tuple[tuple[Any, ...], ...]
"""Where in the user's source an op is called: a position for each function on the way to it."""

_KEYWORDS = (("x", "input"), ("y", "other", "mat2"))
_RECOMPUTE = "paddle.distributed.fleet.recompute.recompute"


@dataclass
class OpCall:
    """One call of an op, which has not run yet."""

    op: str
    operands: list[Any]
    """Tensors or numbers, in the order of the formula: ``1 - x`` has ``[1, x]``."""
    attributes: tuple[Any, ...]
    """The other positional arguments."""
    options: dict[str, Any]
    function: str
    run: Callable[[list[Any]], Any]
    """Computes it from such operands, never in place."""
    in_place: bool = False

    @property
    def rank(self) -> int:
        return max(x.ndim for x in self.operands if is_float_tensor(x))


class Handler(Protocol):
    def handle(self, call: OpCall, caller: FrameType) -> Any:
        """The op's result, or ``None`` to let it run as it was written."""

    def recomputed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """What to give Paddle's ``recompute``, which calls it again during backward."""


class _Spelling(NamedTuple):
    op: str
    function: str
    reflected: bool = False
    in_place: bool = False


class _State(threading.local):
    handler: Handler | None = None


_state = _State()


def _read(spelling: _Spelling, function: Any, args: Any, kwargs: Any) -> OpCall | None:
    name = spelling.op
    if kwargs.get("out") is not None:
        return None
    if name == "avg_pool" and any(isinstance(arg, str) and arg == "max" for arg in args):
        name = "max_pool"
    kind = OPS[name].kind
    count = 2 if kind in (*WITH_OPERANDS, "divide", "convolution") or name == "scale" else 1
    count = 1 if kind == "concat" else count
    operands, attributes, options = list(args[:count]), args[count:], dict(kwargs)
    for keywords in _KEYWORDS[len(operands) : count]:
        operands += [options.pop(key) for key in keywords if key in options]
    if len(operands) != count:
        return None
    if kind == "concat":
        operands = list(operands[0]) if isinstance(operands[0], (list, tuple)) else []
    # Sizes are Python numbers in eager mode and 0-D tensors in a trace, so neither counts.
    if not any(is_float_tensor(x) and x.ndim for x in operands):
        return None
    order = -1 if spelling.reflected else 1

    def run(operands: list[Any]) -> Any:
        leading = [operands] if kind == "concat" else operands[::order]
        return function(*leading, *attributes, **options)

    return OpCall(
        name, operands[::order], attributes, options, spelling.function, run, spelling.in_place
    )


@functools.lru_cache(maxsize=512)
def _stand_in(spelling: _Spelling, original: Any, out_of_place: Any) -> Any:
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        handler = _state.handler
        if handler is None:
            return original(*args, **kwargs)
        _state.handler = None  # The op may be made of others, and so are its sites.
        try:
            call = _read(spelling, out_of_place, args, kwargs)
            y = call and handler.handle(call, sys._getframe(1))
            return original(*args, **kwargs) if y is None else y
        finally:
            _state.handler = handler

    return paddle.jit.not_to_static(stand_in)


def compute(call: OpCall, function: Callable[[list[Any]], Any]) -> Any:
    """``function`` of the operands, left in the first of them if the op works in place."""
    if not call.in_place:
        return function(call.operands)
    x, *others = call.operands
    return _C_ops.assign_out_(function([x.clone(), *others]), x)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool = False) -> Tensor:
    y = _C_ops.matmul(x, weight, False, transposed)
    return y if bias is None else _C_ops.add(y, bias)


def _add_n(terms: Any) -> Tensor:
    return functools.reduce(operator.add, terms) if len(terms) > 1 else terms[0].clone()


@functools.lru_cache(maxsize=16)
def _in_parts(original: Any, parts: Any) -> Any:
    """An op that a trace or a runtime sees as several, so eager mode must too."""

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        is_own = _state.handler is not None and not kwargs and not _is_stock(sys._getframe(1))
        return parts(*args) if is_own else original(*args, **kwargs)

    return paddle.jit.not_to_static(stand_in)


def _is_stock(frame: FrameType) -> bool:
    return locate(frame)[1].f_code in _STOCK_FORWARDS


@functools.lru_cache(maxsize=16)
def _recomputing(original: Any) -> Any:
    def stand_in(function: Any, *args: Any, **kwargs: Any) -> Any:
        handler = _state.handler
        if handler is not None and not isinstance(function, nn.Layer):
            function = handler.recomputed(function)
        return original(function, *args, **kwargs)

    return stand_in


@functools.lru_cache(maxsize=16)
def _keeping_maker(original: Any) -> Any:
    """Adaptive pooling first swaps its input for another object with the same data."""

    def stand_in(x: Tensor, *args: Any) -> Tensor:
        y, maker = original(x, *args), maker_of(x)
        return y if maker is None else made_by(maker, y)

    return stand_in


@functools.cache
def _spellings() -> dict[str, _Spelling]:
    """By the name in ``_C_ops``."""
    return {
        name + suffix: _Spelling(op.name, name, in_place=bool(suffix))
        for op in OPS.values()
        for name in op.functions
        for suffix in ("", "_")
        if hasattr(_C_ops, name + suffix) and not (suffix and op.kind == "softmax")
    }


@functools.cache
def _aliases() -> list[tuple[ModuleType, str, str]]:
    """Some of Paddle's public functions are these very builtins, and modules import them."""
    builtins = {id(getattr(_C_ops, name)): name for name in _spellings()}
    return [
        (module, key, builtins[id(value)])
        for name, module in list(sys.modules.items())
        if isinstance(module, ModuleType) and module is not _C_ops
        if name != "paddle._pir_ops" and "libpaddle" not in name
        if not builtins.keys().isdisjoint(map(id, list(_names_of(module).values())))
        for key, value in list(_names_of(module).items())
        if id(value) in builtins
    ]


def _names_of(module: ModuleType) -> dict[str, Any]:
    return object.__getattribute__(module, "__dict__")  # A lazy module would load itself.


def look_for_aliases() -> None:
    """Take in the modules that were imported since the last look."""
    _aliases.cache_clear()
    _EAGER.is_outdated = True


def _operators(cls: type) -> list[Replacement]:
    spellings = (
        _Spelling(op.name, f"__{side}{op.operator}__", reflected=bool(side))
        for op in OPS.values()
        for side in ("", "r")
        if op.operator
    )
    return [
        (cls, spelling.function, _stand_in(spelling, original, original))
        for spelling in spellings
        if (original := vars(cls).get(spelling.function)) is not None
    ]


def _eager_replacements() -> list[Replacement]:
    functions, recompute = vars(_C_ops), importlib.import_module(_RECOMPUTE)
    stand_ins = {
        name: _stand_in(spelling, functions[name], functions[spelling.function])
        for name, spelling in _spellings().items()
    }
    for name, parts in (("linear", _linear), ("linear_v2", _linear), ("add_n", _add_n)):
        if name in functions:
            stand_ins[name] = _in_parts(functions[name], parts)
    replacements = [(_C_ops, name, stand_in) for name, stand_in in stand_ins.items()]
    for module, key, name in _aliases():
        # One that someone else has replaced stays, and is listed so that its return is noticed.
        if (alias := vars(module).get(key)) is not None:
            replacements.append(
                (module, key, stand_ins[name] if alias is functions[name] else alias)
            )
    reentrant = recompute.RecomputeFunction
    return [
        *replacements,
        *functions_in_parts(),
        *_operators(Tensor),
        (Tensor, "_use_gpudnn", _keeping_maker(Tensor._use_gpudnn)),
        (reentrant, "apply", staticmethod(_recomputing(reentrant.apply))),
        (
            recompute,
            "_recompute_without_reentrant",
            _recomputing(recompute._recompute_without_reentrant),
        ),
    ]


_EAGER = SharedReplacements(_eager_replacements)
_TRACED = SharedReplacements(lambda: _operators(paddle.pir.Value))


def intercepting(handler: Handler, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call ``function`` with this thread's ops going to ``handler``."""
    outer, _state.handler = _state.handler, handler
    try:
        with _EAGER:
            if not is_tracing():
                return function(*args, **kwargs)
            with _TRACED:
                return function(*args, **kwargs)
    finally:
        _state.handler = outer


@contextmanager
def handled_by(handler: Handler | None) -> Iterator[None]:
    """Another handler, or none, for part of a call of ``intercepting``."""
    outer, _state.handler = _state.handler, handler
    try:
        yield
    finally:
        _state.handler = outer


_STOCK_FORWARDS = {
    inspect.unwrap(cls.forward).__code__ for cls in (nn.Linear, nn.Conv1D, nn.Conv2D, nn.Conv3D)
}
_BOUNDARIES = {
    intercepting.__code__,
    nn.Layer.__call__.__code__,
    entry_point(_linear).__code__,
    # A layer's forward can be called directly, and is no part of its caller then either.
    *_STOCK_FORWARDS,
}


def locate(frame: FrameType) -> tuple[CallSite, FrameType]:
    """The way from the call of the innermost layer down to ``frame``, and that call's frame."""
    place = []
    while frame.f_code not in _BOUNDARIES and frame.f_back is not None:
        if _is_the_users(frame):
            place.append(position_of(frame))
        frame = frame.f_back
    return tuple(place), frame


def users_frames(frame: FrameType | None, last: FrameType | None = None) -> Iterator[FrameType]:
    """The user's code on the way from ``frame`` up to ``last``, or to the top."""
    while frame is not None and frame is not last:
        if _is_the_users(frame):
            yield frame
        frame = frame.f_back


def position_of(frame: FrameType) -> tuple[Any, ...]:
    return _position(frame.f_code, frame.f_lasti, frame.f_lineno)


def callers(frame: FrameType, count: int) -> CallSite:
    """The innermost positions in the user's code that lead to ``frame``."""
    return tuple(map(position_of, itertools.islice(users_frames(frame), count)))


def _is_the_users(frame: FrameType) -> bool:
    return is_users_module(frame.f_globals.get("__name__", ""))


def is_users_module(name: str) -> bool:
    package, _, inner = name.partition(".")
    return package not in ("paddle", "paddle_qat") or inner.startswith("vision.models")


def is_intercepting(boundary: FrameType) -> bool:
    return boundary.f_code is intercepting.__code__


@functools.lru_cache(maxsize=1 << 14)
def _position(code: CodeType, offset: int, line: int) -> tuple[Any, ...]:
    """It counts from the function's start, so that a pickle outlives edits elsewhere."""
    if not hasattr(code, "co_positions"):
        return code.co_name, line - code.co_firstlineno, offset
    # From Python 3.11 on, the offset of a call changes once the interpreter has specialised it.
    _, _, *columns = next(itertools.islice(code.co_positions(), offset // 2, None))
    return code.co_name, line - code.co_firstlineno, *columns
