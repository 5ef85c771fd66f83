"""Ranges that the optimizer trains."""

from __future__ import annotations

import math

import numpy as np
import paddle
from numpy import ndarray
from paddle import Tensor

from .._compiling import is_tracing
from .._kernels import Array, Backend, Learning, host, plain
from .._plugin import is_set
from ._grids import Grid, IntGrid
from ._histogram import by_channel, least_error_range
from ._ranges import StoredRange

_TINY = 1e-30


class Learned(StoredRange):
    """Ends that are trained by gradient descent, with the gradients of LSQ and LSQ+.

    It starts on the first training batch, or in ``calibrate``, from the range with the least
    squared error. Each end is then its start times ``exp(GAIN * stretch)``. So it keeps its sign,
    moves at a pace that does not depend on the data's units, and weight decay pulls it towards
    the start and not towards zero. A weight's ends are multiples of its mean magnitude, so they
    follow a weight that grows or shrinks as a whole.
    """

    grid: IntGrid

    # Measured at 2 and 4 bits: 1 adapts too slowly for a short run, and 10 diverges under Momentum.
    GAIN = 3.0
    # No end strays further than e**10 from its start, whatever the learning rate.
    _FURTHEST = 10.0

    def prepare(self, grid: Grid, axis: int | None, channels: int, of_weight: bool) -> None:
        super().prepare(grid, axis, channels, of_weight)
        self.register_buffer("started", paddle.zeros([1], "float32"))
        self._create_parameter()

    def _create_parameter(self) -> None:
        self.stretch = self.new_parameter([1 if self.grid.symmetric else 2, self.channels], 0.0)

    def observe(self, ops: Backend, x: Tensor, quantizing: bool) -> None:
        if is_tracing():
            self._observe_extremes(ops, x, for_good=True)
        elif not is_set(self, "_has_started", self.started):
            if quantizing:
                self.set_ends(x, *self._starting_ends(x), batches=1)
            elif not self.of_weight:
                self._observe_extremes(ops, x, for_good=False)

    def _starting_ends(self, x: Tensor) -> tuple[ndarray, ndarray]:
        return least_error_range(self.grid, by_channel(x, self.axis))

    def _observe_extremes(self, ops: Backend, x: Tensor, for_good: bool) -> None:
        """A start without a search, for a traced program and for evaluation during a delay."""
        low, high = self._batch_ends(ops, x)
        unit = self._unit(ops, x)
        state, started = ops.read(self.state), ops.read(self.started)
        take = (high > low) & (started == 0)
        new = (low / unit, high / unit, 1.0)
        rows = [ops.where(take, value, state[row]) for row, value in enumerate(new)]
        ops.write(self.state, [*rows, state[3] + 1])
        if for_good:
            ops.write(self.started, [ops.maximum(started, rows[2].max().reshape([1]))])

    def set_ends(self, x: Tensor | None, low: ndarray, high: ndarray, batches: int) -> None:
        unit = self._unit(plain, x).numpy() if self.of_weight else 1.0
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
        return ops.at_least(ops.mean_magnitude(x, self.axis), _TINY) if self.of_weight else 1.0

    def _start_unseen_weight(self, x: Tensor | None) -> None:
        """Evaluation needs ends for now; training or calibration will still choose their own."""
        if self.of_weight and not is_tracing() and not is_set(self, "_has_range", self.state, 2):
            self.set_ends(x, *self._starting_ends(x), batches=1)
            self.started.set_value(np.zeros(1, np.float32))

    def ends(self, ops: Backend, x: Tensor | None) -> tuple[Array, Array]:
        self._start_unseen_weight(x)
        state = ops.read(self.state)
        exponent = (ops.read(self.stretch) * self.GAIN).clip(-self._FURTHEST, self._FURTHEST)
        factor = ops.exp(exponent) * self._unit(ops, x)
        return state[0] * factor[0], state[1] * factor[-1]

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
        return ops.constant(1)

    def _first_step(self, ops: Backend, x: Tensor) -> Array:
        return ops.mean_magnitude(x, self.axis) * (2 / math.sqrt(self._top_level()))

    def _starting_ends(self, x: Tensor) -> tuple[ndarray, ndarray]:
        step = self._first_step(plain, x).numpy()
        first, last = self.grid.signed_limits
        return step * first, step * last

    def _restart(self, low: ndarray, high: ndarray) -> None:
        self.step.set_value(self.grid.fit(host, low, high).scale[None].astype(np.float32))

    def _observe_extremes(self, ops: Backend, x: Tensor, for_good: bool) -> None:
        waiting = ops.read(self.started) == 0
        step = ops.read(self.step)[0]
        first_step = self._first_step(ops, x)
        ops.write(self.step, [ops.where((first_step > 0) & waiting, first_step, step)])
        super()._observe_extremes(ops, x, for_good)

    def ends(self, ops: Backend, x: Tensor | None) -> tuple[Array, Array]:
        self._start_unseen_weight(x)
        step = ops.read(self.step)[0]
        scale = ops.maximum(step, -step)
        first, last = self.grid.signed_limits
        return scale * first, scale * last

    def learning(self, ops: Backend, x: Tensor) -> Learning | None:
        if self.step.stop_gradient:
            return None
        shape = x.shape if self.of_weight else x.shape[1:]
        sharing = abs(math.prod(shape)) / self.channels
        step = ops.read(self.step)
        slope = 1 / ops.where(step == 0, 1.0, step)
        return Learning(self.step, slope / math.sqrt(sharing * self._top_level()))
