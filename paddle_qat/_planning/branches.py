"""Finding re-parameterised blocks: sums of parallel convolutions, which are one convolution."""

from __future__ import annotations

from collections import Counter
from typing import Any, NamedTuple

from paddle import nn

from .._paddle.layers import (
    conv_settings,
    has_own_forward,
    ignores_statistics,
    inner_activation,
    is_channel_last,
    is_stock_batch_norm,
    zero_padding,
)
from ..wrappers._base import Wrapper
from ..wrappers._merged import Branch, MergedConv2D
from .graph import PORTS, Node, Trace


class _Sum(NamedTuple):
    source: Node
    """The tensor that every branch reads."""
    branches: list[Branch]
    nodes: list[Node]


def merge_branches(flow: Trace, layers: dict[str, nn.Layer]) -> None:
    """Put a layer in the place of each such block in the graph."""
    finder, sums = _Finder(flow, layers), {}
    for node in flow.nodes:
        if node.op == "add" and node.label and (found := finder.sum_at(node)):
            sums[node] = found
    gone: set[Node] = set()
    made: dict[Node, list[Node]] = {}
    ordinals: Counter[str] = Counter()
    for node, found in reversed(sums.items()):
        is_container = isinstance(layers[node.layer], (nn.Sequential, nn.LayerList, nn.LayerDict))
        if node in gone or is_container or (proxy := _merged_proxy(found.branches)) is None:
            continue
        gone.update(found.nodes)
        label = f"merged_{ordinals[node.layer]}"
        ordinals[node.layer] += 1
        made[node] = _replace(flow, node, found, label, proxy)
    flow.nodes = [new for n in flow.nodes for new in made.get(n, [] if n in gone else [n])]
    for node in flow.nodes:
        node.consumers = []
    for node in flow.nodes:
        node.inputs = [made[x][-1] if x in made else x for x in node.inputs]
        for operand in filter(None, node.inputs):
            operand.consumers.append(node)


def _replace(flow: Trace, last: Node, found: _Sum, label: str, proxy: MergedConv2D) -> list[Node]:
    traced_ops = flow.traced_ops[last.layer, 0]
    traced_ops[:] = [s._replace(label=label) if s.label == last.label else s for s in traced_ops]
    name = last.port._replace(op=label).name
    flow.proxies[name], flow.calls[name] = proxy, 1
    flow.merged[name] = [node.layer for node in found.nodes if node.kind == "weighted"]
    inlet = Node("inlet", name, [found.source], path=(0,), shape=found.source.shape)
    layer = Node("weighted", name, [inlet], is_layer=True)
    return [inlet, layer, Node("outlet", name, [layer], shape=last.shape)]


def _is_transparent(node: Node) -> bool:
    return node.kind in PORTS or (node.kind == "keep" and bool(node.label))


class _Finder:
    def __init__(self, flow: Trace, layers: dict[str, nn.Layer]) -> None:
        self._calls, self._layers = flow.calls, layers
        self._sums: dict[Node, _Sum | None] = {}

    def sum_at(self, node: Node) -> _Sum | None:
        if node not in self._sums:
            is_once = node.layer in self._layers and self._calls[node.layer] == 1
            self._sums[node] = self._examine(node) if is_once else None
        return self._sums[node]

    def _operand(self, node: Node | None) -> _Sum | None:
        """The branches behind an operand, if nothing else reads it."""
        passed = []
        while node is not None and len(node.consumers) == 1 and _is_transparent(node):
            passed.append(node)
            node = node.inputs[0]
        if node is None or len(node.consumers) != 1:
            return None
        # Sums are examined in the graph's order, so this never recurses along a residual stream.
        found = self._sums.get(node) if node.op == "add" else self.sum_at(node)
        return found and found._replace(nodes=[*found.nodes, *passed])

    def _examine(self, node: Node) -> _Sum | None:
        layer = self._layers[node.layer]
        if node.kind == "weighted" and node.inputs and _geometry(layer):
            return _Sum(_source(node), [Branch(layer, None, ())], [node])
        if node.kind == "batch_norm" and node.inputs and _is_foldable(layer):
            inner = self._operand(node.inputs[0])
            if inner and len(inner.branches) == 1 and inner.branches[0][1:] == (None, ()):
                branch = inner.branches[0]._replace(norm=layer)
                return _Sum(inner.source, [branch], [*inner.nodes, node])
            return _Sum(_source(node), [Branch(None, layer, ())], [node])
        term = node.term
        if term and term.op == "multiply" and term.is_stored and term.axis in (None, 1):
            inner = self._operand(node.inputs[term.index])
            if inner is None:
                return None
            scaled = [b._replace(gains=(*b.gains, term.constant)) for b in inner.branches]
            return _Sum(inner.source, scaled, [*inner.nodes, node])
        if node.op != "add" or len(node.inputs) != 2:
            return None
        left, right = map(self._operand, node.inputs)
        if left is None or right is None or left.source is not right.source:
            return None
        return _Sum(left.source, left.branches + right.branches, [*left.nodes, *right.nodes, node])


def _source(layer: Node) -> Node:
    node = layer.inputs[0]
    while node is not None and node.kind == "inlet" and node.inputs[0] and node.layer:
        node = node.inputs[0]
    assert node is not None
    return node


def _is_foldable(norm: nn.Layer) -> bool:
    is_plain = is_stock_batch_norm(norm) and not inner_activation(norm)
    return is_plain and not (ignores_statistics(norm) or is_channel_last(norm))


def _geometry(conv: nn.Layer) -> Any:
    """What the convolutions of a block must share. The last part is the margin beyond centred."""
    if (
        not isinstance(conv, nn.Conv2D)
        or isinstance(conv, Wrapper)
        or has_own_forward(conv, nn.Conv2D)
    ):
        return None
    inputs, outputs, groups, sizes, stride, dilation, channel_dim = conv_settings(conv)
    padding = zero_padding(conv)
    if padding is None or channel_dim != 1 or "weight" not in conv._parameters:
        return None
    if any(size % 2 == 0 or (size > 1 and gap > 1) for size, gap in zip(sizes, dilation)):
        return None
    margins = tuple(pad - size // 2 for pad, size in zip(padding, sizes))
    return inputs, outputs, groups, tuple(stride), margins


def _merged_proxy(branches: list[Branch]) -> MergedConv2D | None:
    convs = [branch.conv for branch in branches if branch.conv is not None]
    geometries = {_geometry(conv) for conv in convs}
    if len(geometries) != 1:
        return None
    inputs, outputs, groups, stride, margins = geometries.pop()
    if len(convs) < len(branches) and (inputs, stride, margins) != (outputs, (1, 1), (0, 0)):
        return None
    sizes = [max(conv_settings(conv).kernel_size[axis] for conv in convs) for axis in (0, 1)]
    padding = [size // 2 + margin for size, margin in zip(sizes, margins)]
    zeros = nn.initializer.Constant(0.0)
    proxy = MergedConv2D(
        inputs,
        outputs,
        sizes,
        list(stride),
        padding,
        groups=groups,
        weight_attr=zeros,
        bias_attr=False,
    )
    proxy.skip_quant = any(getattr(conv, "skip_quant", False) is True for conv in convs)
    return proxy.merge(branches)
