"""Bringing a checkpoint of an earlier revision of a target up to the present one."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np
from numpy import ndarray
from paddle import nn

from .._runtime.records import describe, describe_target, stored_target
from .._runtime.site import Site
from ..quantizers import IntGrid, MovingAverage, Quantizer

State = dict[str, ndarray]


def _signed_for_paddle(state: State, name: str, site: Site) -> None:
    """Revision 1 had unsigned grids behind a ReLU. Their ranges still hold."""
    earlier = Quantizer(IntGrid(8, symmetric=False), MovingAverage())
    if np.allclose(state[f"{name}.format"].astype(float), describe(earlier, 8), 0.005, 0.5):
        state[f"{name}.format"] = np.array(site.describe(), np.float32)


_MIGRATIONS: dict[tuple[str, int], Callable[[State, str, Site], None]] = {
    ("paddle", 1): _signed_for_paddle,
}
"""By the target and the revision that each starts from."""


def migrated(state: Mapping[str, ndarray], layers: Mapping[str, nn.Layer]) -> State:
    state = dict(state)
    for name, site in layers.items():
        if not isinstance(site, Site) or site.target is None or f"{name}.format" not in state:
            continue
        number, revision = stored_target(state.get(f"{name}.runtime"))
        if number == site.target.number and revision < site.target.revision:
            for step in range(revision, site.target.revision):
                if migrate := _MIGRATIONS.get((site.target.name, step)):
                    migrate(state, name, site)
            state[f"{name}.runtime"] = np.array(describe_target(site.target), np.float32)
    return state
