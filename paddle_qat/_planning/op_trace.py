"""A trace that also catches functional ops as they are called, so that they can have sites."""

from __future__ import annotations

import numbers
from collections import Counter, defaultdict
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

from .._config.ops import OPS
from .._paddle.interception import (
    OpCall,
    compute,
    handled_by,
    intercepting,
    locate,
    look_for_aliases,
)
from .._paddle.structure import as_array, is_float_tensor, map_leaves
from .._runtime.affine import AffineOp
from ..wrappers._attention import is_stock_attention
from ..wrappers._embedding import attend_in_float, is_product_with
from ..wrappers._functional import functional_op
from ..wrappers._interceptor import can_intercept
from ..wrappers._proxies import proxy_for
from .branches import merge_branches
from .graph import Node, Trace, TracedOp
from .plan import Port
from .trace import Recorder, record

_ARITHMETIC = ("add", "subtract", "multiply", "divide", "scale")


def trace_with_ops(layers: dict[str, nn.Layer], args: Any, kwargs: Any, places_ops: bool) -> Trace:
    """Unless it ``places_ops``, only the products with an Embedding's table count."""
    look_for_aliases()
    flow = record(_OpRecorder(layers), args, kwargs)
    if not places_ops:
        flow.proxies = {}
        flow.nodes = [node for node in flow.nodes if node.label or node.layer in layers]
        return flow
    computed = [node for node in flow.nodes if node.term and not node.term.is_stored]
    if computed:
        _drop_terms_of_the_data(computed, layers, args, kwargs)
    merge_branches(flow, layers)
    return flow


def _drop_terms_of_the_data(
    nodes: list[Node], layers: dict[str, nn.Layer], args: Any, kwargs: Any
) -> None:
    """A mask or a detached statistic looks like a constant, until the inputs are other ones."""
    random = np.random.default_rng(0)

    def shaken(_: Any, x: Any) -> Any:
        if not is_float_tensor(x):
            return x
        return x * 0.5 + paddle.to_tensor(random.standard_normal(x.shape), x.dtype, x.place)

    try:
        again = record(_OpRecorder(layers), *map_leaves((args, kwargs), shaken)).nodes
    except Exception:  # The model needs real inputs, so nothing is known to be constant.
        again = []
    terms = {node.port: node.term for node in again}
    for node in nodes:
        pair = node.term, terms.get(node.port)
        values = [as_array(term.constant) for term in pair if term and not term.is_stored]
        if len(values) < 2 or not np.array_equal(values[0], values[1]):
            node.term = None


