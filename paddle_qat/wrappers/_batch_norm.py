"""BatchNorm folding during training.

The layer in front returns what it would without the fold, but from the weights that the folded
model has; the BatchNorm then runs as usual. So a pass that uses either without the other is
still right, and the model's parameters and statistics keep their meaning.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import paddle
from paddle import Tensor, nn

from .._kernels import plain
from .._paddle.attributes import has_own
from .._paddle.compiling import entry_point, is_tracing
from .._paddle.layers import activation_of, held_settings, is_channel_last
from .._paddle.precision import exact
from .._paddle.recompute import as_in_first_run
from .._paddle.structure import first_argument, made_by
from .._paddle.threads import PerThread, lock_of
from .._runtime.passes import StepCounter
from .._runtime.repairs import StatisticsHold
from ._base import Wrapper


class FoldedOutput(NamedTuple):
    output: Tensor
    other_output: Tensor | None
    """In training, that of the float weights, for the statistics. In export, the folded one."""
    bias_change: Tensor | None = None
    """In evaluation, what rounding adds to the folded bias."""
    missing_bias: Tensor | None = None
    """In training with frozen statistics, what the layer has left for the BatchNorm to add."""


class Fold:
    """The link between a weighted layer and the BatchNorm that alone consumes its output."""

    handover: PerThread[FoldedOutput | None] = PerThread(lambda _: None)
    is_waiting = PerThread(lambda _: False)
    """Whether the layer has run, and the BatchNorm not since."""
    is_undone = False
    _is_suspended = False

    def __init__(self, norm: QuantizedBatchNorm, norm_name: str, commutes: bool) -> None:
        self.norm, self.norm_name = norm, norm_name
        self.commutes = commutes
        """Whether the weight can be quantized first and multiplied by the factor afterwards."""

    def undo(self, reason: str) -> str:
        """From now on the layer is one without a BatchNorm. Returns a warning that says so."""
        self.is_undone, self.is_waiting, self._is_suspended = True, False, False
        return f"The BatchNorm {self.norm_name!r} is not folded any more: {reason}."

    def suspend(self) -> str:
        """The same, until a pass calls the BatchNorm behind the layer again."""
        warning = self.undo("the model no longer calls it")
        self._is_suspended = True
        return warning

    def expect(self) -> None:
        self.is_waiting = not self.is_undone or self._is_suspended

    def take(self, x: Tensor) -> FoldedOutput | None:
        """What the layer left for the BatchNorm, if ``x`` is the output that it goes with."""
        if self._is_suspended and self.is_waiting:
            self.is_undone = self._is_suspended = False
        handover, self.handover, self.is_waiting = self.handover, None, False
        return handover if handover is not None and handover.output is x else None

    @exact
    def factor(self) -> Tensor:
        norm = self.norm
        deviation = (plain.detached(norm._variance).astype("float32") + norm._epsilon).sqrt()
        if norm.training and not is_tracing():
            deviation = as_in_first_run(self, deviation)
        return 1 / deviation if norm.weight is None else norm.weight.astype("float32") / deviation

    @exact
    def bias(self, layer_bias: Tensor | None) -> Tensor:
        mean, factor = self.norm._mean.astype("float32"), self.factor()
        shifted = (-mean if layer_bias is None else layer_bias.astype("float32") - mean) * factor
        with lock_of(self.norm):
            beta = self.norm.bias
        return shifted if beta is None else shifted + beta.astype("float32")


class QuantizedBatchNorm(Wrapper):
    """A BatchNorm that is folded, or whose statistics freeze after a number of steps."""

    _fold: Fold | None = None
    _freeze_at: tuple[StepCounter | StatisticsHold, int] | None = None

    def _is_frozen(self) -> bool | Tensor:
        if not self.training or self._use_global_stats:
            return True
        return self._freeze_at is not None and self._freeze_at[0].has_reached(self._freeze_at[1])

    def _takes_float_statistics(self) -> bool:
        # SyncBatchNorm gathers its statistics across ranks itself.
        return self._is_frozen() is not True and not isinstance(self, nn.SyncBatchNorm)

    @entry_point
    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        with lock_of(self):
            y = self._forward(args, kwargs)
        return y if self._fold is None else made_by(self._fold.norm_name, y)

    def _forward(self, args: Any, kwargs: Any) -> Tensor:
        x = first_argument(args, kwargs)
        handover = self._fold and self._fold.take(x)
        _, float_x, bias_change, missing_bias = handover or FoldedOutput(x, None)
        frozen = self._is_frozen()
        if frozen is True:
            substitutes = held_settings(self) if self.training else {}
            if missing_bias is not None:
                substitutes["_mean"] = self._mean.detach() - missing_bias.astype(self._mean.dtype)
            if bias_change is not None:
                change = bias_change.astype(self._mean.dtype)
                substitutes["bias"] = change if self.bias is None else self.bias + change
            return self._own_forward(substitutes, args, kwargs)
        if frozen is False and float_x is None:
            return self._own_forward({}, args, kwargs)
        return self._activate(self._normalise(x, x if float_x is None else float_x, frozen))

    def _own_forward(self, substitutes: dict[str, Any], args: Any, kwargs: Any) -> Tensor:
        if not (has_own(self, "_ports") and self._ports.current.inner):
            return self._float_forward(substitutes, args, kwargs)
        return self._activate(self._float_forward(substitutes | {"_act": None}, args, kwargs))

    def _activate(self, y: Tensor) -> Tensor:
        site = self._ports.current.inner if has_own(self, "_ports") else None
        return activation_of(self, y if site is None else self._ports.apply(site, y))

    @exact
    def _normalise(self, x: Tensor, sample: Tensor, frozen: bool | Tensor) -> Tensor:
        """Normalise ``x`` by the batch statistics of ``sample``."""
        channel_axis = x.ndim - 1 if is_channel_last(self) else 1
        axes = [axis for axis in range(x.ndim) if axis != channel_axis]
        shape = [-1 if axis == channel_axis else 1 for axis in range(x.ndim)]
        sample = sample.astype(self._mean.dtype)
        mean = sample.mean(axes)
        variance = (sample - mean.reshape(shape)).square().mean(axes)
        if frozen is not False:
            mean = paddle.where(frozen, self._mean, mean)
            variance = paddle.where(frozen, self._variance, variance)
        for moving, batch in ((self._mean, mean), (self._variance, variance)):
            paddle.assign(plain.detached(moving + (batch - moving) * (1 - self._momentum)), moving)
        gain = (variance + self._epsilon).rsqrt()
        gain = gain if self.weight is None else gain * self.weight
        shift = -mean * gain if self.bias is None else self.bias - mean * gain
        return (x.astype(gain.dtype) * gain.reshape(shape) + shift.reshape(shape)).astype(x.dtype)
