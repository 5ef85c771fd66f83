"""The float parameters that ``finetune`` or ``adapt_weights`` wrote over, for later teachers."""

from __future__ import annotations

import copy
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import paddle
from paddle import Tensor, nn

from .._paddle.attributes import get_own, set_own
from .._paddle.snapshot import Snapshot
from .site import Site

Values = dict[nn.Layer, dict[str, Tensor]]


class _Originals(dict[str, tuple[Tensor, int]]):
    """With a checksum of what was written. A copy shares them, and no pickle has them."""

    def __deepcopy__(self, memo: Any) -> _Originals:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _Originals, ()


def _checksum(x: Tensor) -> int:
    return zlib.crc32(x.numpy().tobytes())


def keep_originals(values: Values) -> None:
    for layer, earlier in values.items():
        written = {key: _checksum(layer._parameters[key]) for key in earlier}
        changed = {k: (x, written[k]) for k, x in earlier.items() if written[k] != _checksum(x)}
        set_own(layer, _originals=_Originals(changed))


@contextmanager
def with_originals(model: nn.Layer) -> Iterator[None]:
    """Once training or a checkpoint has changed the parameters, those are the float model."""
    entries = [
        (layer._parameters.get(key), *entry)
        for layer in model.sublayers(include_self=True)
        for key, entry in get_own(layer, "_originals", {}).items()
    ]
    if not all(now is not None and _checksum(now) == written for now, _, written in entries):
        entries = []
    present = Snapshot([], [parameter for parameter, _, _ in entries])
    try:
        for parameter, original, _ in entries:
            parameter.set_value(original)
        yield
    finally:
        present.restore()


def float_values(model: nn.Layer, layers: list[nn.Layer]) -> Values:
    with with_originals(model):
        return {
            layer: {
                key: p.detach().clone() for key, p in layer._parameters.items() if p is not None
            }
            for layer in layers
        }


def is_overwritten(layer: nn.Layer, key: str) -> bool:
    return key in get_own(layer, "_originals", {})


def float_copy(model: nn.Layer, shared: Iterable[Tensor] = ()) -> nn.Layer:
    """``shared`` are parameters that were never written over, and will not be."""
    with with_originals(model):
        # It never rounds, so it needs none of the offsets, which are as large as the weights.
        offsets = (x._buffers.get("compensation") for x in model.sublayers() if isinstance(x, Site))
        memo = {id(x): paddle.zeros([1]) for x in offsets if x is not None}
        return copy.deepcopy(model, memo | {id(x): x for x in shared})
