"""The eager passes before a trace, which find what cannot be exported and why."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import numpy as np
import paddle
from numpy import ndarray
from paddle import nn

from .._checks import first_few
from .._paddle.overrides import override
from .._paddle.snapshot import temporary_eval
from .._paddle.structure import as_array, tensors_in
from .._planning.scope import named_layers
from .._runtime.call_order import CallOrder
from .._runtime.modes import disabled
from .._runtime.ports import has_ports, ports_of
from ..quantizers import DSQ, Quantizer
from ..quantizers._paddle_quanter import PaddleQuanter
from . import samples
from .distances import largest
from .formats import UnwritableError

_PADDLES_OWN = frozenset(vars(nn.Layer()))


def rehearse(model: nn.Layer, arguments: list[Any], feeds: list[ndarray]) -> None:
    """Use inside ``temporary_eval``. A layer that inference never reaches needs no range."""
    unseen: dict[str, None] = {}

    def note(quantizer: Quantizer, x: paddle.Tensor) -> paddle.Tensor:
        unseen[str(quantizer.site or "a quantizer")] = None
        return x

    for layer in model.sublayers(include_self=True):
        if _lacks_a_range(layer):
            override(layer, "transform", functools.partial(note, layer))
    for order in call_orders(model):
        order.begin()
    samples.call(model, arguments, feeds)
    for order in call_orders(model):
        order.finish(None)
    if unseen:
        raise ValueError(
            f"There is no range yet for {first_few(unseen)}. Call "
            "paddle_qat.calibrate(model, batches), train the model, or load its checkpoint first."
        )


def call_orders(model: nn.Layer) -> list[CallOrder]:
    every = map(ports_of, filter(has_ports, model.sublayers(include_self=True)))
    return [ports.order for ports in every if len(ports.calls) > 1]


def has_turns(model: nn.Layer) -> bool:
    """Whether any site belongs to one call of a layer among several, or to a functional op."""
    every = map(ports_of, filter(has_ports, model.sublayers(include_self=True)))
    return any(len(ports.calls) > 1 or ports.steps() for ports in every)


def _lacks_a_range(layer: nn.Layer) -> bool:
    if isinstance(layer, PaddleQuanter):
        return layer.lacks_a_range()
    if isinstance(layer, DSQ):
        return not layer.has_started() and (layer.site is None or layer.site.role != "weight")
    if not isinstance(layer, Quantizer):
        return False
    source = layer.range
    if not layer._prepared:  # It has not even seen how many channels there are.
        return not source.dynamic
    return not source.is_known() and not source.has_seen_data()


def check_stateless(model: nn.Layer, arguments: list[Any], feeds: list[ndarray]) -> None:
    """A file has no memory, so an input must give the same after another one."""
    others = [
        feed * -0.5 if feed.dtype.kind == "f" else feed[..., ::-1].copy() if feed.ndim else feed
        for feed in feeds
    ]
    with temporary_eval(model), disabled(model):
        states = [_state(model)]
        first = samples.call(model, arguments, feeds)
        states.append(_state(model))
        with contextlib.suppress(Exception):  # The model may take only real inputs.
            samples.call(model, arguments, others)
        states.append(_state(model))
        if not (changed := _changed(states)):
            return
        again = samples.call(model, arguments, feeds)
    if len(first) != len(again) or not all(map(_are_equal, first, again)):
        raise UnwritableError(
            f"The model keeps {first_few(changed)} from one call to the next, and a file would "
            "freeze that. Nothing was written. Make it an argument of forward and one of its "
            "results, so that the caller hands it on."
        )


def _state(model: nn.Layer) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, layer in named_layers(model).items():
        own = {key: value for key, value in vars(layer).items() if key not in _PADDLES_OWN}
        for key, value in (own | layer._buffers).items():
            tensors = [as_array(x) for x in tensors_in(value).values() if x._is_initialized()]
            if tensors or isinstance(value, (int, float, ndarray)):
                found[f"{name}.{key}".lstrip(".")] = tensors or [np.array(value)]
    return found


def _changed(states: list[dict[str, Any]]) -> list[str]:
    return [
        repr(key)
        for key, last in states[-1].items()
        if any(
            len(state.get(key, ())) != len(last) or not all(map(_are_equal, state[key], last))
            for state in states[:-1]
        )
    ]


def _are_equal(first: ndarray, second: ndarray) -> bool:
    if first.shape != second.shape or first.dtype.kind != "f":
        return np.array_equal(first, second)
    return np.allclose(first, second, 0, 1e-5 * largest(first), equal_nan=True)
