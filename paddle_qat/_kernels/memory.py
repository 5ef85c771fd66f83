"""A CPU tensor's memory, as the numba loops need it."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import paddle
from numpy import float32, ndarray
from paddle import Tensor

from .spec import Layout

_CPU = paddle.CPUPlace()

# One array type serves every tensor: ctypes keeps a class for each length that it has seen.
_Bytes: Any = ctypes.c_char * (1 << 40 if ctypes.sizeof(ctypes.c_void_p) == 8 else 2**31 - 1)


def blank(shape: Sequence[int]) -> Tensor:
    """A float32 tensor that is about to be written."""
    return paddle._C_ops.empty(shape, paddle.float32, _CPU)


def contiguous(x: Tensor) -> Tensor:
    """Every tensor whose memory a loop reads comes through here. A gradient may be on a device."""
    if not x.place.is_cpu_place():
        x = x.detach().cpu()
    # ``x.contiguous()`` would change ``x`` itself, and detach it from the tensor that it views.
    return x if x.is_contiguous() else x.detach().contiguous()


def layout_of(shape: Sequence[int], axis: int | None) -> Layout:
    if axis is None:
        return 1, 1, math.prod(shape)
    shape, axis = tuple(shape), axis % len(shape)
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def state_address(state: Tensor, size: int) -> int | None:
    """Where a range's state lies, unless a cast or a move has left it unfit for the loops."""
    is_fit = state.element_size() == 4 and state.place.is_cpu_place() and state.is_contiguous()
    return state.data_ptr() if is_fit and math.prod(state.shape) == size else None


def view(x: Tensor, shape: Sequence[int]) -> ndarray:
    """The memory of a contiguous float32 tensor. The caller keeps the tensor alive."""
    return ndarray(shape, float32, _Bytes.from_address(x.data_ptr()))
