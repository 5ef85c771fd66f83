"""The plan: plain data that says what will be done to a model, and why."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from .._plugin import Role
from .._settings import Settings
from .._structure import Path

ALREADY_QUANTIZED = "already quantized"
FUSED_STATES = "its states stay float inside the fused op; nn.RNN(cell) quantizes them"
NOT_REACHED = "not reached by the example inputs, so its own inputs are quantized"


class Port(NamedTuple):
    """A tensor in the arguments or the result of one call of a layer."""

    layer: str
    call: int
    path: Path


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

    @property
    def bits(self) -> int:
        bits = self.settings.weight_bits if self.role == "weight" else self.settings.activation_bits
        assert bits is not None
        return bits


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
    sources: dict[tuple[str, int], int] = field(default_factory=dict)
    """For a call of a weighted layer, the index of the site that the trace gave its input."""
    folds: dict[str, str] = field(default_factory=dict)
    """The BatchNorm that is folded into each weighted layer."""
    skipped: list[Skip] = field(default_factory=list)

    def add(self, site: PlannedSite) -> int:
        self.sites.append(site)
        return len(self.sites) - 1
