"""What the numba code shares: its compiler options, and memory reached by address.

An address costs far less to pass than a NumPy view does to make. Whoever passes one vouches for
the dtype and the size, and keeps the tensor alive.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numba
from numba.extending import intrinsic
from numpy import float32, ndarray

ZERO, HALF, ONE = float32(0), float32(0.5), float32(1)


def compiled(function: Any = None, *, reorder_sums: bool = False) -> Callable[..., Any]:
    if function is None:
        return lambda function: compiled(function, reorder_sums=reorder_sums)
    # Full fastmath would assume that there is no NaN.
    options = {
        "nogil": True,
        "error_model": "numpy",
        "fastmath": {"reassoc"} if reorder_sums else False,
    }
    try:
        # Beside the source, or in the user's cache folder if the install is read-only.
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # Neither is writable.
        return numba.njit(**options)(function)


def inlined(function: Callable[..., Any]) -> Callable[..., Any]:
    """A part of a loop, which a call would keep from vectorising. Python cannot call it."""
    options = {"forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    # Without its own setting it would take on the fastmath of its first caller.
    return numba.njit(error_model="numpy", fastmath=False, **options)(function)


@intrinsic
def _pointer(typing_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return numba.types.voidptr(address), generate


@inlined
def words(address: int, start: int, shape: Any, dtype: Any) -> ndarray:
    """An array of a 4-byte ``dtype``, ``start`` elements after ``address``."""
    return numba.carray(_pointer(address + 4 * start), shape, dtype)
