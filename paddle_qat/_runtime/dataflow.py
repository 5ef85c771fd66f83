"""Telling which op a checkpoint's ranges belong to.

Ops and calls are numbered in the order in which they run, so swapping two lines of ``forward``
swaps their keys. Where that could happen, the state also records what the op reads and feeds.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import nn

from .._checks import first_few
from .._paddle.attributes import has_own, set_own
from .._paddle.structure import as_array

_KEY = "dataflow"


class Dataflow(NamedTuple):
    family: Any
    """The same for all that differ only by their numbers."""
    digest: bytes


def record_dataflow(layer: nn.Layer, dataflow: Dataflow) -> None:
    set_own(layer, _dataflow=dataflow)
    layer.register_buffer(_KEY, paddle.to_tensor(list(dataflow.digest), "float32"))


def _recorders(model: nn.Layer) -> dict[str, nn.Layer]:
    return {
        name: x
        for name, x in model.named_sublayers()
        if _KEY in x._buffers and has_own(x, "_dataflow")
    }


def realigned(model: nn.Layer, state: Mapping[str, Any]) -> dict[str, Any]:
    """``state`` with each op's entries under the key that this model has for that op."""
    families: dict[Any, dict[str, tuple[bytes, bytes]]] = defaultdict(dict)
    state = dict(state)
    for name, layer in _recorders(model).items():
        own, key = layer._dataflow.digest, f"{name}.{_KEY}"
        stored = bytes(np.rint(state[key]).astype(np.uint8)) if key in state else b""
        families[layer._dataflow.family][name] = stored, own
        if stored:
            state[key] = np.array(list(own), np.float32)
    moved = dict(state)
    for members in families.values():
        for name, source in _sources(members).items():
            for key in (key for key in state if key.startswith(f"{source}.")):
                if key != f"{source}.{_KEY}":
                    moved[name + key.removeprefix(source)] = state[key]
    return moved


def _sources(members: dict[str, tuple[bytes, bytes]]) -> dict[str, str]:
    """Records that fit no op at all come from a model that was edited further away."""
    unfit = {name: pair for name, pair in members.items() if pair[0] != pair[1]}
    unused, sources = dict(unfit), {}
    for name, (_, own) in unfit.items():
        if source := next((key for key, (stored, _) in unused.items() if stored == own), None):
            sources[name] = source
            del unused[source]
    if sources and unused:
        raise ValueError(
            f"The checkpoint's ranges do not fit the ops of {first_few(unfit)}: forward runs other "
            "ops than when it was saved. Load it into the float model, and then quantize and "
            "calibrate that."
        )
    return sources


def realign_loaded(model: nn.Layer) -> None:
    """After Paddle's own ``set_state_dict``, which goes by the keys alone."""
    recorders = _recorders(model).values()
    if all(as_array(x._buffers[_KEY]).tolist() == list(x._dataflow.digest) for x in recorders):
        return
    own = model.state_dict(use_hook=False)
    keys = [key for key in own if key.startswith(tuple(f"{name}." for name in _recorders(model)))]
    for key, values in realigned(model, {key: as_array(own[key]) for key in keys}).items():
        own[key].set_value(paddle.to_tensor(values).astype(own[key].dtype))
