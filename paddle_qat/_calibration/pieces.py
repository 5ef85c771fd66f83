"""Batches cut to a bounded size.

A backward pass keeps every activation, which for a page or a long line is several GB. So what needs
one, or many passes, runs on pieces: a few examples of a batch, or a tile of one example.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import paddle
from paddle import Tensor, nn

from .._paddle.hooks import temporary_hooks
from .._paddle.snapshot import eager, temporary_eval
from .._paddle.structure import map_leaves, tensors_in
from .._plugin import Plugin
from .._runtime.modes import disabled
from ..wrappers._catalog import wrapper_for
from .batches import Arguments, Spool, bytes_of, run_batch

PIECE_COST = 8_000_000
"""A call's cost is the number of values that its layers make. Backward keeps 40 bytes of each."""
_SHORTEST_TILE, _TILE_STEP = 64, 32
_MOST_PIECES, _MOST_BYTES = 256, 128 << 20

Region = tuple[slice, ...]
"""A part of a call's largest tensor."""


class Piece(NamedTuple):
    batches: Spool
    number: int
    region: Region
    cost: float

    @property
    def call(self) -> Arguments:
        return cut(self.batches[self.number], self.region)

    def examples(self, start: int, stop: int) -> Piece:
        first, size = sum(at.start for at in self.region[:1]), main_shape(self.call)[0]
        region = slice(first + start, first + stop), *self.region[1:]
        return self._replace(region=region, cost=self.cost * (stop - start) / size)


@contextmanager
def metering(model: nn.Layer) -> Iterator[Callable[[], int]]:
    """A function that gives the cost of the calls since it was last asked."""
    sizes: list[int] = []

    def note(layer: nn.Layer, args: Any, y: Any) -> None:
        sizes.extend(math.prod(each.shape) for each in tensors_in(y).values())

    def read() -> int:
        cost = sum(sizes)
        sizes.clear()
        return cost

    with temporary_hooks() as handles:
        layers = filter(wrapper_for, model.sublayers(include_self=True))
        handles += [layer.register_forward_post_hook(note) for layer in layers]
        yield read


def cost_per_byte(model: nn.Layer, call: Arguments) -> float:
    """From which the cost of other calls can be told without making them."""
    with temporary_eval(model), disabled(model), eager(), paddle.no_grad(), metering(model) as cost:
        run_batch(model, 0, call)
        return cost() / max(bytes_of(call), 1)


def main_shape(call: Arguments) -> tuple[int, ...]:
    return max((tuple(x.shape) for x in tensors_in(call).values()), key=math.prod, default=())


