"""The layer that runs a saved program, op by op."""

from __future__ import annotations

import functools
import inspect
import keyword
import re
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from typing import Any

import paddle
from paddle import nn
from paddle.pir.core import _convert_into_value
from paddle.static import InputSpec

from .._paddle.compiling import is_tracing, traceable
from .._paddle.structure import as_tensors
from .ops import function_of, integers

_POSITIONAL = inspect.Parameter.POSITIONAL_OR_KEYWORD
_MOST_TO_COMPILE = 32


class Argument:
    """What is not known until a pass. Any other argument of an op is a plain Python value."""

    def value(self, block: Block, slots: dict[int, Any]) -> Any:
        raise NotImplementedError


@dataclass(frozen=True)
class Slot(Argument):
    """An input of the block, or the result of an earlier op."""

    number: int

    def value(self, block: Block, slots: dict[int, Any]) -> Any:
        return slots[self.number]


@dataclass(frozen=True)
class Stored(Argument):
    """A parameter or buffer of the block."""

    key: str

    def value(self, block: Block, slots: dict[int, Any]) -> Any:
        tensor = getattr(block, self.key)
        return _convert_into_value(tensor) if is_tracing() else tensor


@dataclass
class Several(Argument):
    items: list[Any]

    def value(self, block: Block, slots: dict[int, Any]) -> Any:
        return [_value(item, block, slots) for item in self.items]


@dataclass
class Sizes(Argument):
    source: Argument

    def value(self, block: Block, slots: dict[int, Any]) -> Any:
        return integers(self.source.value(block, slots))


@dataclass(frozen=True)
class Dtype(Argument):
    name: str

    def value(self, block: Block, slots: dict[int, Any]) -> Any:
        return getattr(paddle.base.core.DataType, self.name)


class Device(Argument):
    def value(self, block: Block, slots: dict[int, Any]) -> Any:
        return paddle.framework._current_expected_place()


def _value(argument: Any, block: Block, slots: dict[int, Any]) -> Any:
    return argument.value(block, slots) if isinstance(argument, Argument) else argument


def slots_in(argument: Any) -> Iterator[Slot]:
    if isinstance(argument, Slot):
        yield argument
    elif isinstance(argument, Sizes):
        yield from slots_in(argument.source)
    elif isinstance(argument, (list, Several)):
        for item in argument.items if isinstance(argument, Several) else argument:
            yield from slots_in(item)


@dataclass
class Instruction:
    op: str
    """The name of one of Paddle's ops, or of a sublayer."""
    arguments: list[Any]
    results: list[int]
    """The slots for its tensors, in order."""
    is_layer: bool = False
    frees: list[int] = field(default_factory=list)
    """The slots that nothing reads after it."""


class Block(nn.Layer):
    """A list of ops. The names and strings of the file are only ever data here."""

    def __init__(self) -> None:
        super().__init__()
        self._inputs: tuple[int, ...] = ()
        self._instructions: tuple[Instruction, ...] = ()
        self._outputs = Several([])

    @paddle.jit.not_to_static
    def forward(self, *inputs: Any) -> Any:
        return self._run(inputs, self._outputs)

    @paddle.jit.not_to_static
    def _run(self, inputs: Any, wanted: Several, kept: Container[int] = ()) -> Any:
        slots = dict(zip(self._inputs, inputs))
        for step in self._instructions:
            function = traceable(getattr(self, step.op)) if step.is_layer else function_of(step.op)
            results = function(*[_value(x, self, slots) for x in step.arguments])
            slots.update(zip(step.results, paddle.utils.flatten(results)))
            del results
            for number in step.frees:
                if number not in kept:
                    slots.pop(number, None)
        outputs = wanted.value(self, slots)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


class If(nn.Layer):
    """Each branch is a layer, so that a pass finds its ops whichever one runs."""

    def __init__(self, chosen: Block, other: Block) -> None:
        super().__init__()
        self.chosen, self.other = chosen, other

    @paddle.jit.not_to_static
    def forward(self, condition: Any, *inputs: Any) -> Any:
        branches = (functools.partial(traceable(x), *inputs) for x in (self.chosen, self.other))
        return paddle.static.nn.cond(condition, *branches)


class While(nn.Layer):
    def __init__(self, body: Block, carried: int) -> None:
        super().__init__()
        self.body, self._carried = body, carried

    @paddle.jit.not_to_static
    def forward(self, condition: Any, *inputs: Any) -> Any:
        state, outer = list(inputs[: self._carried]), inputs[self._carried :]
        if not is_tracing():  # In eager mode, Paddle's loop writes into the tensors it is given.
            while condition.item():
                condition, *state = paddle.utils.flatten(self.body(*state, *outer))
            return state
        return paddle.static.nn.while_loop(
            lambda goes_on, *_: goes_on,
            lambda _, *values: paddle.utils.flatten(traceable(self.body)(*values, *outer)),
            [condition, *state],
        )[1:]


@dataclass(frozen=True)
class Interface:
    """What a file must have to take the place of the one that was loaded."""

    inputs: tuple[tuple[str, tuple[int, ...], str], ...]
    """The name, shape and dtype of each."""
    output_names: tuple[str, ...]
    configs: dict[str, bytes]
    source_files: tuple[str, ...] = ()
    """The absolute paths of the program, its parameters and its configs."""


class InferenceModel(Block):
    """A saved inference model. It takes the file's inputs in order, by name, or as one dict."""

    interface: Interface
    _before_ending: Several | None = None
    """The outputs in training, if they are others."""

    @paddle.jit.not_to_static
    def forward(self, *inputs: Any) -> Any:
        if not self.training or self._before_ending is None:
            return Block.forward(self, *inputs)
        # The ending runs all the same, since a target knows each op by its turn.
        kept = {slot.number for slot in slots_in(self._before_ending)}
        return self._run(inputs, self._before_ending, kept)

    # ``to_static`` refuses more arguments than a signature has names for.
    forward.__signature__ = inspect.Signature(
        [inspect.Parameter("self", _POSITIONAL)]
        + [inspect.Parameter(f"x{i}", _POSITIONAL, default=None) for i in range(_MOST_TO_COMPILE)]
    )

    @property
    def input_spec(self) -> list[InputSpec]:
        return [InputSpec(shape, dtype, name) for name, shape, dtype in self.interface.inputs]

    @property
    def input_signature(self) -> inspect.Signature:
        keywords: list[str] = []
        for name, _, _ in self.interface.inputs:
            word = re.sub(r"\W|^(?=\d)|^$", "_", name, flags=re.ASCII)
            while word in (*keywords, "self") or keyword.iskeyword(word):
                word += "_"
            keywords.append(word)
        return inspect.Signature([inspect.Parameter(word, _POSITIONAL) for word in keywords])

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Hooks and quantizers see the inputs in one form, however they were given."""
        names = [name for name, _, _ in self.interface.inputs]
        if kwargs or len(args) != len(names) or isinstance(args[0], dict):
            args = self._in_order(names, args, kwargs)
        return nn.Layer.__call__(self, *as_tensors(args))

    def _in_order(self, names: list[str], args: Any, kwargs: dict[str, Any]) -> tuple[Any, ...]:
        if len(args) == 1 and isinstance(args[0], dict) and not kwargs:
            args, kwargs = (), {key: args[0][key] for key in names if key in args[0]}
        signature = self.input_signature
        words = dict(zip(names, signature.parameters))
        try:
            return signature.bind(*args, **{words.get(k, k): x for k, x in kwargs.items()}).args
        except TypeError as error:
            raise TypeError(f"This model takes the inputs {names}: {error}.") from None
