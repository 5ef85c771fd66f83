"""Grids that are not affine integers: those of Google's AQT, and small float formats."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import paddle
from paddle import Tensor

from .._checks import check_bits, check_choice, check_flag, check_integer, check_number
from .._kernels import Arithmetic, Array, plain

_EPSILON = 2.0**-23


class BoundedGrid:
    """A grid that is fitted to one bound, the largest magnitude of the range."""

    bits: int
    symmetric = True
    needs_range = True
    exports_integers = True
    """Whether its values are whole multiples of ``step``."""
    float8_type: str | None = None
    """Or else the ONNX type that holds them over ``step``, if there is one."""

    @property
    def stored_form(self) -> str:
        """What a checkpoint records, so that it is not loaded onto another grid."""
        return type(self).__name__

    def cover(self, ops: Arithmetic, low: Array, high: Array) -> tuple[Array, Array]:
        bound = ops.maximum(-low, high)
        return -bound, bound

    def quantize(self, x: Tensor, bound: Tensor) -> tuple[Tensor, Tensor]:
        """The values, and where the gradient passes."""
        raise NotImplementedError


@dataclass(frozen=True)
class AqtGrid(BoundedGrid):
    """AQT's integer grids: ``q(x * s) / s``, with ``s = L / (bound + 2**-23)``.

    | ``kind``   | ``L``                         | ``q(u)``                            |
    | symmetric  | ``2**(bits-1) - 1``, or 0.25  | ``floor(clip(u, -L, L) + 0.5)``     |
    | half_shift | ``2**(bits-1)``               | ``floor(clip(u, -L, L)) + 0.5``     |
    | positive   | ``2**bits``                   | ``clip(floor(u), 0, L - 1)``        |

    One symmetric bit gives only zeros; ``half_shift`` gives half the bound, with either sign.

    Examples:
        >>> quantizer = Quantizer(AqtGrid(2, "positive"), Fixed(0.0, 4.0))
        >>> quantizer(paddle.to_tensor([0.5, 2.5, 9.0])).tolist()
        [0.0, 2.0, 3.0]
    """

    bits: int
    kind: str = "symmetric"

    def __post_init__(self) -> None:
        object.__setattr__(self, "bits", check_bits("bits", self.bits))
        check_choice("kind", self.kind, ("symmetric", "half_shift", "positive"))

    @property
    def stored_form(self) -> str:
        return f"aqt {self.kind}"

    @property
    def limit(self) -> float:
        if self.kind == "symmetric":
            return 2 ** (self.bits - 1) - 1 or 0.25
        return 2 ** (self.bits - (self.kind == "half_shift"))

    def step(self, bound: Tensor) -> Tensor:
        """What every value is a whole multiple of."""
        return (bound + _EPSILON) / (self.limit * (2 if self.kind == "half_shift" else 1))

    def quantize(self, x: Tensor, bound: Tensor) -> tuple[Tensor, Tensor]:
        limit = self.limit
        gain = paddle.full_like(bound, limit) / (bound + _EPSILON)
        steps = x * gain
        if self.kind == "positive":
            levels = steps.floor()
            return levels.clip(0, limit - 1) / gain, (levels >= 0) & (levels <= limit - 1)
        if self.kind == "half_shift":
            limit -= 2.0**-7
            return (steps.clip(-limit, limit).floor() + 0.5) / gain, steps.abs() <= limit
        inside = steps.abs() <= limit * plain.EDGE_TOLERANCE
        return (steps.clip(-limit, limit) + 0.5).floor() / gain, inside


def _binade(magnitude: Tensor) -> Tensor:
    """The largest power of two that is at most ``magnitude``, exactly."""
    exponent = magnitude.log2().floor().clip(-126, 127)
    guess = paddle.pow(paddle.full_like(magnitude, 2), exponent)
    # Next to a power of two, the logarithm can round across it.
    guess = paddle.where(guess > magnitude, guess / 2, guess)
    return paddle.where(guess * 2 <= magnitude, guess * 2, guess)


@dataclass(frozen=True)
class FloatGrid(BoundedGrid):
    """A float format with exponents from ``exp_min`` to ``exp_max`` and ``sig_bits`` fraction bits.

    Ties go to even and large values saturate. NaN and infinity pass through.

    Args:
        scaled: Fit the format to the quantizer's range. Without it the quantizer needs none.
            As in AQT, a power of two brings the bound into [1, 2); with ``subnormals``, as on
            hardware, the bound goes to the format's largest value.
        subnormals: Keep small values at the smallest exponent's spacing. AQT makes them zero.
        largest: The largest value, where a format gives its top codes to NaN.

    Examples:
        >>> quantizer = Quantizer(FloatGrid.e2m1())
        >>> quantizer(paddle.to_tensor([0.4, 2.4, 9.0])).tolist()
        [0.5, 2.0, 6.0]
    """

    exp_min: int
    exp_max: int
    sig_bits: int
    scaled: bool = False
    subnormals: bool = False
    largest: float | None = None

    exports_integers = False

    def __post_init__(self) -> None:
        check_integer("exp_min", self.exp_min, "an integer from -126 to 127", -126, 127)
        valid = f"an integer from exp_min={self.exp_min} to 127"
        check_integer("exp_max", self.exp_max, valid, self.exp_min, 127)
        check_integer("sig_bits", self.sig_bits, "an integer from 0 to 23", 0, 23)
        check_flag("scaled", self.scaled)
        check_flag("subnormals", self.subnormals)
        low, top = 2.0**self.exp_max, 2.0**self.exp_max * (2 - 2.0**-self.sig_bits)
        if self.largest is None:
            object.__setattr__(self, "largest", top)
        elif check_number("largest", self.largest, f"from {low} to {top}", low, top) % (
            low * 2.0**-self.sig_bits
        ):
            raise ValueError(f"largest must be a value of the format, got {self.largest!r}.")

    @classmethod
    def e4m3(cls, scaled: bool = False) -> FloatGrid:
        """FP8 E4M3, up to 448."""
        return cls(-6, 8, 3, scaled, subnormals=True, largest=448.0)

    @classmethod
    def e5m2(cls, scaled: bool = False) -> FloatGrid:
        """FP8 E5M2, up to 57344."""
        return cls(-14, 15, 2, scaled, subnormals=True)

    @classmethod
    def e2m1(cls, scaled: bool = False) -> FloatGrid:
        """FP4 E2M1, up to 6."""
        return cls(0, 2, 1, scaled, subnormals=True)

    @property
    def bits(self) -> int:  # type: ignore[override]
        # One exponent code is for zero and the subnormals.
        return 1 + math.ceil(math.log2(self.exp_max - self.exp_min + 2)) + self.sig_bits

    @property
    def needs_range(self) -> bool:  # type: ignore[override]
        return self.scaled

    @property
    def stored_form(self) -> str:
        exponents = f"{self.exp_min} {self.exp_max} {float(self.largest or 0)}"
        return f"float {exponents} {self.sig_bits} {bool(self.scaled)} {bool(self.subnormals)}"

    @property
    def float8_type(self) -> str | None:  # type: ignore[override]
        # E2M1's values are all in E4M3, and opset 21 has no 4-bit float.
        types = {
            self.e4m3(): "FLOAT8E4M3FN",
            self.e2m1(): "FLOAT8E4M3FN",
            self.e5m2(): "FLOAT8E5M2",
        }
        return types.get(replace(self, scaled=False))

    def cast(self, x: Tensor) -> Tensor:
        smallest = 2.0**self.exp_min
        magnitude = x.abs().clip(max=self.largest)
        floor = smallest if self.subnormals else max(smallest / 2, 2.0**-126)
        binade = _binade(magnitude.clip(min=floor))
        steps = plain.round_to_even(magnitude / binade * 2.0**self.sig_bits)
        rounded = steps * 2.0**-self.sig_bits * binade
        if not self.subnormals:
            rounded = plain.where(rounded < smallest, 0.0, rounded)
        return paddle.where(x.isfinite(), rounded * x.sign(), x)

    def step(self, bound: Tensor) -> Tensor:
        """What the format's values are multiplied by."""
        if not self.scaled:
            return paddle.ones_like(bound)
        if self.subnormals:
            return plain.divide(bound, self.largest or 1).clip(min=1e-37)
        return _binade(bound + _EPSILON)

    def quantize(self, x: Tensor, bound: Tensor) -> tuple[Tensor, Tensor]:
        step = self.step(bound)
        scaled = x / step
        return self.cast(scaled) * step, scaled.abs() <= (self.largest or 0) * plain.EDGE_TOLERANCE
