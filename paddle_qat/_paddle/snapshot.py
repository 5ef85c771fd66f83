"""Undo what a call did to a model: the basis of "a failure leaves the model as it was"."""

from __future__ import annotations

import random
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import paddle
from paddle import nn

from .builds import true_float32
from .spilling import TensorStore
from .state import ExactState

_MOST_BYTES_IN_MEMORY = 32 << 20
_LARGEST_STATISTIC = 1 << 16

one_thread_at_a_time = threading.RLock()
"""Held by what changes the state that Paddle keeps for the whole process."""


def set_class(layer: nn.Layer, cls: type) -> None:
    # Plain assignment would reach the read-only ``__class__`` of a wrapped subclass.
    object.__dict__["__class__"].__set__(layer, cls)


class Snapshot:
    """The classes, attributes, hooks and modes of some layers, and some tensors' data."""

    def __init__(self, layers: Iterable[nn.Layer], tensors: Iterable[paddle.Tensor] = ()) -> None:
        self._layers = [(layer, type(layer), dict(vars(layer))) for layer in layers]
        # Containers are refilled in place, because hook handles refer to them.
        self._containers: list[tuple[Any, Any]] = [
            (value, tuple(value.items() if isinstance(value, dict) else value))
            for _, _, attributes in self._layers
            for value in attributes.values()
            if isinstance(value, (dict, list, set))
        ]
        self._store = TensorStore(_MOST_BYTES_IN_MEMORY)
        unique = {id(tensor): tensor for tensor in tensors}.values()
        self._tensors = [(tensor, self._store.put(tensor, copies=True)) for tensor in unique]

    def restore(self) -> None:
        for layer, cls, attributes in self._layers:
            set_class(layer, cls)
            vars(layer).clear()
            vars(layer).update(attributes)
        for container, content in self._containers:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(content)
        for tensor, kept in self._tensors:
            # An untouched tensor keeps its version, so a pending backward pass stays valid.
            if tensor.numpy().tobytes() != (data := self._store.get(kept)).numpy().tobytes():
                with paddle.no_grad():
                    paddle.assign(data, tensor)


def statistics(layers: Iterable[nn.Layer]) -> list[paddle.Tensor]:
    """The tensors that a forward pass may update: buffers, and untrained or ranges' parameters."""
    return [
        tensor
        for layer in layers
        for key, tensor in (*layer._buffers.items(), *layer._parameters.items())
        if key not in getattr(type(layer), "STEADY_BUFFERS", ())
        if tensor is not None and tensor._is_initialized()
        if tensor.stop_gradient or isinstance(layer, ExactState)
        if key in layer._buffers or int(tensor.size) <= _LARGEST_STATISTIC  # No frozen weights.
    ]


@contextmanager
def rollback_on_error(model: nn.Layer, tensors: Iterable[paddle.Tensor] = ()) -> Iterator[None]:
    layers = model.sublayers(include_self=True)
    snapshot = Snapshot(layers, [*statistics(layers), *tensors])
    try:
        yield
    except BaseException:
        snapshot.restore()
        raise


@contextmanager
def temporary_eval(model: nn.Layer, keeping: Iterable[nn.Layer] = ()) -> Iterator[None]:
    """Put ``model`` in eval mode, then put back its layers, statistics and random state.

    The layers in ``keeping`` get back only their mode. Each other layer has the attributes of its
    class's ``WHILE_INSPECTED`` meanwhile.
    """
    kept = set(keeping)
    layers = [layer for layer in model.sublayers(include_self=True) if layer not in kept]
    snapshot = Snapshot(layers, statistics(layers))
    try:
        for layer in layers:
            vars(layer).update(getattr(type(layer), "WHILE_INSPECTED", ()))
        with evaluating(model):
            yield
    finally:
        snapshot.restore()


@contextmanager
def evaluating(model: nn.Layer) -> Iterator[None]:
    """Eval mode in true float32. Afterwards the modes and the random state are as they were."""
    modes = {layer: layer.training for layer in model.sublayers(include_self=True)}
    states = paddle.get_rng_state(), np.random.get_state(), random.getstate()
    # ``Layer.eval`` also flips a process-wide flag that some functional ops read.
    tracer = paddle.base.framework._dygraph_tracer()
    tracer_was_training = tracer._train_mode
    try:
        model.eval()
        with true_float32():
            yield
    finally:
        for layer, training in modes.items():
            vars(layer)["training"] = training
        tracer._train_mode = tracer_was_training
        paddle.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])


@contextmanager
def eager() -> Iterator[None]:
    """Run functions that are decorated with ``to_static`` as they are written."""
    with one_thread_at_a_time:
        was_enabled = paddle.jit.dy2static.program_translator.ProgramTranslator().enable_to_static
        paddle.jit.enable_to_static(False)
        try:
            yield
        finally:
            paddle.jit.enable_to_static(was_enabled)
