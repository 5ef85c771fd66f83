"""Scales and shifts that are folded into a convolution or Linear.

They run where the user wrote them, so their parameters train as before. Each remembers the constant
that it was given, and from those the layer works out what the folded integer kernel computes.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import paddle
from paddle import Tensor
from paddle.pir.core import _convert_into_value

from .._kernels import plain
from .._paddle.compiling import is_tracing
from .._paddle.interception import OpCall
from .._paddle.precision import exact
from .._paddle.threads import PerThread

# Beyond this many steps, float32 cannot tell a rounded bias from the bias.
_LARGEST_ROUNDED_BIAS = 2.0**23


def round_bias(bias: Tensor, step: Tensor) -> Tensor:
    steps = bias / step
    return paddle.where(steps.abs() < _LARGEST_ROUNDED_BIAS, steps.round() * step, bias)


class Affine(NamedTuple):
    """``gain * x + shift``. Each is a float32 vector, of one number or of one for each channel."""

    gain: Tensor
    shift: Tensor


class AffineOp:
    """One op between a tensor and what the trace took for a constant."""

    fits = True
    """Whether it had one of that size in its last call. If not, it counts as changing nothing."""

    def __init__(self, call: OpCall, index: int, axis: int | None, is_stored: bool) -> None:
        self.op, self.index = call.op, index
        """Which operand is the tensor."""
        self.axis = axis
        """The tensor's axis along which the constant varies, if it does."""
        self.is_stored = is_stored
        """Whether the constant is a number, parameter or buffer, and not computed in the pass."""
        self._traced: tuple[Any, Any] | None = None
        self._size = self._size_of(call.operands[1 - index])
        self.note(call)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_traced": None}

    @staticmethod
    def _size_of(constant: Any) -> int:
        return int(constant.size) if isinstance(constant, Tensor) else 1

    def note(self, call: OpCall) -> bool:
        constant = call.operands[1 - self.index]
        if is_tracing():
            self._traced = paddle.static.default_main_program(), constant
            return True
        self.fits = self._size_of(constant) == self._size
        if self.fits:
            is_computed = isinstance(constant, Tensor) and not self.is_stored
            self.constant = constant.detach() if is_computed else constant
            self.bias, self._is_bias_last = (
                call.attributes[:2] if self.op == "scale" else (0.0, True)
            )
        return self.fits

    @property
    def shifts(self) -> bool:
        return self.op in ("add", "subtract") or self.bias != 0

    @property
    def scales_channels(self) -> bool:
        return self.fits and self.axis is not None and self.op not in ("add", "subtract")

    def _vector(self) -> Tensor:
        constant, traced = self.constant, self._traced
        if is_tracing():
            is_current = traced is not None and traced[0] is paddle.static.default_main_program()
            constant = traced[1] if traced and is_current else constant
            constant = _convert_into_value(constant)
        if not isinstance(constant, (Tensor, paddle.pir.Value)):
            return plain.constant(float(constant))
        return plain.detached(constant).astype("float32").reshape([-1])

    def after(self, earlier: Affine) -> Affine:
        if not self.fits:
            return earlier
        (gain, shift), constant = earlier, self._vector()
        if self.op == "add":
            return Affine(gain, shift + constant)
        if self.op == "subtract":
            return Affine(-gain, constant - shift) if self.index else Affine(gain, shift - constant)
        if self.op == "divide":
            return Affine(gain / constant, shift / constant)
        if self._is_bias_last:
            return Affine(gain * constant, shift * constant + self.bias)
        return Affine(gain * constant, (shift + self.bias) * constant)


class Chain:
    """Terms in a row, each the only reader of the one before."""

    bias: PerThread[tuple[Tensor, Tensor, int] | None] = PerThread(lambda _: None)
    """In evaluation, the bias of the layer in front, its step, and the channel axis."""

    def __init__(self, steps: list[Any]) -> None:
        self.steps, self.terms = steps, [step.term for step in steps]

    @property
    def scales_channels(self) -> bool:
        return any(term.scales_channels for term in self.terms)

    @exact
    def affine(self) -> Affine:
        whole = Affine(plain.constant(1.0), plain.constant(0.0))
        for term in self.terms:
            whole = term.after(whole)
        return whole

    @exact
    def root(self) -> Tensor:
        """The input that it turns into zero."""
        gain, shift = self.affine()
        return plain.where(gain.abs() > 0, -shift / gain, 0.0)

    @exact
    def finish(self, y: Tensor) -> Tensor:
        """Round the bias as the folded kernel has it. Only here are all the constants known."""
        waiting, self.bias = self.bias, None
        if waiting is None:
            return y
        (bias, step, axis), (gain, shift) = waiting, self.affine()
        whole = bias * gain + shift
        change = plain.detached(round_bias(whole, step * gain.abs()) - whole)
        return y + plain.along(change, y, axis).astype(y.dtype)


@dataclass
class Affines:
    """The chains that are folded into one call of a layer."""

    before: Chain | None = None
    after: Chain | None = None
    moves_zero_point: bool = False
    """Whether the shift in front meets zero padding, and so cannot simply go into the bias."""

    @property
    def changes_training(self) -> bool:
        return self.moves_zero_point or (self.before is not None and self.before.scales_channels)
