"""The dataflow of one eager pass, read from the autograd graph.

Hooks swap each tensor that enters or leaves a layer for a copy with a grad node of its own. So
every place where a quantizer could be attached is a node, and whatever lies between two of them
is found by walking ``next_functions``. Consumers that carry no gradient (``detach``, comparisons)
are not seen; nothing that is planned from the trace gives wrong numbers because of one.
"""

from __future__ import annotations

import functools
import sys
from collections import Counter, defaultdict
from types import FrameType
from typing import Any

import paddle
from paddle import Tensor, nn

from .._checks import add_context
from .._config.ops import BY_GRAD_NODE, OPS
from .._paddle.attributes import set_own
from .._paddle.autograd import earlier_nodes, fresh_node, node_name, without_saved_tensors
from .._paddle.builds import as_the_cpu_build
from .._paddle.hooks import add_hook
from .._paddle.interception import CallSite, position_of, users_frames
from .._paddle.layers import is_batch_norm
from .._paddle.replacing import wrapped_ops
from .._paddle.snapshot import eager, temporary_eval
from .._paddle.structure import Path, is_float_tensor, map_leaves, positional_names, shapes_of
from .._runtime.modes import disabled
from ..wrappers._catalog import wrapper_for
from ..wrappers._embedding import attend_in_float
from ..wrappers._functional import functional_op
from .graph import Node, Trace

_ALL_CONTAINERS = (tuple, list, dict)


class Recorder:
    def __init__(self, layers: dict[str, nn.Layer]) -> None:
        self.layers = layers
        self.nodes: list[Node] = []
        self.calls: Counter[str] = Counter()
        self._stacks: dict[str, list[dict[object, Any]]] = defaultdict(list)
        """For each call of each layer, a token for each frame of the user's, and its position."""
        self._tokens: dict[FrameType, object] = {}
        self._top: FrameType | None = None
        self.alive: list[Any] = []
        """What an address below stands for must outlive it, or the address is used again."""
        self._max_pools: set[int] = set()
        self._by_address: dict[int, Node | None] = {}
        self._open: list[tuple[str, int, list[Node]]] = []

    def opaque_kind(self, layer: nn.Layer) -> str | None:
        """The kind of a layer that is one node. Any other layer is looked into."""
        if wrapper_for(layer):
            return "weighted"
        if is_batch_norm(layer):
            return "batch_norm"
        if getattr(layer, "mode", None) == "downscale_in_infer":
            return "activation"
        return functional_op(layer)

    def run(self, args: Any, kwargs: Any) -> Trace:
        self._top = sys._getframe()
        try:
            with wrapped_ops(OPS["avg_pool"].functions, self._pool), as_the_cpu_build():
                self.layers[""](*args, **kwargs)
        finally:
            self._top, self._tokens = None, {}
        places = {name: _places(stacks) for name, stacks in self._stacks.items()}
        return Trace(self.nodes, dict(self.calls), places)

    def _pool(self, original: Any, *args: Any, **kwargs: Any) -> Tensor:
        """Maximum and average pooling have the same grad node, so their calls are watched."""
        y = original(*args, **kwargs)
        if y.grad_fn is not None and any(isinstance(a, str) and a == "max" for a in args):
            self.alive.append(y.grad_fn)
            self._max_pools.add(y.grad_fn.node_ptr())
        return y

    def _add(self, node: Node) -> Node:
        for producer in node.inputs:
            if producer is not None:
                producer.consumers.append(node)
        self.nodes.append(node)
        return node

    def _producer(self, x: Tensor) -> Node:
        inside = self._open[-1][0] if self._open else ""
        node = None if x.grad_fn is None else self._walk(x.grad_fn, inside)
        if node is None:
            self.alive.append(x)
            node = self._by_address.get(id(x))
            if node is None:
                node = self._add(Node("other" if self._open else "input", inside))
                self._by_address[id(x)] = node
        return node

    def _walk(self, start: Any, inside: str) -> Node | None:
        known, pending = self._by_address, [start]
        while pending:
            step = pending[-1]
            if step.node_ptr() in known:
                pending.pop()
                continue
            earlier = earlier_nodes(step)
            unknown = [f for f in earlier if f is not None and f.node_ptr() not in known]
            if unknown:
                pending += unknown
                continue
            inputs = [None if f is None else known[f.node_ptr()] for f in earlier]
            op = BY_GRAD_NODE.get(node_name(step))
            op = OPS["max_pool"] if step.node_ptr() in self._max_pools else op
            node = (
                Node(op.kind, inside, inputs, op=op.name) if op else Node("other", inside, inputs)
            )
            known[step.node_ptr()] = self._add(node) if any(inputs) else None
            self.alive.append(step)
        return known[start.node_ptr()]

    def _mark(self, x: Tensor, node: Node) -> Tensor:
        copy = fresh_node(x)
        self.alive.append(copy.grad_fn)
        self._by_address[copy.grad_fn.node_ptr()] = self._add(node)
        return copy

    def _containers(self, layer: nn.Layer) -> tuple[type, ...]:
        # A layer may be meant to change its caller's list or dict, so those are not copied.
        return _ALL_CONTAINERS if not self._open or functional_op(layer) else (tuple,)

    def enter(self, name: str, layer: nn.Layer, args: Any, kwargs: Any) -> Any:
        call, inlets = self.calls[name], []
        self.calls[name] += 1
        frames = users_frames(sys._getframe(), self._top)
        self._tokens = {frame: self._tokens.get(frame) or object() for frame in frames}
        self._stacks[name].append({token: position_of(at) for at, token in self._tokens.items()})

        def mark(path: Path, x: Any) -> Any:
            if not is_float_tensor(x):
                return x
            inlet = Node("inlet", name, [self._producer(x)], [], call, path, tuple(x.shape))
            inlets.append(inlet)
            return self._mark(x, inlet)

        containers = self._containers(layer)
        args = map_leaves(args, mark, containers)
        positions = {"x": 0, "input": 0} if kwargs and not args and wrapper_for(layer) else {}
        if kwargs:
            positions |= {key: index for index, key in enumerate(positional_names(layer))}
        kwargs = {
            key: map_leaves(value, mark, containers, (positions.get(key, key),))
            for key, value in kwargs.items()
        }
        self._open.append((name, call, inlets))
        return args, kwargs

    def leave(self, layer: nn.Layer, args: Any, output: Any) -> Any:
        name, call, inlets = self._open[-1]
        whole = None
        if kind := self.opaque_kind(layer):
            inputs: list[Node | None] = list(inlets)
            if kind == "weighted":  # A subclass may take more, which stays float.
                inputs = [inlet for inlet in inlets if inlet.path == (0,)]
                self._add(Node("other", name, [inlet for inlet in inlets if inlet.path != (0,)]))
            whole = self._add(Node(kind, name, inputs, call=call, is_layer=True))

        def mark(path: Path, y: Any) -> Any:
            if not is_float_tensor(y):
                return y
            outlet = Node("outlet", name, [whole or self._producer(y)], [], call, path, (*y.shape,))
            y = self._mark(y, outlet)
            if is_model:
                self._add(Node("output", name, [outlet]))
            return y

        is_model = len(self._open) == 1
        output = map_leaves(output, mark, _ALL_CONTAINERS if is_model else (tuple,))
        self._open.pop()
        return output


