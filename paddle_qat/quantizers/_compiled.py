"""The recipes' ranges in one call of the fused kernel, where their own arithmetic takes dozens.

Each function returns the very qparams that the range would, or ``None``, having changed nothing,
in any case but the usual one. Layers' own dicts are read because their attributes are slow.
"""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any, Optional

import numpy as np
from numpy import ndarray

from .._kernels import Learning
from .._paddle.recompute import as_in_first_run, is_in_recompute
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
    distance = source.partner_distance(job.x.shape)
    ends = job.extremes_with_pairs(distance) if distance else job.extremes()
    for sums in () if distance else source.summands(job.input()):
        ends = ops.wider(ends, ops.extremes(sums, 0))
    ends *= ops.read(source._buffers["widening"]) + 1
    return ops.ranges.min_max(ends, 1.0, source.grid.numbers), None


def _moving_average(ops: ModuleType, job: Any, source: Any, quantizer: Any) -> Fit:
    buffers, channels, window = source._buffers, source.channels, quantizer.window
    state = ops.state_address(buffers["state"], 4 * channels)
    seen = source.seen
    if state is None or source.of_weight or (seen is None and "pending" in buffers):
        return None
    ends, typical, follows = None, 0.0, source.has_profile()
    if follows:
        profile = ops.state_address(buffers["profile"], 5)
        addresses = state, profile, ops.state_address(buffers["anchor"], 2)
        if None in addresses or channels > 1:
            return None
    # Each look for a recompute walks the stack.
    is_repeated = quantizer.training and is_in_recompute()
    if quantizer.is_updating() if is_repeated else quantizer.training and not quantizer.frozen:
        is_clipped = window is not None and (follows or window.gains or not source.is_known())
        limits = (window.low, window.high) if is_clipped else ()
        ends = job.extremes_within(*limits) if limits else job.extremes()
        if follows:
            typical = job.typical_magnitude(*limits)
        if seen is not None:
            seen.append(ends)
    settings = source.momentum, source.start, source.weight_of_one_batch, source.grid.numbers
    bounds = window and window.numbers()
    if follows:
        qparams = ops.ranges.calibrated_average(addresses, ends, typical, *settings, bounds)
    else:
        is_settled = ends is not None and source.is_settled()
        qparams = ops.ranges.moving_average(state, channels, ends, is_settled, *settings, bounds)
    if is_repeated:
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
