"""The plan: plain data that says what will be done to a model, and why."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .._config.settings import Settings
from .._paddle.structure import Path
from .._plugin import Role
from .._runtime.affine import AffineOp
from .._runtime.dataflow import Dataflow

ALREADY_QUANTIZED = "already quantized"
INNER: Path = ("inner",)
"""The path of the tensor between a BatchNorm and the activation inside it."""
FLOAT_IS_FASTER = "float is faster here; a Rule with activation_bits=8 overrides that"
FUSED_STATES = "its states stay float inside the fused op; nn.RNN(cell) quantizes them"
MERGED = "it trains in float, and ships as part of"
NOT_REACHED = "not reached by the example inputs, so its own inputs are quantized"


class Port(NamedTuple):
    """A tensor in the arguments or the result of one call of a layer, or of an op in that call."""

    layer: str
    call: int
    path: Path
    op: str = ""

    @property
    def name(self) -> str:
        return ".".join(part for part in (self.layer, self.op) if part)


@dataclass
class PlannedSite:
    role: Role
    ports: list[Port]
    """The first owns the site. Any others get the same tensor, and share its result."""
    settings: Settings
    rule: str | None
    reason: str
    shape: tuple[int, ...] | None = None
    recipe_decides: bool = False
    """Whether it is the recipe's own quantizer for the result of a functional layer."""
    bounds: tuple[float, float] | None = None
    """The ends that the tensor is known to lie between."""
    window: tuple[float, float] | None = None
    """The ends beyond which its readers cannot tell values apart."""
    readers: list[Port] = field(default_factory=list)
    """With a window, those operands. Only they are rounded, so no other reader sees a clip."""
    aliases: list[Port] = field(default_factory=list)
    """Where each of the students that share it would have it, if it were quantized alone."""
    tensor: Any = None
    """The node of the trace that it rounds."""
    float_is_faster: bool | None = None
    """``None`` unless the target places by cost."""
    overrides_cost: bool = False

    @property
    def bits(self) -> int:
        bits = self.settings.weight_bits if self.role == "weight" else self.settings.activation_bits
        assert bits is not None
        return bits


@dataclass
class PlannedOp:
    """A functional op that a pass must find again."""

    op: str
    is_integer: bool = False
    sources: list[int | None] = field(default_factory=list)
    """For each operand, the index of the site on whose grid it lies."""
    makers: tuple[str | None, ...] = ()
    gate: str | None = None
    term: AffineOp | None = None


class PlannedChain(NamedTuple):
    """Scales and shifts to fold into a call of a layer."""

    layer: str
    call: int
    side: str
    ports: tuple[Port, ...]
    meets_padding: bool


class Skip(NamedTuple):
    layer: str
    reason: str


@dataclass
class Plan:
    weighted: list[str] = field(default_factory=list)
    """The layers that become wrappers."""
    sites: list[PlannedSite] = field(default_factory=list)
    calls: dict[str, int] = field(default_factory=dict)
    """How often the example inputs called each layer."""
    places: dict[str, list[Any]] = field(default_factory=dict)
    """As in the trace."""
    sources: dict[tuple[str, int], int] = field(default_factory=dict)
    """For a call of a weighted layer, the index of the site that the trace gave its input."""
    operands: dict[tuple[str, int], dict[Path, int]] = field(default_factory=dict)
    """For a call of a matmul layer, the same for its operands."""
    folds: dict[str, str] = field(default_factory=dict)
    """The BatchNorm that is folded into each weighted layer."""
    integer_layers: set[str] = field(default_factory=set)
    """Those that a target has an integer kernel for."""
    nodes: list[Any] = field(default_factory=list)
    """Those of the trace."""
    steps: dict[Port, PlannedOp] = field(default_factory=dict)
    heads: dict[Port, str] = field(default_factory=dict)
    """As in the trace."""
    rounds_queries: bool = False
    chains: list[PlannedChain] = field(default_factory=list)
    traced_ops: dict[tuple[str, int], list[Any]] = field(default_factory=dict)
    """As in the trace."""
    dataflows: dict[int | str, Dataflow] = field(default_factory=dict)
    """By the index of a site, or the name of a proxy."""
    skipped: list[Skip] = field(default_factory=list)
    _noted: set[Skip] = field(default_factory=set)

    def note(self, skip: Skip) -> None:
        if skip not in self._noted:
            self._noted.add(skip)
            self.skipped.append(skip)

    def add(self, site: PlannedSite) -> int:
        self.sites.append(site)
        return len(self.sites) - 1
