"""The arithmetic, twice: ``fused`` (numba, CPU) and ``plain`` (Paddle ops, everywhere).

Both modules have the same functions. Range arithmetic is written once against them and runs on
NumPy arrays with the first and on tensors with the second.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import os
import warnings
from types import ModuleType
from typing import TYPE_CHECKING

import paddle

from .._checks import check_choice
from .._paddle import autograd, places
from .._paddle.compiling import is_tracing
from . import host, plain
from .backend import Arithmetic, Backend
from .spec import Array, Clip, Learning, QParams, Rounding

__all__ = [
    "Arithmetic",
    "Array",
    "Backend",
    "Clip",
    "Learning",
    "QParams",
    "Rounding",
    "backend_for",
    "fused_kernel_for",
    "host",
    "kernel_name",
    "plain",
]

if TYPE_CHECKING:
    from . import fused

    _ALL: tuple[Backend, Backend, Arithmetic] = fused, plain, host

_KERNEL_VARIABLE = "PADDLE_QAT_KERNEL"


@functools.cache
def _cpu_backend() -> ModuleType:
    choice = os.environ.get(_KERNEL_VARIABLE) or "auto"
    check_choice(_KERNEL_VARIABLE, choice, ("auto", "plain"))
    if choice == "plain" or importlib.util.find_spec("numba") is None:
        return plain
    if not autograd.is_as_assumed():
        return plain
    try:
        return importlib.import_module(".fused", __name__)
    except ImportError as error:
        warnings.warn(
            f"numba does not load ({error}), so paddle_qat uses slower plain Paddle ops. "
            "Reinstall it with: pip install --upgrade numba",
            stacklevel=2,
        )
        return plain


def backend_for(x: paddle.Tensor) -> Backend:
    if is_tracing() or not places.is_on_cpu(x):
        return plain
    return _cpu_backend()


def fused_kernel_for(x: paddle.Tensor) -> ModuleType | None:
    """For the short cuts that only it has."""
    return None if backend_for(x) is plain else _cpu_backend()


def kernel_name(x: paddle.Tensor) -> str:
    return backend_for(x).NAME
