"""The traced graph: the tensors of one pass, and what made and read each."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from paddle import nn

from .._config.ops import KEEPS_GRID
from .._paddle.interception import CallSite
from .._paddle.structure import Path
from .._runtime.affine import AffineOp
from .plan import Port

PORTS = ("inlet", "outlet")
PASSES_GRID = (*PORTS, *KEEPS_GRID)


@dataclass(eq=False)
class Node:
    """A tensor, and what made it."""

    kind: str
    """A kind of the op table, a port, "weighted", "batch_norm", "input", "output" or "other"."""
    layer: str
    """The layer whose call it is or, for a functional op, in whose ``forward`` it ran."""
    inputs: list[Node | None] = field(default_factory=list)
    """``None`` stands for a constant."""
    consumers: list[Node] = field(default_factory=list)
    call: int = 0
    path: Path = ()
    shape: tuple[int, ...] = ()
    is_layer: bool = False
    op: str = ""
    """Its name in the op table, if it is a functional op."""
    label: str = ""
    """The op's name within its layer, such as ``add_1``, if it was caught and can have sites."""
    term: AffineOp | None = None
    """If it only scales or shifts one tensor by a constant."""
    window: tuple[float, float] | None = None
    """If it gives the same for all inputs beyond these."""

    @property
    def port(self) -> Port:
        return Port(self.layer, self.call, self.path, self.label)

    @property
    def name(self) -> str:
        """What a rule matches."""
        return self.port.name

    @property
    def known_shape(self) -> tuple[int, ...]:
        """An op that was not caught has no shape, but a port that it goes to has."""
        return self.shape or next((x.shape for x in self.consumers if x.kind in PORTS), ())

    @property
    def origin(self) -> Node:
        """The op that computed these values, behind any ports and reshapes."""
        node = self
        while node.kind in PASSES_GRID and node.inputs and node.inputs[0] is not None:
            node = node.inputs[0]
        return node

    def uses(self) -> Iterator[Use]:
        """The ops that read these values, behind any ports and reshapes."""
        pending = [(self, True)]
        while pending:
            node, is_direct = pending.pop()
            for consumer in dict.fromkeys(node.consumers):
                if consumer.kind in PASSES_GRID and consumer.inputs[0] is node:
                    pending.append((consumer, is_direct and consumer.kind in PORTS))
                    continue
                for index, operand in enumerate(consumer.inputs):
                    if operand is node:
                        yield Use(consumer, index, is_direct)


class Use(NamedTuple):
    node: Node
    operand: int
    is_direct: bool
    """Whether it gets the very tensor."""


class TracedOp(NamedTuple):
    """A functional op as a pass will meet it again."""

    op: str
    rank: int
    place: CallSite
    label: str


@dataclass
class Trace:
    nodes: list[Node]
    """Producers come before their consumers."""
    calls: dict[str, int]
    places: dict[str, list[CallSite]] = field(default_factory=dict)
    """Where in the source each call of each layer came from."""
    traced_ops: dict[tuple[str, int], list[TracedOp]] = field(default_factory=dict)
    """For each call of a layer, the ops that were caught in it, in order."""
    proxies: dict[str, nn.Layer] = field(default_factory=dict)
    """By the op's name, the layer that is to stand in for each product with a parameter."""

    heads: dict[Port, str] = field(default_factory=dict)
    """The Embedding whose table each of these products is with."""
    tied_tables: set[str] = field(default_factory=set)
    """Those, and any whose ``attend`` is called."""
    merged: dict[str, list[str]] = field(default_factory=dict)
    """The convolutions that each of the proxies for a sum of branches takes in."""

    @property
    def parameters(self) -> set[int]:
        """The ids of the weights of those layers, and of the constants of scales and shifts."""
        constants = {id(node.term.constant) for node in self.nodes if node.term}
        return constants | {id(proxy.weight) for proxy in self.proxies.values()}
