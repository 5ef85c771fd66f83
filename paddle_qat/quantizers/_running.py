"""The range of Paddle's ``AbsmaxObserver``."""

from __future__ import annotations

from collections.abc import Sequence

from paddle import Tensor

from .._kernels import Array, Backend
from ._ranges import StoredRange


class RunningExtremes(StoredRange):
    """The extremes of all batches so far. On a symmetric grid, their largest magnitude."""

    def summarise(self, ops: Backend, x: Tensor, quantizing: bool) -> list[Array]:
        low, high = ops.extremes(x, self.axis)
        if self.grid.symmetric:
            low, high = ops.minimum(low, -high), ops.maximum(high, -low)
        return [low, high, ops.full_like(low, 1)]

    def take_in(self, ops: Backend, summary: Sequence[Array]) -> None:
        state = ops.read(self.state)
        low, high = self._stored_ends(ops, state)
        low, high = ops.minimum(low, summary[0]), ops.maximum(high, summary[1])
        weight = ops.where(high > low, 1.0, ops.full_like(low, 0))
        ops.write(self.state, [low, high, weight, state[3] + summary[2]])

    def ends(self, ops: Backend, x: Tensor | None) -> tuple[Array, Array]:
        return self._stored_ends(ops)
