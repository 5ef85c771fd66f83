"""Stand-ins for the ops whose backward is faulty on the CPU, as of Paddle 3.3.1."""

from __future__ import annotations

from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any

from paddle import Tensor, _C_ops

from .autograd import requiring_grad
from .replacing import replaced

# A model's own ops may be intercepted meanwhile, and these must not count among them.
_NAMES = ("add", "grid_sample", "layer_norm", "multiply", "silu", "swish")
_ops = SimpleNamespace(**{name: getattr(_C_ops, name) for name in _NAMES})


def _grid_sample(x: Tensor, grid: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """It crashes the process if it wants the grid's gradient and not the picture's."""
    if requiring_grad(grid):
        x = _ops.add(x, grid.flatten()[:0].sum().astype(x.dtype))
    return _ops.grid_sample(x, grid, *args, **kwargs)


def _layer_norm(x: Tensor, scale: Tensor | None, bias: Tensor | None, *args: Any) -> Tensor:
    """It takes the scale for 1, unless it is asked for the scale's gradient too."""
    if scale is None or not requiring_grad(x) or not x.place.is_cpu_place():
        return _ops.layer_norm(x, scale, bias, *args)
    shape = x.shape[args[1] :]
    y = _ops.multiply(_ops.layer_norm(x, None, None, *args), scale.reshape(shape).astype(x.dtype))
    return y if bias is None else _ops.add(y, bias.reshape(shape).astype(x.dtype))


def _silu(x: Tensor) -> Tensor:
    """It gives NaN below -88."""
    return (_ops.swish if requiring_grad(x) else _ops.silu)(x)


def with_right_gradients() -> AbstractContextManager[None]:
    """Around a forward pass that a backward pass of ours follows."""
    stand_ins = {"grid_sample": _grid_sample, "layer_norm": _layer_norm, "silu": _silu}
    return replaced((_C_ops, name, function) for name, function in stand_ins.items())
