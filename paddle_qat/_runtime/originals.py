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


def written_over(model: nn.Layer) -> list[tuple[Tensor, Tensor, int]]:
    """Parameters, each with its original and its checksum.

    Once training or a checkpoint has changed them there are none, since they are the float model.
    """
    entries = [
        (layer._parameters.get(key), *entry)
        for layer in model.sublayers(include_self=True)
        for key, entry in get_own(layer, "_originals", {}).items()
    ]
    is_as_written = all(x is not None and _checksum(x) == written for x, _, written in entries)
    return entries if is_as_written else []


@contextmanager
def with_originals(model: nn.Layer) -> Iterator[None]:
    entries = written_over(model)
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
