"""What to compare with float: a model's outputs, and the scores that its ending hides.

A softmax or sigmoid is flat wherever the model is sure, and an argmax or NMS has no slope at all.
So for such an ending, the results of the last layers count too.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import paddle
from paddle import Tensor, nn

from .._config.ops import FLATTENING_GRAD_NODES
from .._paddle.autograd import (
    earlier_nodes,
    fresh_node,
    node_name,
    without_saved_tensors,
)
from .._paddle.backward_faults import with_right_gradients
from .._paddle.hooks import temporary_hooks
from .._paddle.snapshot import eager, temporary_eval
from .._paddle.structure import Path, is_float_tensor, tensors_in
from .._planning.scope import named_layers
from .._runtime.modes import disabled
from ..wrappers._catalog import is_in_dataflow
from .batches import Arguments, run_batch


class Scores:
    def __init__(self, model: nn.Layer, call: Arguments | None, number: int = 0) -> None:
        layers, graph = named_layers(model), _Graph()
        with (
            temporary_eval(model),
            disabled(model),
            eager(),
            paddle.enable_grad(),
            without_saved_tensors(),
        ):
            for name, layer in layers.items():
                if is_in_dataflow(layer):
                    layer.register_forward_post_hook(functools.partial(graph.note, name))
            outputs = tensors_in(run_batch(model, number, call)) if call else {}
        self._choices = {path for path, y in outputs.items() if y.grad_fn is None}
        ends = [y.grad_fn for y in outputs.values() if y.grad_fn is not None]
        reached = set(graph.layers_behind(ends, set()))
        plain = set(graph.layers_behind(ends, set(), until=FLATTENING_GRAD_NODES))
        last = [name for name in graph.last if name not in plain]
        self.layers = [
            _end_of_kernel(name, layers[name]) for name in last if name in reached or self._choices
        ]
        """Those whose results count."""
        self.flattened = {
            path
            for path, y in outputs.items()
            if self.layers and y.grad_fn is not None
            if not any(True for _ in graph.layers_behind([y.grad_fn], set(), FLATTENING_GRAD_NODES))
        }
        """The outputs that those stand for."""

    def run(self, model: nn.Layer, index: int, call: Arguments) -> dict[Path, Tensor]:
        """``model`` is the one that they were found on, or a copy of it."""
        found: dict[Path, Tensor] = {}

        def note(name: str, layer: nn.Layer, args: Any, y: Any) -> None:
            if is_float_tensor(y):  # The model may go on in place.
                found["layer", name, sum(path[1] == name for path in found)] = y.clone()

        layers = named_layers(model) if self.layers else {}
        with temporary_hooks() as handles, with_right_gradients():
            for name in filter(layers.__contains__, self.layers):
                hook = functools.partial(note, name)
                handles.append(layers[name].register_forward_post_hook(hook))
            outputs = tensors_in(run_batch(model, index, call))
        return {p: y for p, y in outputs.items() if not (found and p in self._choices)} | found


def _end_of_kernel(name: str, layer: nn.Layer) -> str:
    fold = getattr(layer, "_fold", None)
    return name if fold is None else fold.norm_name


class _Graph:
    """Which layers feed no other, read from the autograd graph."""

    def __init__(self) -> None:
        self.last: dict[str, None] = {}
        self._layers: dict[int, tuple[str, Any]] = {}
        """By the address of each result's node, which is kept so that the address stays its own."""
        self._read: set[int] = set()
        self._alive: list[Any] = []

    def note(self, name: str, layer: nn.Layer, args: Any, y: Any) -> Any:
        nodes = [x.grad_fn for x in tensors_in(args).values() if x.grad_fn is not None]
        self._alive += nodes
        for earlier in self.layers_behind(nodes, self._read):
            self.last.pop(earlier, None)
        if not is_float_tensor(y):
            return y
        y = fresh_node(y)
        self.last[name], self._layers[y.grad_fn.node_ptr()] = None, (name, y.grad_fn)
        return y

    def layers_behind(self, nodes: list[Any], seen: set[int], until: Any = ()) -> Iterator[str]:
        pending = list(nodes)
        while pending:
            node = pending.pop()
            if node.node_ptr() in seen or node_name(node) in until:
                continue
            seen.add(node.node_ptr())
            if node.node_ptr() in self._layers:
                yield self._layers[node.node_ptr()][0]
            else:
                pending += [each for each in earlier_nodes(node) if each is not None]
