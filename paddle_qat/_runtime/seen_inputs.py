"""A few inputs that a model has seen, for export to check its file on."""

from __future__ import annotations

from typing import Any

import paddle
from numpy import ndarray
from paddle import Tensor, nn

from .._paddle.attributes import get_own
from .._paddle.structure import forward_signature

_MOST_EXAMPLES, _MOST_BYTES = 4, 64 << 20


class SeenInputs:
    """They are the user's data, so a copy of the model shares them but no pickle holds them."""

    arrays: tuple[ndarray, ...] = ()
    """The tensors of one call, in the order of ``paddle.utils.flatten``."""
    origin = ""

    def __deepcopy__(self, memo: Any) -> SeenInputs:
        copy = SeenInputs()
        vars(copy).update(vars(self))
        return copy

    def __reduce__(self) -> tuple[Any, ...]:
        return SeenInputs, ()


def seen_inputs(model: nn.Layer) -> SeenInputs:
    return get_own(model, "_seen_inputs") or SeenInputs()


def keep_inputs(model: nn.Layer, call: tuple[Any, dict[str, Any]], origin: str) -> None:
    arguments = forward_signature(model).bind_partial(*call[0], **call[1]).arguments
    tensors = [x for x in paddle.utils.flatten([*arguments.values()]) if isinstance(x, Tensor)]
    # Where all have the same first size, that is the batch's.
    has_batch = len({tuple(x.shape[:1]) for x in tensors}) == 1 and tensors[0].ndim
    for count in (_MOST_EXAMPLES, 1):
        parts = [x.detach()[:count] if has_batch else x for x in tensors]
        if sum(int(x.size) * x.element_size() for x in parts) <= _MOST_BYTES:
            seen = vars(model).setdefault("_seen_inputs", SeenInputs())
            seen.arrays, seen.origin = tuple(x.numpy() for x in parts), origin
            return
