"""Grids: which numbers exist."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Union

from .._checks import check_bits, check_choice, check_flag
from .._kernels import Arithmetic, Array, QParams
from .._kernels.spec import SMALLEST_SCALE
from ._formats import BoundedGrid


@dataclass(frozen=True)
class IntGrid:
    """``2**bits`` evenly spaced values: ``y = scale * clip(round(x / scale), low, high)``.

    Args:
        symmetric: The zero point is 0, and the limits are those of a signed integer. Otherwise
            the range is nudged by at most half a step, so that zero is one of the values.
        narrow: Leave out the lowest value: -127..127 for a symmetric 8-bit grid.
        rounding: Ties go to the even level (``"half_even"``, as in integer runtimes) or towards
            +infinity (``"half_up"``, as in TensorFlow).

    One bit has no value to spare, so it ignores ``narrow``. Symmetric, it gives -B and +B.

    Examples:
        >>> quantizer = Quantizer(IntGrid(2, symmetric=False), Fixed(0.0, 3.0))
        >>> quantizer(paddle.to_tensor([0.4, 1.5, 9.0])).tolist()
        [0.0, 2.0, 3.0]
    """

    bits: int
    symmetric: bool = True
    narrow: bool = False
    rounding: str = "half_even"

    exports_integers, float8_type = True, None

    def __post_init__(self) -> None:
        object.__setattr__(self, "bits", check_bits("bits", self.bits))
        check_flag("symmetric", self.symmetric)
        check_flag("narrow", self.narrow)
        check_choice("rounding", self.rounding, ("half_even", "half_up"))

    @property
    def stored_form(self) -> str:
        return f"int {bool(self.symmetric)} {bool(self.narrow)} {self.rounding}"

    @property
    def steps(self) -> int:
        return max(2**self.bits - 1 - self.narrow, 1)

    @property
    def half_steps(self) -> bool:
        return self.symmetric and self.bits == 1

    @property
    def signed_limits(self) -> tuple[float, float]:
        high = 0.5 if self.bits == 1 else 2 ** (self.bits - 1) - 1
        return high - self.steps, high

    @functools.cached_property
    def numbers(self) -> tuple[bool, float, float]:
        """What the compiled ranges need of the grid."""
        first, last = self.signed_limits
        return bool(self.symmetric), float(first), float(last)

    def cover(self, ops: Arithmetic, low: Array, high: Array) -> tuple[Array, Array]:
        """The smallest range of this grid's shape around the given one."""
        if not self.symmetric:
            return low, high
        first, last = self.signed_limits
        return ops.minimum(low, high * (first / last)), ops.maximum(high, low * (last / first))

    def fit(self, ops: Arithmetic, low: Array, high: Array) -> QParams:
        if self.symmetric:
            first, last = self.signed_limits
            scale = ops.maximum(ops.divide(low, first), ops.divide(high, last))
            return QParams(scale, ops.full_like(scale, first), ops.full_like(scale, last))
        scale = ops.divide(high - low, self.steps)
        zero_point = self._zero_point(ops, low / ops.at_least(scale, SMALLEST_SCALE))
        zero_point = zero_point.clip(0.0, float(self.steps))
        return QParams(scale, -zero_point, self.steps - zero_point)

    def _zero_point(self, ops: Arithmetic, low_in_steps: Array) -> Array:
        return ops.floor(0.5 - low_in_steps)


class SignOrStepGrid(IntGrid):
    """One asymmetric bit that gives -B and +B where the data has both signs, else 0 and B."""

    @property
    def half_steps(self) -> bool:
        return True

    def _zero_point(self, ops: Arithmetic, low_in_steps: Array) -> Array:
        return ops.floor(0.5 - low_in_steps * 2) * 0.5


Grid = Union[IntGrid, BoundedGrid]
