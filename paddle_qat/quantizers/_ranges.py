"""Ranges: where the ends of a grid come from."""

from __future__ import annotations

import numpy as np
import paddle
from numpy import ndarray
from paddle import Tensor

from .._checks import check_number
from .._kernels import Array, Backend, Learning, host
from .._plugin import ExactState, is_set
from ._grids import Grid


class Range(ExactState):
    """A source of ends. A quantizer owns a copy, and calls ``prepare`` before anything else."""

    dynamic = False
    """Whether the ends are taken from each tensor as it comes."""

    def default_axis(self, rank: int) -> int:
        """The channel axis for a quantizer that is used alone."""
        return 0

    def prepare(self, grid: Grid, axis: int | None, channels: int, of_weight: bool) -> None:
        self.grid, self.axis, self.channels, self.of_weight = grid, axis, channels, of_weight

    def observe(self, ops: Backend, x: Tensor, quantizing: bool) -> None:
        """Take in a training batch, which is then quantized unless a delay is running."""

    def ends(self, ops: Backend, x: Tensor | None) -> tuple[Array, Array]:
        """The ends for ``x``, which a static range of an activation does not need.

        Ends that are both zero mean that there is no range yet.
        """
        raise NotImplementedError

    def learning(self, ops: Backend, x: Tensor) -> Learning | None:
        return None

    def is_known(self) -> bool:
        return True

    def has_seen_data(self) -> bool:
        """Whether a range that is not known is so because the data was all zeros."""
        return True

    def _batch_ends(self, ops: Backend, x: Tensor) -> tuple[Array, Array]:
        return self.grid.cover(ops, *ops.extremes(x, self.axis))


class Fixed(Range):
    """The constant range ``[low, high]``."""

    def __init__(self, low: float, high: float) -> None:
        super().__init__()
        self.low = check_number("low", low, "a finite number")
        self.high = check_number("high", high, f"a finite number from low={low} up", self.low)
        if self.low == self.high != 0:
            raise ValueError(f"The range [{low}, {high}] is empty: make high larger than low.")

    def ends(self, ops: Backend, x: Tensor | None) -> tuple[Array, Array]:
        return ops.constant(self.low), ops.constant(self.high)

    def extra_repr(self) -> str:
        return f"{self.low}, {self.high}"


class MinMax(Range):
    """The extremes of the tensor itself, and zero, found anew on every call.

    Both ends are multiplied by ``clipping_coeff``.
    """

    dynamic = True

    def __init__(self, clipping_coeff: float = 1.0) -> None:
        super().__init__()
        self.clipping_coeff = check_number("clipping_coeff", clipping_coeff, "above 0", 1e-30)

    def ends(self, ops: Backend, x: Tensor | None) -> tuple[Array, Array]:
        low, high = ops.extremes(x, self.axis)
        if self.clipping_coeff == 1:
            return low, high
        return low * self.clipping_coeff, high * self.clipping_coeff


class MeanMagnitude(Range):
    """Plus and minus the tensor's mean magnitude: the least squared error for two levels."""

    dynamic = True

    def ends(self, ops: Backend, x: Tensor | None) -> tuple[Array, Array]:
        magnitude = ops.mean_magnitude(x, self.axis)
        return -magnitude, magnitude


class StoredRange(Range):
    """A range that comes from data and is kept in the checkpoint.

    The rows of ``state`` are the weighted sums of the low and of the high ends, the sum of the
    weights, and the number of batches seen. There is a column for each channel.
    """

    def prepare(self, grid: Grid, axis: int | None, channels: int, of_weight: bool) -> None:
        super().prepare(grid, axis, channels, of_weight)
        self.register_buffer("state", paddle.zeros([4, channels], "float32"))

    def is_known(self) -> bool:
        return self.of_weight or is_set(self, "_has_range", self.state, row=2)

    def has_seen_data(self) -> bool:
        return is_set(self, "_has_seen_data", self.state, row=3)

    def set_ends(self, x: Tensor | None, low: ndarray, high: ndarray, batches: int) -> None:
        """Take calibrated ends. ``x`` is the weight that they were chosen for, if it is one."""
        self._store(*self.grid.cover(host, low, high), 1.0, batches)

    def _store(self, low: ndarray, high: ndarray, weight: float, batches: int) -> None:
        weights = np.where(high > low, weight, 0)
        rows = [low * weights, high * weights, weights, np.full_like(low, batches)]
        self.state.set_value(np.array(rows, np.float32))

    def _stored_ends(self, ops: Backend) -> tuple[Array, Array]:
        state = ops.read(self.state)
        weight = ops.at_least(state[2], 1)
        return state[0] / weight, state[1] / weight


class MovingAverage(StoredRange):
    """An average of the batches' ranges, in which each earlier batch counts ``momentum`` as much.

    It is debiased, so the first batch sets it exactly; a momentum of 0 keeps the last batch.
    With ``start``, the range ``[-start, start]`` counts as one batch before the first.
    Training updates and then quantizes; evaluation uses the stored range.
    """

    def __init__(self, momentum: float = 0.9, *, start: float | None = None) -> None:
        super().__init__()
        self.momentum = check_number("momentum", momentum, "a number from 0 to 1", 0, 1)
        self.start = None if start is None else check_number("start", start, "None or >= 0", 0)

    def observe(self, ops: Backend, x: Tensor, quantizing: bool) -> None:
        low, high = self._batch_ends(ops, x)
        state = ops.read(self.state)
        old = before = [state[0], state[1], state[2]]
        if self.start is not None:
            unseen, start = old[2] == 0, (-self.start, self.start, 1.0)
            before = [ops.where(unseen, a, b) for a, b in zip(start, old, strict=True)]
        # A batch of zeros says nothing about the range, and many would shrink it to nothing.
        informative = high > low
        rows = [
            ops.where(informative, total * self.momentum + term, kept)
            for total, term, kept in zip(before, (low, high, 1.0), old, strict=True)
        ]
        ops.write(self.state, [*rows, state[3] + 1])

    def ends(self, ops: Backend, x: Tensor | None) -> tuple[Array, Array]:
        low, high = self._stored_ends(ops)
        if self.of_weight:  # A weight needs no data to know its range.
            own_low, own_high = self._batch_ends(ops, x)
            known = high > low
            low, high = ops.where(known, low, own_low), ops.where(known, high, own_high)
        return low, high

    def set_ends(self, x: Tensor | None, low: ndarray, high: ndarray, batches: int) -> None:
        weight = float(np.sum(self.momentum ** np.arange(batches)))
        self._store(*self.grid.cover(host, low, high), weight, batches)

    def extra_repr(self) -> str:
        return f"{self.momentum}" + ("" if self.start is None else f", start={self.start}")
