"""Ranges that the optimizer trains."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import paddle
from numpy import ndarray
from paddle import Tensor

from .._kernels import Array, Backend, Learning, host
from .._kernels.spec import SMALLEST_SHARE, SMALLEST_UNIT
from .._paddle.compiling import is_tracing
from .._plugin import DataInitialized, is_set, warn_if_unstarted
from ._grids import Grid, IntGrid
from ._histogram import by_channel, least_error_range
from ._ranges import StoredRange
from ._shards import AcrossShards


class Learned(StoredRange, DataInitialized):
    """Ends that are trained by gradient descent, with the gradients of LSQ and LSQ+.

    It starts on the first training batch, or in ``calibrate``, from the range with the least
    squared error. Each end is then its start times ``exp(GAIN * stretch)``. So it keeps its sign,
    moves at a pace that does not depend on the data's units, and weight decay pulls it towards
    the start and not towards zero. A weight's ends are multiples of its mean magnitude, so they
    follow a weight that grows or shrinks as a whole.

    Examples:
        >>> quantizer = Quantizer(IntGrid(4), Learned())
        >>> quantizer(paddle.randn([100])).sum().backward()
        >>> quantizer.range.stretch.grad is not None
        True
    """

    grid: IntGrid
    # The summary's last row says whether the start is for good.
    _GREATEST = (1, 2, 3)
    _STATE = ("state", "started")

    # Measured at 2 and 4 bits: 1 adapts too slowly for a short run, and 10 diverges under Momentum.
    GAIN = 3.0
    # No end strays further than e**10 from its start, whatever the learning rate.
    FURTHEST = 10.0

    def prepare(self, grid: Grid, axis: int | None, channels: int, of_weight: bool) -> None:
        super().prepare(grid, axis, channels, of_weight)
        self.register_buffer("started", paddle.zeros([1], "float32"))
        self._create_parameter()

    def _create_parameter(self) -> None:
        self.stretch = self.new_parameter([1 if self.grid.symmetric else 2, self.channels], 0.0)

    def has_started(self) -> bool:
        return is_set(self, "_has_started", self.started)

    def start_from(self, rows: ndarray) -> None:
        self.set_ends(None, *self._starting_ends(rows), batches=1)
        self.allow_restart()

    def _rows(self, ops: Backend, x: Tensor) -> ndarray:
        rows = by_channel(x, self.axis)
        return ops.whole_rows(rows) if isinstance(ops, AcrossShards) else rows

    def _start(self, ops: Backend, x: Tensor) -> None:
        rows = self._rows(ops, x)
        self.note_sample(rows)
        self._set_ends(self._unit(ops, x), *self._starting_ends(rows), batches=1)
        if not self.of_weight:
            self.allow_restart()

    def _starting_ends(self, rows: ndarray) -> tuple[ndarray, ndarray]:
        return least_error_range(self.grid, rows)

    def observe(self, ops: Backend, x: Tensor, quantizing: bool) -> None:
        if is_tracing():
            warn_if_unstarted(self, "started")
            super().observe(ops, x, quantizing)
        elif not self.has_started():
            if quantizing:
                self._start(ops, x)
            elif not self.of_weight:
                super().observe(ops, x, quantizing)
        elif self.may_restart and self.needs_restart_for(self._rows(ops, x)):
            self._start(ops, x)

    def needs_restart_for(self, values: ndarray) -> bool:
        state = self.state.numpy()
        return self.needs_restart(
            values, np.abs(state[:2]).max() / max(state[2].max(), SMALLEST_SHARE)
        )

    def summarise(self, ops: Backend, x: Tensor, quantizing: bool) -> list[Array]:
        """A start without a search, for a traced program and for evaluation during a delay."""
        low, high, batches = super().summarise(ops, x, quantizing)
        unit = self._unit(ops, x)
        return [low / unit, high / unit, batches, ops.full_like(low, float(quantizing))]

    def take_in(self, ops: Backend, summary: Sequence[Array]) -> None:
        low, high, batches, for_good = summary
        state, started = ops.read(self.state), ops.read(self.started)
        take = (high > low) & (started == 0)
        rows = [ops.where(take, value, state[row]) for row, value in enumerate((low, high, 1.0))]
        self._restart_where(ops, take, low, high)
        ops.write(self.state, [*rows, state[3] + batches])
        ops.write(self.started, [ops.maximum(started, (rows[2] * for_good).max().reshape([1]))])

    def _restart_where(self, ops: Backend, take: Array, low: Array, high: Array) -> None:
        """The stretch is still zero before the start."""

    def set_ends(self, x: Tensor | None, low: ndarray, high: ndarray, batches: int) -> None:
        self._set_ends(
            self._unit(self.backend(x), x) if self.of_weight else 1.0, low, high, batches
        )

    def _set_ends(self, unit: Array, low: ndarray, high: ndarray, batches: int) -> None:
        unit = np.asarray(unit, np.float32)
        low, high = self.grid.cover(host, low / unit, high / unit)
        alive = high > low
        if alive.any():  # A channel that is all zeros now may not stay so.
            low, high = (np.where(alive, end, np.median(end[alive])) for end in (low, high))
        self._store(low, high, 1.0, batches)
        self.started.set_value(np.array([alive.any()], np.float32))
        self._restart(low, high)

    def _restart(self, low: ndarray, high: ndarray) -> None:
        self.stretch.set_value(np.zeros(self.stretch.shape, np.float32))

    def _unit(self, ops: Backend, x: Tensor | None) -> Array:
        if not self.of_weight:
            return 1.0
        return ops.at_least(ops.mean_magnitude(x, self.axis), SMALLEST_UNIT)

    def _start_unseen_weight(self, ops: Backend, x: Tensor | None) -> None:
        """Evaluation needs ends for now; training or calibration will still choose their own."""
        if self.of_weight and not is_tracing() and not is_set(self, "_has_range", self.state, 2):
            self._start(ops, x)
            self.started.set_value(np.zeros(1, np.float32))

    def ends(self, ops: Backend, x: Tensor | None) -> tuple[Array, Array]:
        self._start_unseen_weight(ops, x)
        low, high = self._stored_ends(ops)
        factor = self.growth(ops, ops.read(self.stretch)) * self._unit(ops, x)
        return low * factor[0], high * factor[-1]

    def growth(self, ops: Backend, stretch: Array) -> Array:
        return ops.exp((stretch * self.GAIN).clip(-self.FURTHEST, self.FURTHEST))

    def learning(self, ops: Backend, x: Tensor) -> Learning | None:
        stretch = self.stretch
        return None if stretch.stop_gradient else Learning(stretch, self.GAIN)


class Lsq(Learned):
    """LSQ as published, for Paddle's ``lsq`` types: the parameter is the step itself.

    It starts at ``2 * mean|x| / sqrt(p)`` and its gradient is scaled by ``1 / sqrt(N * p)``,
    where ``p`` is the top level and ``N`` the number of elements (of one example) that share it.
    """

    def _create_parameter(self) -> None:
        self.step = self.new_parameter([1, self.channels], 0.0)

    def _top_level(self) -> float:
        return max(self.grid.signed_limits[1], 1)

    def _unit(self, ops: Backend, x: Tensor | None) -> Array:
        return 1.0

    def _starting_ends(self, rows: ndarray) -> tuple[ndarray, ndarray]:
        magnitudes = np.ma.masked_invalid(np.abs(rows)).mean(axis=1).filled(0).astype(np.float32)
        step = magnitudes * np.float32(2 / math.sqrt(self._top_level()))
        first, last = self.grid.signed_limits
        return step * first, step * last

    def _restart(self, low: ndarray, high: ndarray) -> None:
        self.step.set_value(self.grid.fit(host, low, high).scale[None].astype(np.float32))

    def _restart_where(self, ops: Backend, take: Array, low: Array, high: Array) -> None:
        step = self.grid.fit(ops, low, high).scale
        ops.write(self.step, [ops.where(take, step, ops.read(self.step)[0])])

    def ends(self, ops: Backend, x: Tensor | None) -> tuple[Array, Array]:
        self._start_unseen_weight(ops, x)
        step = ops.read(self.step)[0]
        scale = ops.maximum(step, -step) / ops.at_least(ops.read(self.state)[2], SMALLEST_SHARE)
        first, last = self.grid.signed_limits
        return scale * first, scale * last

    def learning(self, ops: Backend, x: Tensor) -> Learning | None:
        if self.step.stop_gradient:
            return None
        shape = x.shape if self.of_weight else x.shape[1:]
        sharing = abs(math.prod(shape)) / self.channels
        step = ops.read(self.step)
        slope = 1 / ops.where(ops.maximum(step, -step) > 0, step, 1.0)
        return Learning(self.step, slope / math.sqrt(sharing * self._top_level()))
