"""What is known of a site's range from the ops that read it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import paddle
from paddle import Tensor

from .._kernels import Array, Backend, plain
from .._kernels.spec import ChannelGains


@dataclass
class SaturationBounds:
    low: float = -math.inf
    high: float = math.inf
    """Beyond these, all values are the same to the readers, so levels would be wasted there."""
    anchors: list[Callable[[], Tensor]] = field(default_factory=list)
    """Values that must be in the range: what a folded shift turns into a convolution's padding."""
    site: Any = field(default=None, compare=False, repr=False)
    """Where it may have gains, which scale the bounds of each channel too."""

    @property
    def gains(self) -> ChannelGains | None:
        return None if self.site is None else self.site.repairs.on_host

    def _reach(self) -> tuple[float, float]:
        gain = 1.0 if self.gains is None else float(self.gains.gains.max())
        return self.low * gain, self.high * gain

    def clip(self, x: Tensor) -> Tensor:
        if math.isinf(self.low) and math.isinf(self.high):
            return x
        if self.gains is None or not self.site.has_gains_for(x):
            return plain.detached(x).clip(self.low, self.high)
        gains = plain.along(self.site.gains(), x, self.gains.axis)
        return paddle.minimum(
            paddle.maximum(plain.detached(x), gains * self.low), gains * self.high
        )

    def numbers(self) -> tuple[float, float, float, float]:
        """For the compiled ranges: its ends, and those of the anchors and zero."""
        anchors = [0.0, *(anchor().item() for anchor in self.anchors)]
        return *self._reach(), min(anchors), max(anchors)

    def fit(self, ops: Backend, low: Array, high: Array, steps: int) -> tuple[Array, Array]:
        bottom, top = self._reach()
        low, high = low.clip(bottom, 0.0), high.clip(0.0, top)
        for anchor in self.anchors:
            value = anchor() if ops is plain else anchor().numpy()
            value = ops.where(high > low, value, ops.full_like(low, 0.0))
            low, high = ops.minimum(low, value), ops.maximum(high, value)
        # Nudging the zero point moves an end by half a step, and it must not come inside.
        margin = (high - low) * (0.5 / max(steps - 1, 1))
        low = low if math.isinf(self.low) else low - margin
        return low, high if math.isinf(self.high) else high + margin
