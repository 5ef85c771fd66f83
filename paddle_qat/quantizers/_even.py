"""8-bit weights for a runtime that halves them on some processors."""

from __future__ import annotations

from typing import Any

from paddle import Tensor

from .._kernels import Backend, Clip, QParams, plain
from .._paddle.overrides import overridable
from ._grids import IntGrid
from ._quantizer import Quantizer
from ._ranges import MinMax

_PAST_THE_TIE = 1 + 2.0**-20


class EvenLevels(Quantizer):
    """Even levels, which halving leaves exact, and the highest one for each channel's extreme.

    Without that one, the runtime would stretch the channel and round it again.
    """

    def __init__(self, bits: int) -> None:
        super().__init__(IntGrid(bits, narrow=True), MinMax(), True, gradient="identity")

    @property
    def scheme(self) -> str:
        return f"{super().scheme}, even levels"

    def fused(self, x: Tensor, clip: Clip | None = None, change: Any = None) -> None:
        return None

    @overridable
    def transform(self, x: Tensor) -> Tensor:
        if self.collector is not None:
            return self.collector(x, x)
        values, top = plain.detached(x), self.grid.signed_limits[1]
        step = plain.along(self.step(values), x, self.range.axis)
        halves = values / plain.where(step > 0, step, 1.0) * (_PAST_THE_TIE / 2)
        return plain.straight_through((halves.round() * 2).clip(-top, top) * step, x)

    def qparams(self, ops: Backend, x: Tensor | None = None) -> QParams:
        scale, low, high = super().qparams(ops, x)
        return QParams(scale * 2, (low + 1) / 2, (high - 1) / 2)

    def step(self, x: Tensor | None = None) -> Tensor:
        return self.qparams(plain, x).scale / 2
