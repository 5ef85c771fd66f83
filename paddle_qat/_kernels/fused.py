"""The fused CPU kernel: numba loops over zero-copy views, behind one ``PyLayer`` each."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from numpy import float32, ndarray
from paddle import Tensor
from paddle.autograd import PyLayer

from . import loops
from .host import *  # noqa: F403  (a backend has the range arithmetic too)
from .spec import Lattice, Learning, Rounding

NAME = "fused (numba)"

# One array type serves every tensor: ctypes keeps a class for each length that it has seen.
_Memory: Any = ctypes.c_char * (1 << 40 if ctypes.sizeof(ctypes.c_void_p) == 8 else 2**31 - 1)


def _view(x: Tensor, shape: Sequence[int]) -> ndarray:
    """The memory of a contiguous float32 tensor. The caller keeps the tensor alive."""
    return np.ndarray(shape, float32, _Memory.from_address(x.data_ptr()))


def _contiguous(x: Tensor) -> Tensor:
    # ``x.contiguous()`` would change ``x`` itself, and detach it from the tensor that it views.
    return x if x.is_contiguous() else x.detach().contiguous()


def _layout(x: Tensor, axis: int | None) -> tuple[int, int, int]:
    shape = tuple(x.shape)
    if axis is None:
        return 1, 1, math.prod(shape)
    axis %= len(shape)
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def _blank(x: Tensor) -> Tensor:
    return paddle._C_ops.empty_like(x, x.dtype, x.place)


def as_tensor(values: ndarray) -> Tensor:
    return paddle.to_tensor(values, place=paddle.CPUPlace())


def read(state: Tensor) -> ndarray:
    return state.numpy()


def write(state: Tensor, rows: Sequence[ndarray] | ndarray) -> None:
    if state.dtype == paddle.float32 and state.place.is_cpu_place():
        _view(state, (len(rows), len(rows[0])))[:] = rows
    else:
        state.set_value(paddle.to_tensor(np.reshape(rows, state.shape)).astype(state.dtype))


def extremes(x: Tensor, axis: int | None) -> tuple[ndarray, ndarray]:
    x = _contiguous(x)
    return loops.extremes(_view(x, _layout(x, axis)).view(np.int32))


def mean_magnitude(x: Tensor, axis: int | None) -> ndarray:
    x = _contiguous(x)
    return loops.mean_magnitude(_view(x, _layout(x, axis)))


def _run(
    x: Tensor, lattice: Lattice, axis: int | None, rounding: Rounding, keep_codes: bool
) -> tuple[Tensor, Any]:
    x = _contiguous(x)
    layout = _layout(x, axis)
    y = _blank(x)
    codes = np.empty(layout, np.int16) if keep_codes else None
    margin = float32(rounding.margin or 0)
    loops.quantize(_view(x, layout), _view(y, layout), codes, *lattice, rounding.half_up, margin)
    return y, codes


def _masked(gradient: Tensor, codes: ndarray) -> Tensor:
    masked = _blank(gradient)
    flat = (codes.size,)
    loops.mask_gradient(_view(gradient, flat), codes.reshape(flat), _view(masked, flat))
    return masked


def _as_float32(gradient: Tensor) -> Tensor:
    return _contiguous(gradient if gradient.dtype == paddle.float32 else gradient.astype("float32"))


def _tensor_like(values: ndarray, like: Tensor) -> Tensor:
    tensor = _blank(like)
    write(tensor, values)
    return tensor


class _Quantize(PyLayer):
    @staticmethod
    def forward(ctx: Any, x: Tensor, job: tuple[Lattice, int | None, Rounding]) -> Tensor:
        y, ctx.codes = _run(x, *job, keep_codes=job[2].margin is not None)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient if ctx.codes is None else _masked(_as_float32(gradient), ctx.codes)


class _QuantizeLearned(PyLayer):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, parameter: Tensor, job: tuple[Lattice, int | None, Rounding], rate: Any
    ) -> Tensor:
        y, ctx.codes = _run(x, *job, keep_codes=True)
        ctx.job, ctx.rate, ctx.parameter = job, rate, parameter
        ctx.input_learns = not x.stop_gradient
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor]:
        gradient = _as_float32(gradient)
        (scale, low, high), _, rounding = ctx.job
        below, inside, above = loops.gradient_sums(_view(gradient, ctx.codes.shape), ctx.codes)
        inside = inside / (high - low)
        ends = [low * (below - inside), high * (above + inside)]
        if ctx.parameter.shape[0] == 1:
            ends = [ends[0] + ends[1]]
        learned = _tensor_like(np.array(ends) * (scale * ctx.rate), ctx.parameter)
        if not ctx.input_learns:
            return None, learned
        return gradient if rounding.margin is None else _masked(gradient, ctx.codes), learned


def quantize(
    x: Tensor,
    lattice: Lattice,
    axis: int | None,
    rounding: Rounding,
    learning: Learning | None = None,
) -> Tensor:
    job = lattice, axis, rounding
    if (x.stop_gradient and learning is None) or not paddle.is_grad_enabled():
        return _run(x, *job, keep_codes=False)[0]
    if learning is None:
        return _Quantize.apply(x, job)
    return _QuantizeLearned.apply(x, learning.parameter, job, learning.rate)


class _Clip(PyLayer):
    @staticmethod
    def forward(ctx: Any, x: Tensor, parameter: Tensor, bound: float32, two_sided: bool) -> Tensor:
        ctx.input_learns, ctx.bound_learns = not x.stop_gradient, not parameter.stop_gradient
        ctx.parameter, ctx.two_sided = parameter, two_sided
        x = _contiguous(x)
        y = _blank(x)
        ctx.codes = np.empty(_layout(x, None), np.int16)
        flat = (ctx.codes.size,)
        loops.clip(_view(x, flat), _view(y, flat), ctx.codes.reshape(flat), bound, two_sided)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        gradient = _as_float32(gradient)
        below, _, above = loops.gradient_sums(_view(gradient, ctx.codes.shape), ctx.codes)
        total = above - below if ctx.two_sided else above
        return (
            _masked(gradient, ctx.codes) if ctx.input_learns else None,
            _tensor_like(total[None], ctx.parameter) if ctx.bound_learns else None,
        )


def clip(x: Tensor, bound: ndarray, parameter: Tensor, two_sided: bool) -> Tensor:
    return _Clip.apply(x, parameter, float32(bound[0]), two_sided)