def cut(call: Arguments, region: Region) -> Arguments:
    """A copy of that part. Other tensors lose the same where they have the same size."""
    shape = main_shape(call)

    def part(_: Any, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        own = (
            at if size == main else slice(None) for at, size, main in zip(region, x.shape, shape)
        )
        index = tuple(own)
        return (x.detach()[index] if index else x.detach()).clone()

    return map_leaves(call, part)


def tiles(shape: tuple[int, ...], sizes: list[int]) -> list[Region]:
    """Regions of those sizes that cover the shape. The last ones overlap, so that all are whole."""
    starts = (
        dict.fromkeys(min(start, size - own) for start in range(0, size, own))
        for size, own in zip(shape, sizes)
    )
    return [
        tuple(slice(start, start + own) for start, own in zip(corner, sizes))
        for corner in itertools.product(*starts)
    ]


class Cutter:
    """Whether a model takes fewer examples, or smaller ones, is found out by trying."""

    def __init__(self, model: nn.Layer) -> None:
        self._model = model
        self._takes: dict[tuple[bool, ...], bool] = {}
        # A padding mask has the shape of the whole batch.
        self.is_masked = any(isinstance(x, Plugin) and x.padding for x in model.sublayers(True))

    def regions(self, call: Arguments, cost: float, most: float) -> tuple[list[Region], float]:
        """Regions that cost at most ``most`` each if the model allows it, and what each costs."""
        shape = main_shape(call)
        if cost <= most or not shape or self.is_masked:
            return [()], cost
        fewer = [math.ceil(shape[0] / min(math.ceil(cost / most), shape[0])), *shape[1:]]
        smaller = list(fewer)

        def cost_of(sizes: list[int]) -> float:
            return cost * math.prod(sizes) / math.prod(shape)

        while smaller[0] == 1 and cost_of(smaller) > most:
            axis = max(range(len(shape)), key=smaller.__getitem__)
            if smaller[axis] < 2 * _SHORTEST_TILE:
                break
            smaller[axis] = smaller[axis] * 3 // 4 // _TILE_STEP * _TILE_STEP
        for sizes in (smaller, fewer):
            if self.takes(call, sizes):
                return tiles(shape, sizes), cost_of(sizes)
        return [()], cost

    def takes(self, call: Arguments, sizes: list[int]) -> bool:
        axes = tuple(own < size for own, size in zip(sizes, main_shape(call)))
        if any(axes) and axes not in self._takes:
            self._takes[axes] = _runs(self._model, cut(call, tuple(map(slice, sizes))))
        return self._takes.get(axes, True)


def within(pieces: list[Piece], cost: float) -> list[Arguments]:
    """The first pieces, up to that total cost and a bounded size, and at least one."""
    calls, room = list[Arguments](), _MOST_BYTES
    for piece in pieces[:_MOST_PIECES]:
        call = piece.call
        cost, room = cost - piece.cost, room - bytes_of(call)
        if calls and min(cost, room) < 0:
            break
        calls.append(call)
    return calls


def joined(model: nn.Layer, pieces: list[Piece], cost: float) -> Arguments | None:
    """The first pieces as one batch, cropped to their usual shape, up to that total cost.

    A model that takes no such batch gets the first piece alone.
    """
    if not pieces:
        return None
    cutter, calls = Cutter(model), within(pieces, 2 * cost)
    usual = _usual(cutter, calls)
    sizes = main_shape(usual)[1:]
    parts: list[dict[Any, Tensor]] = []
    for index, (call, piece) in enumerate(zip(calls, pieces)):
        shape = main_shape(call)
        is_larger = len(shape) == len(sizes) + 1 and all(map(operator.ge, shape[1:], sizes))
        if is_larger and cutter.takes(call, [shape[0], *sizes]):
            regions = tiles(shape, [shape[0], *sizes])
            part = cut(call, regions[index % len(regions)])
            cost -= piece.cost * math.prod(sizes) / math.prod(shape[1:])
            if _form(part) == _form(usual) and (cost >= 0 or not parts):
                parts.append(tensors_in(part))
    if len(parts) < 2 or not all(x.ndim for x in parts[0].values()) or cutter.is_masked:
        return usual

    def join(parts: list[dict[Any, Tensor]]) -> Arguments:
        return map_leaves(
            usual, lambda at, x: paddle.concat([p[at] for p in parts]) if at in parts[0] else x
        )

    return join(parts) if _runs(model, join(parts[:2])) else usual


def _usual(cutter: Cutter, calls: list[Arguments]) -> Arguments:
    """One of a size that most calls can be cropped to, or else of the most common size."""
    by_size = sorted(calls, key=lambda call: math.prod(main_shape(call)[1:]))
    small, shape = by_size[len(calls) // 4], main_shape(by_size[-1])
    sizes = [*shape[:1], *map(min, main_shape(small)[1:], shape[1:])]
    if len(sizes) == len(shape) and cutter.takes(by_size[-1], sizes):
        return small
    forms = Counter(map(_form, calls))
    return max(calls, key=lambda call: forms[_form(call)])


def _form(call: Arguments) -> str:
    return repr(map_leaves(call, lambda _, x: (x.shape[1:], x.dtype) if paddle.is_tensor(x) else x))


def _runs(model: nn.Layer, call: Arguments) -> bool:
    try:
        with temporary_eval(model), disabled(model), eager(), paddle.no_grad():
            run_batch(model, 0, call)
    except Exception:  # It has a fixed size, or that axis is not what it seemed.
        return False
    return True
