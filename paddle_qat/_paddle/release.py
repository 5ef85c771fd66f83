"""Freeing a large quantized weight between forward and backward, which then makes it again."""

from __future__ import annotations

import math
from collections.abc import Callable

from paddle import Tensor

# A smaller weight saves too little for the pass that it costs.
_LEAST_SIZE = 1 << 19

_MAKER = "_paddle_qat_maker"


def allow(weight: Tensor, make: Callable[[], Tensor]) -> None:
    if math.prod(weight.shape) >= _LEAST_SIZE:
        vars(weight)[_MAKER] = make


def is_allowed(weight: Tensor) -> bool:
    return _MAKER in getattr(weight, "__dict__", ())  # A traced value has none.


def until_backward(weight: Tensor, output: Tensor) -> None:
    """Free ``weight`` until ``output`` gets its gradient.

    Only the op that made ``output`` may have used it.
    """
    if output.stop_gradient:
        return
    waiting = [(weight, vars(weight).pop(_MAKER))]

    def restore(gradient: Tensor) -> Tensor:
        # The hook lives for as long as the user keeps the loss, so it lets go of everything.
        if waiting:
            weight, make = waiting[0]
            make()._share_buffer_to(weight)
            waiting.clear()
        return gradient

    output._register_grad_hook(restore)
    weight.get_tensor()._clear()
