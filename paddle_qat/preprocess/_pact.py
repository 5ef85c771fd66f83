"""PACT: a clip whose bound is trained."""

from __future__ import annotations

import numpy as np
import paddle
from paddle import Tensor
from paddle.regularizer import L2Decay, WeightDecayRegularizer

from .._checks import check_flag, check_number
from .._kernels import Array, Backend, Clip, backend_for, plain
from .._kernels.spec import LARGEST, learned_clip
from .._paddle.compiling import is_tracing
from .._paddle.overrides import overridable
from .._plugin import DataInitialized, Plugin, is_set, without_unstarted

_SMALLEST_ALPHA = 1e-4


class _Unset(float):
    """A default, which an equal number of the user's is not."""


_UNSTARTED = _Unset(20)
_LEAST_FLOAT32_ALPHA = float(np.float32(_SMALLEST_ALPHA))


class PACT(Plugin, DataInitialized):
    """``clip(x, -alpha, alpha)``, or ``clip(x, 0, alpha)``, with ``alpha`` a parameter.

    ``x`` gets the gradient inside the clip. ``alpha`` gets it, times ``sign(x)``, where
    ``|x| >= alpha``. An optimizer step that takes alpha below 1e-4 is undone to that value.

    Args:
        alpha: The initial bound, or ``None`` for the largest magnitude of the first training or
            calibration batch. Until that batch nothing is clipped. If it is not given,
            ``calibrate`` sets it to the end of the range that it finds.
        two_sided: ``False`` clips at 0 from below, like a ReLU.
        learning_rate: A multiplier on the optimizer's learning rate.
        regularizer: A Paddle regularizer for alpha, or a number for ``L2Decay`` of that strength.

    Examples:
        >>> PACT(alpha=2.0)(paddle.to_tensor([-3.0, 1.0, 5.0])).tolist()
        [-2.0, 1.0, 2.0]
    """

    is_calibrated = False
    """Whether ``calibrate`` sets alpha."""

    def __init__(
        self,
        alpha: float | None = _UNSTARTED,
        *,
        two_sided: bool = True,
        learning_rate: float = 1.0,
        regularizer: WeightDecayRegularizer | float | None = None,
    ) -> None:
        super().__init__()
        if alpha is not None:
            check_number("alpha", alpha, f"None or at least {_SMALLEST_ALPHA}", _SMALLEST_ALPHA)
        if not isinstance(regularizer, (WeightDecayRegularizer, type(None))):
            valid = "None, a paddle.regularizer or a number >= 0"
            regularizer = L2Decay(check_number("regularizer", regularizer, valid, 0))
        self.two_sided = check_flag("two_sided", two_sided)
        self.alpha = self.new_parameter(
            [1],
            float(_UNSTARTED if alpha is None else alpha),
            learning_rate=check_number("learning_rate", learning_rate, "a number >= 0", 0),
            regularizer=regularizer,
        )
        self.starts_from_data, self.is_calibrated = alpha is None, alpha is _UNSTARTED
        if self.starts_from_data:
            self.register_buffer("started", paddle.zeros([1], "float32"))

    def set_alpha(self, alpha: float) -> None:
        self.alpha.set_value(np.array([max(alpha, _SMALLEST_ALPHA)], np.float32))

    def clear(self) -> None:
        """Forget an alpha that came from data."""
        if self.starts_from_data or self.is_calibrated:
            self.set_alpha(_UNSTARTED)
        if self.starts_from_data:
            self.started.set_value(np.zeros(1, np.float32))
            self.host_copies.clear()

    def has_started(self) -> bool:
        return not self.starts_from_data or is_set(self, "_has_started", self.started)

    def start_from(self, rows: np.ndarray) -> None:
        largest = (np.abs(rows) if self.two_sided else rows).max()
        if largest > 0:
            self.set_alpha(largest)
            self.started.set_value(np.ones(1, np.float32))
            self.allow_restart()

    def bound(self, ops: Backend) -> Array:
        alpha = ops.read(self.alpha)
        if not self.starts_from_data:
            return ops.at_least(alpha, _SMALLEST_ALPHA)
        started = ops.read(self.started)
        alpha = ops.at_least(without_unstarted(ops, alpha, started, _UNSTARTED), _SMALLEST_ALPHA)
        return ops.where(started > 0, alpha, float("inf"))

    @overridable
    def transform(self, x: Tensor) -> Tensor:
        ops = backend_for(x)
        if self.is_updating():
            self._update_alpha(ops, x)
        return ops.clip(x, self.bound(ops), self.alpha, self.two_sided)

    def as_clip(self, x: Tensor, rectifier: Clip | None) -> Clip | None:
        """The layer behind ``rectifier``, for the fused kernel, unless it has state to update."""
        if self.may_restart and self.is_updating():
            values = self.unpadded(x).numpy()
            self._start_if_due(values if rectifier is None else rectifier.of(values))
        alpha = self._parameters["alpha"]
        bound = alpha.item()
        is_settled = not self.starts_from_data or self._buffers["started"].item() == 1
        if not (bound >= _LEAST_FLOAT32_ALPHA and is_settled):
            return None
        return learned_clip(bound, alpha, self.two_sided, rectifier)

    def _update_alpha(self, ops: Backend, x: Tensor) -> None:
        if self.starts_from_data and is_tracing():
            low, high = ops.extremes(self.unpadded(x), None)
            largest, started = (
                ops.maximum(high, -low) if self.two_sided else high,
                ops.read(self.started),
            )
            begin = (started == 0) & (largest > 0)
            ops.write(self.alpha, [ops.where(begin, largest, ops.read(self.alpha))])
            ops.write(self.started, [ops.where(begin, 1.0, started)])
        elif self.may_restart or not self.has_started():
            self._start_if_due(self.unpadded(x).numpy())
        ops.write(self.alpha, [ops.at_least(ops.read(self.alpha), _SMALLEST_ALPHA)])

    def _start_if_due(self, values: np.ndarray) -> None:
        values = values if self.two_sided else values.clip(min=0)
        if self.has_started() and not self.needs_restart(values, self.bound(plain).item()):
            return
        finite = values[np.abs(values) < LARGEST]
        ends = np.array([[finite.min(initial=0), finite.max(initial=0)]], np.float32)
        self.note_sample(ends)
        self.start_from(ends)

    def extra_repr(self) -> str:
        return f"alpha={self.alpha.item():.4g}, two_sided={self.two_sided}"
