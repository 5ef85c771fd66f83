"""The fused CPU kernel: numba loops over zero-copy views, behind one ``PyLayer`` each."""

from __future__ import annotations

import ctypes
import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from numpy import float32, ndarray
from paddle import Tensor
from paddle.autograd import PyLayer

from . import loops, threads
from .host import *  # noqa: F403  (a backend has the range arithmetic too)
from .spec import Lattice, Learning, Rounding

NAME = "fused (numba)"

_UNRANGED = Lattice(*np.zeros((3, 1), float32))
_ANY_ROUNDING = Rounding(half_up=False, half_steps=False, margin=None)

# One array type serves every tensor: ctypes keeps a class for each length that it has seen.
_Memory: Any = ctypes.c_char * (1 << 40 if ctypes.sizeof(ctypes.c_void_p) == 8 else 2**31 - 1)


def _view(x: Tensor, shape: Sequence[int], dtype: type = float32) -> ndarray:
    """The memory of a contiguous tensor. The caller keeps the tensor alive."""
    return np.ndarray(shape, dtype, _Memory.from_address(x.data_ptr()))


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
    bits = _view(x, _layout(x, axis), np.int32)
    if axis is not None or not threads.are_worth_it(bits.size):
        return loops.extremes(bits)
    lows, highs = zip(*threads.over_parts(loops.extremes, (bits,)))
    return np.min(lows, axis=0), np.max(highs, axis=0)


def mean_magnitude(x: Tensor, axis: int | None) -> ndarray:
    x = _contiguous(x)
    return loops.mean_magnitude(_view(x, _layout(x, axis)))


def fingerprint(x: Tensor) -> tuple[Any, ...]:
    """Changes whenever the tensor does. Paddle's version counter misses optimizer steps."""
    x, size = _contiguous(x), math.prod(x.shape) * x.element_size()
    if size % 4:
        return x.dtype, x.numpy().tobytes()
    return x.dtype, loops.fingerprint(_view(x, (size // 4,), np.uint32))


def _run(
    x: Tensor, lattice: Lattice, axis: int | None, rounding: Rounding, notes: type | None
) -> tuple[Tensor, Any]:
    """The result, and what backward needs: nothing, a mask or codes."""
    x = _contiguous(x)
    layout = _layout(x, axis)
    y = _blank(x)
    kept: Any = None if notes is None else np.empty(layout, notes)
    inside, codes = (None, kept) if notes is np.int16 else (kept, None)
    arrays = _view(x, layout), _view(y, layout), inside, codes
    options = *lattice, rounding.half_up, float32(rounding.margin or 0)
    threads.run(loops.quantize, arrays, options)
    return y, kept


def _as_float32(gradient: Tensor) -> Tensor:
    return _contiguous(gradient if gradient.dtype == paddle.float32 else gradient.astype("float32"))


def _tensor_like(values: ndarray, like: Tensor) -> Tensor:
    tensor = _blank(like)
    write(tensor, values)
    return tensor


def _split(gradient: Tensor, codes: ndarray, masks: bool) -> tuple[ndarray, Tensor]:
    gradient = _as_float32(gradient)
    masked = _blank(gradient) if masks else gradient
    target = _view(masked, codes.shape) if masks else None
    return loops.split_gradient(_view(gradient, codes.shape), codes, target), masked


class _Quantize(PyLayer):
    @staticmethod
    def forward(ctx: Any, x: Tensor, job: tuple[Lattice, int | None, Rounding]) -> Tensor:
        y, ctx.inside = _run(x, *job, None if job[2].margin is None else np.bool_)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        inside = ctx.inside
        if inside is None:
            return gradient
        gradient = _as_float32(gradient)
        masked = _blank(gradient)
        arrays = _view(gradient, inside.shape), inside, _view(masked, inside.shape)
        threads.run(loops.mask_gradient, arrays)
        return masked


class _QuantizeLearned(PyLayer):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, parameter: Tensor, job: tuple[Lattice, int | None, Rounding], rate: Any
    ) -> Tensor:
        y, ctx.codes = _run(x, *job, np.int16)
        ctx.job, ctx.rate, ctx.parameter = job, rate, parameter
        ctx.input_learns = not x.stop_gradient
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor]:
        lattice, _, rounding = ctx.job
        sums, passed = _split(gradient, ctx.codes, ctx.input_learns and rounding.margin is not None)
        ends = loops.end_gradients(sums, *lattice, ctx.parameter.shape[0])
        return passed if ctx.input_learns else None, _tensor_like(ends * ctx.rate, ctx.parameter)


def quantize(
    x: Tensor,
    lattice: Lattice,
    axis: int | None,
    rounding: Rounding,
    learning: Learning | None = None,
) -> Tensor:
    job = lattice, axis, rounding
    if (x.stop_gradient and learning is None) or not paddle.is_grad_enabled():
        return _run(x, *job, None)[0]
    if learning is None:
        return _Quantize.apply(x, job)
    return _QuantizeLearned.apply(x, learning.parameter, job, learning.rate)


class _Clip(PyLayer):
    @staticmethod
    def forward(ctx: Any, x: Tensor, parameter: Tensor, options: tuple[Any, ...]) -> Tensor:
        ctx.input_learns, ctx.bound_learns = not x.stop_gradient, not parameter.stop_gradient
        ctx.parameter, ctx.two_sided = parameter, options[1]
        x = _contiguous(x)
        y, layout = _blank(x), _layout(x, None)
        ctx.codes = np.empty(layout, np.int16)
        threads.run(loops.clip, (_view(x, layout), _view(y, layout), ctx.codes), options)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (below, above, _), masked = _split(gradient, ctx.codes, ctx.input_learns)
        total = above - below if ctx.two_sided else above
        return (
            masked if ctx.input_learns else None,
            _tensor_like(total[None], ctx.parameter) if ctx.bound_learns else None,
        )


def clip(x: Tensor, bound: ndarray, parameter: Tensor, two_sided: bool) -> Tensor:
    return Clipped(bound, parameter, two_sided).quantize(x, _UNRANGED, None, _ANY_ROUNDING)


class Clipped:
    """This backend as it would be behind a clip, so that clip and quantizer make one pass.

    It serves a range for the whole tensor that is not learned, with the identity gradient.
    """

    def __init__(self, bound: ndarray, parameter: Tensor, two_sided: bool) -> None:
        self._bound, self._parameter, self._two_sided = bound.astype(float32), parameter, two_sided

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.modules[__name__], name)

    def extremes(self, x: Tensor, axis: None) -> tuple[ndarray, ndarray]:
        (low, high), bound = extremes(x, axis), self._bound
        return np.maximum(low, -bound * self._two_sided), np.minimum(high, bound)

    def quantize(
        self, x: Tensor, lattice: Lattice, axis: None, rounding: Rounding, learning: None = None
    ) -> Tensor:
        scale, low, high = lattice
        options = self._bound[0], self._two_sided, scale[0], low[0], high[0], rounding.half_up
        return _Clip.apply(x, self._parameter, options)
