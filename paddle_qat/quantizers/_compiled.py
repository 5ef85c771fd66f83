"""The recipes' ranges in one call of the fused kernel, where their own arithmetic takes dozens.

Each function returns the very qparams that the range would, or ``None``, having changed nothing,
in any case but the usual one. Layers' own dicts are read because their attributes are slow.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, Optional

import numpy as np
from numpy import ndarray

from .._kernels import Learning
from .._paddle.recompute import as_in_first_run
from .._plugin import Plugin
from ._learned import Learned
from ._ranges import Fixed, MinMax, MovingAverage, PairedMinMax, TunedMinMax
from ._running import RunningExtremes

Fit = Optional[tuple[ndarray, Optional[Learning]]]


def _fixed(ops: ModuleType, job: Any, source: Any, quantizer: Plugin) -> Fit:
    if source.low == source.high:
        return None
    ends = np.array([[source.low], [source.high]], np.float32)
    return ops.ranges.min_max(ends, 1.0, source.grid.numbers), None


def _min_max(ops: ModuleType, job: Any, source: Any, quantizer: Plugin) -> Fit:
    return ops.ranges.min_max(job.extremes(), source.clipping_coeff, source.grid.numbers), None


def _tuned(ops: ModuleType, job: Any, source: Any, quantizer: Plugin) -> Fit:
    if job.clip is not None:
        return None
    ends = job.extremes()
    if distance := source.partner_distance(job.x.shape):
        ends = ops.wider(ends, job.pair_extremes(distance))
    else:
        for sums in source.summands(job.input()):
            ends = ops.wider(ends, ops.extremes(sums, 0))
    ends *= ops.read(source._buffers["widening"]) + 1
    return ops.ranges.min_max(ends, 1.0, source.grid.numbers), None


def _moving_average(ops: ModuleType, job: Any, source: Any, quantizer: Any) -> Fit:
    buffers, channels, window = source._buffers, source.channels, quantizer.window
    state = ops.state_address(buffers["state"], 4 * channels)
    seen = source.seen
    if state is None or source.of_weight or (seen is None and "pending" in buffers):
        return None
    ends, follows = None, quantizer.is_updating() and source.has_profile()
    if quantizer.is_updating():
        is_clipped = window is not None and quantizer._sees_only_its_window()
        ends = job.extremes_within(window.low, window.high) if is_clipped else job.extremes()
    if follows and ends is not None:
        typical = job.typical_magnitude(*(() if window is None else (window.low, window.high)))
        ends = np.array(source.followed(ops, *source.grid.cover(ops, *ends), typical))
    if seen is not None and ends is not None:
        seen.append(ends)
    settings = source.momentum, source.start, source.weight_of_one_batch, source.grid.numbers
    bounds = window and window.numbers()
    fit = functools.partial(ops.ranges.moving_average, state, channels)
    before = fit(None, *settings, bounds) if ends is not None and source.is_settled() else None
    qparams = fit(ends, *settings, bounds)
    qparams = qparams if before is None else before
    if quantizer.training:
        qparams = as_in_first_run(source, qparams)
    # Evaluation without a range gets a warning.
    return (qparams, None) if ends is not None or ops.ranges.is_ranged(qparams) else None


def _running(ops: ModuleType, job: Any, source: Any, quantizer: Plugin) -> Fit:
    if quantizer.is_updating() or not source.is_known():
        return None
    return ops.ranges.min_max(np.array(source.ends(ops, None)), 1.0, source.grid.numbers), None


def _learned(ops: ModuleType, job: Any, source: Any, quantizer: Plugin) -> Fit:
    grid, channels, stretch = source.grid, source.channels, source._parameters["stretch"]
    addresses = (
        ops.state_address(source._buffers["state"], 4 * channels),
        ops.state_address(stretch, channels if grid.symmetric else 2 * channels),
    )
    if None in addresses or not source._buffers["started"].item():
        return None
    if source.of_weight and job.clip is not None:
        return None
    if (
        source.may_restart
        and quantizer.is_updating()
        and source.needs_restart_for(job.input_array())
    ):
        return None
    magnitudes = job.mean_magnitude() if source.of_weight else None
    qparams = ops.ranges.learned(
        *addresses, channels, magnitudes, source.GAIN, source.FURTHEST, grid.numbers
    )
    return qparams, source.learning(ops, None)


COMPILED: dict[type, Callable[[ModuleType, Any, Any, Plugin], Fit]] = {
    Fixed: _fixed,
    MinMax: _min_max,
    PairedMinMax: _tuned,
    TunedMinMax: _tuned,
    MovingAverage: _moving_average,
    RunningExtremes: _running,
    Learned: _learned,
}
"""By exact type, because a subclass may do anything."""
