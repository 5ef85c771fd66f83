"""Bringing a checkpoint of an earlier revision of a target up to the present one."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np
from numpy import ndarray
from paddle import nn

from .._paddle.structure import as_array
from .._runtime.ports import ports_of
from .._runtime.records import describe, describe_target, stored_target
from .._runtime.site import Site
from ..quantizers import IntGrid, MovingAverage, Quantizer
from ..wrappers._weighted import WeightedWrapper

State = dict[str, ndarray]


def _signed_for_paddle(state: State, layers: Mapping[str, nn.Layer]) -> None:
    """Revision 1 had unsigned grids behind a ReLU. Their ranges still hold."""
    earlier = describe(Quantizer(IntGrid(8, symmetric=False), MovingAverage()), 8)
    for key, site in ((f"{name}.format", x) for name, x in layers.items() if isinstance(x, Site)):
        if key in state and np.allclose(state[key].astype(float), earlier, 0.005, 0.5):
            state[key] = np.array(site.describe(), np.float32)


def _with_conv1d(state: State, layers: Mapping[str, nn.Layer]) -> None:
    """Revision 2 had no site on a Conv1D's input.

    The next layer's site may have moved to the Conv1D's result, and takes its range along.
    """
    if not any(isinstance(layer, nn.Conv1D) for layer in layers.values()):
        return
    names = {layer: name for name, layer in reversed([*layers.items()])}
    for name, layer in layers.items():
        if not isinstance(layer, WeightedWrapper):
            continue
        for index, call in enumerate(ports_of(layer).calls):
            old = f"{name}.input_site{f'_call{index}' * bool(index)}".lstrip(".")
            if call.source in names and old not in layers:
                for key in [key for key in state if key.startswith(f"{old}.")]:
                    state.setdefault(names[call.source] + key.removeprefix(old), state.pop(key))
    _leave_float(state, {name: site for site, name in names.items()})


def _with_costs(state: State, layers: Mapping[str, nn.Layer]) -> None:
    """Revision 1 had no site inside a BatchNorm.

    It had no ``float_is_faster`` either, and where that is missing, a site rounds as it did.
    """
    _leave_float(state, {name: x for name, x in layers.items() if "_site_inner" in name})


def _leave_float(state: State, layers: Mapping[str, nn.Layer]) -> None:
    """Each activation site that the checkpoint lacks stays off, until ``calibrate`` runs."""
    for name, site in layers.items():
        is_new = isinstance(site, Site) and f"{name}.format" not in state
        if is_new and site.info.role != "weight" and site.can_repair("left_float"):
            own = {key: as_array(x) for key, x in site.state_dict().items()}
            own |= dict.fromkeys(("left_float", "calibrated"), np.ones(1, np.float32))
            state |= {f"{name}.{key}": x for key, x in own.items() if key != "float_is_faster"}


_MIGRATIONS: dict[tuple[str, int], Callable[[State, Mapping[str, nn.Layer]], None]] = {
    ("onnxruntime", 1): _with_costs,
    ("paddle", 1): _signed_for_paddle,
    ("paddle", 2): _with_conv1d,
}
"""By the target and the revision that each starts from."""


def migrated(state: Mapping[str, ndarray], layers: Mapping[str, nn.Layer]) -> State:
    state, earlier = dict(state), set()
    for name, site in layers.items():
        if not isinstance(site, Site) or site.target is None or f"{name}.format" not in state:
            continue
        number, revision = stored_target(state.get(f"{name}.runtime"))
        if number == site.target.number and revision < site.target.revision:
            earlier |= {(site.target.name, step) for step in range(revision, site.target.revision)}
            state[f"{name}.runtime"] = np.array(describe_target(site.target), np.float32)
    for step in sorted(earlier & _MIGRATIONS.keys()):
        _MIGRATIONS[step](state, layers)
    return state