class _OpRecorder(Recorder):
    def __init__(self, layers: dict[str, nn.Layer]) -> None:
        super().__init__(layers)
        self._proxies: dict[str, nn.Layer] = {}
        self._heads: dict[Port, str] = {}
        self._attending: set[str] = set()
        self._tables = {k: x.weight for k, x in layers.items() if isinstance(x, nn.Embedding)}
        self._traced_ops: dict[tuple[str, int], list[TracedOp]] = defaultdict(list)
        self._ordinals: Counter[tuple[str, int, str]] = Counter()
        self._hosts = {name for name, layer in layers.items() if self._looks_into(layer)}
        self._parameters = {
            id(parameter): (layer, key)
            for layer in reversed(layers.values())
            for key, parameter in layer._parameters.items()
        }
        self._stored = {
            id(value)
            for layer in layers.values()
            for values in (layer._parameters, layer._buffers, vars(layer))
            for value in values.values()
        }

    def _looks_into(self, layer: nn.Layer) -> bool:
        # Attention has its own way to sites, and may get another ``forward`` for them.
        return can_intercept(layer) and not (self.opaque_kind(layer) or is_stock_attention(layer))

    def opaque_kind(self, layer: nn.Layer) -> str | None:
        is_open = functional_op(layer) and can_intercept(layer)
        return None if is_open else super().opaque_kind(layer)

    def run(self, args: Any, kwargs: Any) -> Trace:
        flow = intercepting(self, super().run, args, kwargs)
        flow.traced_ops, flow.proxies = dict(self._traced_ops), self._proxies
        flow.heads, flow.tied_tables = self._heads, self._attending
        return flow

    def recomputed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return function

    def handle(self, call: OpCall, caller: FrameType) -> Any:
        if not self._open:
            return None
        (name, index, _), (place, boundary) = self._open[-1], locate(caller)
        if name not in self._hosts or boundary.f_locals.get("self") is not self.layers[name]:
            return None
        inputs = [self._operand(x, name) for x in call.operands]
        label, y = "", None
        if any(inputs):
            proxy = self._proxy(call, inputs)
            op = "linear" if proxy is not None and call.op == "matmul" else call.op
            label = f"{op}_{self._ordinals[name, index, op]}"
            self._ordinals[name, index, op] += 1
            if proxy is not None:
                y = self._call_proxy(Port(name, index, (), label).name, proxy, call.operands[0])
            else:
                y = self._add_op(call, Node(OPS[op].kind, name, inputs, [], index, label=label))
            if proxy is None and call.op == "matmul" and inputs[1] is None:
                self._note_head(call, Port(name, index, (), label), caller)
        self._traced_ops[name, index].append(TracedOp(call.op, call.rank, place, label))
        return y

    def _note_head(self, call: OpCall, port: Port, caller: FrameType) -> None:
        table = next((k for k, x in self._tables.items() if is_product_with(x, call)), None)
        if table is not None:
            self._attending.add(table)
            if caller.f_code is not attend_in_float.__code__:
                self._heads[port] = table

    def _operand(self, x: Any, inside: str) -> Node | None:
        return self._walk(x.grad_fn, inside) if is_float_tensor(x) and x.grad_fn else None

    def _add_op(self, call: OpCall, node: Node) -> Tensor:
        node.op, node.window, node.term = call.op, _window(call), self._term(call, node.inputs)
        if call.op == "mean" and _is_spatial_mean(call):
            node.op = "avg_pool"
        if _changes_nothing(call, node):
            node.kind, node.term = "keep", None
            node.inputs = [operand for operand in node.inputs if operand]
        with paddle.enable_grad():
            y = compute(call, lambda operands: self._mark(call.run(operands), node))
        node.shape = tuple(y.shape)
        self.alive.append(y.grad_fn)
        self._by_address[y.grad_fn.node_ptr()] = node
        return y

    def _term(self, call: OpCall, inputs: list[Node | None]) -> AffineOp | None:
        if call.op not in _ARITHMETIC or call.in_place or all(inputs):
            return None
        index = 0 if inputs[0] else 1
        x, constant = call.operands[index], call.operands[1 - index]
        if index and call.op in ("divide", "scale"):
            return None
        if isinstance(constant, numbers.Real):
            return AffineOp(call, index, None, True)
        if not is_float_tensor(constant) or constant.ndim > x.ndim:
            return None
        axes = [x.ndim - constant.ndim + i for i, size in enumerate(constant.shape) if size != 1]
        if len(axes) > 1 or (axes and x.shape[axes[0]] != constant.size):
            return None
        return AffineOp(call, index, axes[0] if axes else None, id(constant) in self._stored)

    def _proxy(self, call: OpCall, inputs: list[Node | None]) -> nn.Layer | None:
        if call.op not in ("conv2d", "matmul") or id(call.operands[1]) not in self._parameters:
            return None
        host = self.layers[self._open[-1][0]]
        if isinstance(host, (nn.Sequential, nn.LayerList, nn.LayerDict)):
            return None  # It would run a new sublayer as a stage.
        return proxy_for(call, *self._parameters[id(call.operands[1])])

    def _call_proxy(self, name: str, proxy: nn.Layer, x: Tensor) -> Tensor:
        proxy = self._proxies.setdefault(name, proxy)
        with handled_by(None):
            args, _ = self.enter(name, proxy, (x,), {})
            return self.leave(proxy, args, proxy(*args))


def _window(call: OpCall) -> tuple[float, float] | None:
    if call.op != "hardsigmoid":
        return OPS[call.op].flat_outside
    slope, offset = call.attributes[:2]
    return (-offset / slope, (1 - offset) / slope) if slope > 0 and 0 < offset < 1 else None


def _is_spatial_mean(call: OpCall) -> bool:
    axes = call.attributes[0] if call.attributes else None
    is_listed = isinstance(axes, (list, tuple)) and all(isinstance(axis, int) for axis in axes)
    return call.rank == 4 and is_listed and sorted(axis % 4 for axis in axes or ()) == [2, 3]


def _changes_nothing(call: OpCall, node: Node) -> bool:
    """As the ``0 +`` that ``sum`` starts with, or a concat of one tensor."""
    if node.term is None or not isinstance(node.term.constant, numbers.Real):
        return call.op == "concat" and len(call.operands) == 1
    if node.term.index and call.op == "subtract":
        return False
    neutral = 0 if call.op in ("add", "subtract") else 1
    return node.term.constant == neutral and not node.term.bias
