"""Ops that choose by score: NMS, top-k and argmax.

Where scores all but tie, two correct programs choose differently. So the check compares what goes
into such an op, and lets the model choose from the file's values.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import paddle
from paddle import Tensor, _C_ops

from .._paddle.replacing import replaced
from .._paddle.structure import is_float_tensor
from .capture import Marker

Key = tuple[str, int]
"""An op's name, and how many float operands its calls had before this one."""

_CHOOSERS = (
    *((_C_ops, name) for name in ("matrix_nms", "multiclass_nms3", "nms", "topk")),
    (paddle, "argmax"),
)


@contextmanager
def operands_through(visit: Callable[[Key, Tensor], Tensor]) -> Iterator[None]:
    counts: Counter[str] = Counter()

    def stand_in(name: str, original: Any) -> Any:
        def choose(*args: Any, **kwargs: Any) -> Any:
            operands = list(args)
            for index in (i for i, x in enumerate(args) if is_float_tensor(x)):
                operands[index] = visit((name, counts[name]), args[index])
                counts[name] += 1
            return original(*operands, **kwargs)

        return paddle.jit.not_to_static(choose)

    with replaced((owner, name, stand_in(name, getattr(owner, name))) for owner, name in _CHOOSERS):
        yield


@contextmanager
def probing_choices(probes: dict[Any, tuple[str, Any]]) -> Iterator[None]:
    """Add a probe for each operand that is traced meanwhile."""
    found: dict[Key, tuple[str, Any]] = {}
    in_branches: set[str] = set()

    def mark(key: Key, x: Tensor) -> Tensor:
        if paddle.in_dynamic_mode():
            return x
        top = paddle.static.default_main_program().global_block()
        if paddle.pir.get_current_insertion_point().block() != top:
            in_branches.add(key[0])  # How often it runs is then unknown.
            return x
        marker = Marker()
        found[key] = marker.key, marker(x)
        return found[key][1]

    with operands_through(mark):
        yield
    probes.update({key: probe for key, probe in found.items() if key[0] not in in_branches})
