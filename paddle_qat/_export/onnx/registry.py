"""The table from Paddle op names to the functions that convert them."""

from __future__ import annotations

import inspect
import keyword
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from ..walk import Unsupported

Function = TypeVar("Function", bound=Callable[..., Any])

# Attributes that describe an op without changing what it computes.
_BOOKKEEPING = frozenset({"op_callstack", "persistable", "place", "stop_gradient", "struct_name"})


@dataclass(frozen=True)
class Converter:
    function: Callable[..., Any]
    ignored: frozenset[str]

    def __call__(self, graph: Any, operands: Sequence[Any], attributes: dict[str, Any]) -> Any:
        keywords = {
            f"{name}_" if keyword.iskeyword(name) else name: value
            for name, value in attributes.items()
            if name not in self.ignored
        }
        try:
            inspect.signature(self.function).bind(graph, *operands, **keywords)
        except TypeError as error:
            raise Unsupported(f"unknown form of this op: {error}") from None
        return self.function(graph, *operands, **keywords)


CONVERTERS: dict[str, Converter] = {}


def converts(*ops: str, ignoring: Iterable[str] = ()) -> Callable[[Function], Function]:
    """Register ``function(graph, *operands, **attributes)`` as the converter of ``ops``.

    An absent operand arrives as None and a list of tensors as a list. The function returns the
    op's result, or a tuple of its leading results, which are cast to Paddle's dtypes if need be.
    An op is refused if it has an attribute that the function neither takes nor is ``ignoring``.
    """

    def register(function: Function) -> Function:
        for op in ops:
            if op in CONVERTERS:
                raise ValueError(f"{op} has a converter already.")
            CONVERTERS[op] = Converter(function, _BOOKKEEPING.union(ignoring))
        return function

    return register
