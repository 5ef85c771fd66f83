"""Keeping ``auto_cast`` away from the arithmetic: half precision ruins a scale."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from paddle import Tensor
from paddle.base import core

Result = TypeVar("Result")


def without_auto_cast(function: Callable[[Tensor], Result], x: Tensor) -> Result:
    # ``auto_cast(enable=False)`` takes longer than a small quantizer.
    settings = core._get_amp_attrs()
    level, settings._amp_level = settings._amp_level, core.AmpLevel.O0
    try:
        return function(x)
    finally:
        settings._amp_level = level
