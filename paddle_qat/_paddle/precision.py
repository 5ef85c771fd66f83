"""Keeping ``auto_cast`` away from the arithmetic: half precision ruins a scale."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from paddle.base import core

Result = TypeVar("Result")


def without_auto_cast(function: Callable[..., Result], *arguments: Any) -> Result:
    # ``auto_cast(enable=False)`` takes longer than a small quantizer.
    settings = core._get_amp_attrs()
    level, settings._amp_level = settings._amp_level, core.AmpLevel.O0
    try:
        return function(*arguments)
    finally:
        settings._amp_level = level


def exact(function: Callable[..., Result]) -> Callable[..., Result]:
    """Decorates a function that always runs so."""

    @functools.wraps(function)
    def run(*arguments: Any) -> Result:
        return without_auto_cast(function, *arguments)

    return run