def _places(stacks: list[dict[object, Any]]) -> list[CallSite]:
    """Each call's way from the innermost frame that makes them all. What calls that may change."""
    common = next((token for token in stacks[0] if all(token in each for each in stacks)), None)
    depths = (len(each) if common is None else [*each].index(common) + 1 for each in stacks)
    return [tuple(each.values())[:depth] for each, depth in zip(stacks, depths)]


def trace(layers: dict[str, nn.Layer], args: Any, kwargs: Any) -> Trace:
    return record(Recorder(layers), args, kwargs)


def record(recorder: Recorder, args: Any, kwargs: Any) -> Trace:
    """Run the model, ``layers[""]``, once in float and in eval mode, and leave it as it was."""
    layers, model = recorder.layers, recorder.layers[""]
    with (
        temporary_eval(model),
        disabled(model),
        eager(),
        paddle.enable_grad(),
        without_saved_tensors(),
    ):
        for name, layer in layers.items():
            add_hook(layer, functools.partial(recorder.enter, name), pre=True, first=False)
            add_hook(layer, recorder.leave, pre=False, first=True)
            if isinstance(layer, nn.Embedding) and not hasattr(layer, "attend"):
                set_own(layer, attend=functools.partial(attend_in_float, layer))
        try:
            return recorder.run(args, kwargs)
        except Exception as error:
            add_context(
                error,
                f"This came from running {type(model).__name__} in eval mode on example_inputs "
                f"of shapes {shapes_of(args, kwargs)}. Pass what its forward takes: a tensor, "
                "a tuple of arguments or a dict of keyword arguments. "
                "The model is unchanged.",
            )
            raise
