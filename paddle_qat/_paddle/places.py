"""Where a tensor lives. Tests and benchmarks replace this to take a device's ways on the CPU."""

from __future__ import annotations

import paddle
from paddle import Tensor, nn

from .compiling import is_tracing


def is_on_cpu(x: Tensor) -> bool:
    return x.place.is_cpu_place()


def beside(x: Tensor, state: Tensor | None) -> Tensor:
    """A batch on the host, moved to the device that ``state`` is on, as Paddle's own ops do."""
    if state is None or is_tracing() or state.place.is_cpu_place() or not x.place.is_cpu_place():
        return x
    # A copy to another place would end the gradient.
    return x * paddle.ones([], x.dtype)._copy_to(state.place, True)


def move_like(layer: nn.Layer, like: Tensor) -> None:
    tensors = [*layer.parameters(), *layer.buffers()]
    if any(not tensor.place._equals(like.place) for tensor in tensors):
        layer.to(device=like.place)
    if like.dtype != paddle.float32:
        layer._to_impl(dtype=like.dtype, floating_only=True)
