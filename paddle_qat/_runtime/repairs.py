"""What ``calibrate`` may decide for a site, beside its range.

Each decision is a buffer in which zeros mean "nothing", so a checkpoint restores it, and one
without it is whole. A pass reads a summary that is kept on the host.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import paddle
from numpy import ndarray
from paddle import Tensor, nn

from .._kernels import plain
from .._paddle.attributes import set_own
from .._paddle.compiling import forget_programs, is_tracing, live
from .._paddle.overrides import overridable
from .._paddle.structure import as_array

GAIN_STEP = 1 / 8
"""Of the base-2 logarithm of a gain. Half precision holds such numbers exactly."""


class Repairs(NamedTuple):
    is_float: bool = False
    """The site does outsize harm, so it passes values on unrounded."""
    gains: Tensor | None = None
    """Each channel is multiplied by its gain before it is rounded, and divided by it after. The
    layers that read the site round their weights divided by it."""
    is_compensated: bool = False
    """The weight is rounded with an offset that makes its rounding errors cancel."""
    holds_statistics: bool = False
    """The model's weights were rounded for its BatchNorm statistics, so training keeps those."""


class Repairable(nn.Layer):
    STEADY_BUFFERS = ("compensation", "holds_statistics", "left_float", "log_gains")
    gain_axis = -1
    is_chosen = False
    """Whether the user asked for this very rounding, so that it is not to be left float."""
    _repairs: Repairs | None = None

    def add_repair(self, name: str, shape: list[int]) -> None:
        place = self._buffers["format"].place
        self.register_buffer(name, paddle.zeros(shape, "float32").to(place))

    def can_repair(self, name: str) -> bool:
        return name in self._buffers

    def repair(self, name: str, values: ndarray | float) -> None:
        buffer = self._buffers[name]
        values = np.array(np.broadcast_to(values, buffer.shape), np.float32)
        buffer.set_value(paddle.to_tensor(values).astype(buffer.dtype))
        self.forget_repairs()
        forget_programs()

    def forget_repairs(self) -> None:
        set_own(self, _repairs=None)

    @property
    def repairs(self) -> Repairs:
        if self._repairs is None:
            set_own(self, _repairs=self._read_repairs())
        return self.__dict__["_repairs"]

    def _read_repairs(self) -> Repairs:
        buffers, gains = self._buffers, None
        with (
            paddle.base.dygraph.guard(buffers["format"].place) if is_tracing() else paddle.no_grad()
        ):
            found = {key: as_array(buffers[key]) for key in self.STEADY_BUFFERS if key in buffers}
            if found.get("log_gains", np.zeros(1)).any():
                gains = paddle.to_tensor(np.exp2(found["log_gains"]), place=buffers["format"].place)
        is_compensated = bool(found.get("compensation", np.zeros(1)).any())
        is_float, holds = (bool(found.get(k, 0) >= 0.5) for k in ("left_float", "holds_statistics"))
        return Repairs(is_float, gains, is_compensated, holds)

    def compensation_of(self, weight: Tensor) -> Tensor:
        """A weight that has since been pruned stays zero."""
        offset = live(self._buffers["compensation"]).astype(weight.dtype)
        return paddle.where(weight != 0, offset, paddle.zeros_like(offset))

    def gains(self) -> Tensor:
        return live(self.repairs.gains)

    def has_gains_for(self, x: Tensor) -> bool:
        gains = self.repairs.gains
        if gains is None or not -x.ndim <= self.gain_axis < x.ndim:
            return False
        return x.shape[self.gain_axis] in (gains.shape[0], -1)

    @overridable
    def scaled(self, x: Tensor) -> Tensor:
        return x.astype("float32") * plain.along(self.gains(), x, self.gain_axis)

    @overridable
    def unscaled(self, y: Tensor) -> Tensor:
        return y / plain.along(self.gains(), y, self.gain_axis)


class StatisticsHold:
    """What a BatchNorm asks, in place of a step counter, whether its statistics are frozen."""

    def __init__(self, site: Repairable) -> None:
        site.add_repair("holds_statistics", [1])
        self._site = site

    def has_reached(self, step: int) -> bool:
        return self._site.repairs.holds_statistics
