"""Grouping a traced graph into a target's kernels, and choosing which of them run on integers."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field

from paddle import nn

from .._config.targets import Target
from .._paddle.layers import inner_activation
from .._runtime.affine import AffineOp
from ..wrappers._catalog import wrapper_for
from ..wrappers._dense import ConvolutionWrapper, has_zero_padding
from ..wrappers._functional import functional_op
from .graph import PASSES_GRID, Node, Trace, Use
from .plan import Plan
from .scope import Scope

TOO_SHORT = "converting to integers and back would cost more than it gains"


@dataclass(eq=False)
class FusionGroup:
    """Nodes that the runtime computes in one go, and so rounds once."""

    nodes: list[Node]
    after: list[Node] = field(default_factory=list)
    """Those of the nodes that are a layer's folded scales and shifts."""
    before: FusionGroup | None = None
    """The scales and shifts in front of a layer, which are folded into it too."""
    is_folded: bool = False
    """Whether it is such a chain in front of layers."""
    accumulates: Node | None = None
    """Of a residual sum, the operand that its convolution never rounds."""
    depth: int = 0
    """The most layers on a way from the model's input to its result."""
    is_integer: bool = False
    why_float: str | None = None

    @property
    def head(self) -> Node:
        return self.nodes[0]

    @property
    def tail(self) -> Node:
        return self.nodes[-1]

    @property
    def is_layer(self) -> bool:
        return self.head.kind == "weighted"

    @property
    def is_chain(self) -> bool:
        return all(node.term for node in self.nodes)

    @property
    def terms(self) -> list[AffineOp]:
        return [node.term for node in self.nodes if node.term]

    @property
    def reader(self) -> Node:
        """The node that takes its operands."""
        return (self.before or self).head

    def operands(self) -> list[tuple[int, Node]]:
        found = [(index, x.origin) for index, x in enumerate(self.reader.inputs) if x is not None]
        return [(index, source) for index, source in found if source is not self.accumulates]


class FusionGroups:
    def __init__(self, trace: Trace, scope: Scope, plan: Plan, target: Target) -> None:
        self._scope, self._plan, self._target = scope, plan, target
        self._wrapped = set(plan.weighted)
        self.uses = functools.cache(lambda node: list(node.uses()))
        self.of: dict[Node, FusionGroup] = {}
        self.all: list[FusionGroup] = []
        for node in trace.nodes:
            if node.kind not in PASSES_GRID and node not in self.of:
                self._add(self._grow(node))
        for kernel in reversed(self.all):
            self._drop_dead_end(kernel)
        for stretch in self._stretches():
            self._drop_if_too_short(stretch)

    def readers(self, tensor: Node) -> list[FusionGroup]:
        """The kernels that read a tensor, once for each operand."""
        found = []
        for use in self.uses(tensor):
            kernel = self.of[use.node]
            found += self.readers(kernel.tail) if kernel.is_folded else [kernel]
        return found

    def is_integer(self, tensor: Node) -> bool:
        return tensor in self.of and self.of[tensor].is_integer

    def can_return_float(self, kernel: FusionGroup) -> bool:
        kind = kernel.head.kind
        if kernel.is_layer:
            kind = "matmul" if isinstance(self._layer(kernel.head), nn.Linear) else "convolution"
        return kind in self._target.float_results

    def inner_activation(self, kernel: FusionGroup) -> str | None:
        """One inside a folded BatchNorm that the layer's integer kernel cannot take in."""
        if not (kernel.is_layer and kernel.is_integer) or self.can_return_float(kernel):
            return None
        norms = (self._layer(node) for node in kernel.nodes if node.kind == "batch_norm")
        name = inner_activation(next(norms, None))
        return None if name in self._target.fused_ops else name

    def _layer(self, node: Node) -> nn.Layer:
        return self._scope.layers[node.layer]

    def _is_wanted(self, node: Node) -> bool:
        scope = self._scope
        is_asked = scope.settings(node.name).activation_bits is not None
        return is_asked and scope.skip_reason(node.name) is None

    def _is_integer_layer(self, node: Node) -> bool:
        if node.kind != "weighted" or node.layer not in self._wrapped or not self._is_wanted(node):
            return False
        has_integer_weight = self._scope.settings(node.layer).weight_bits is not None
        return has_integer_weight and isinstance(self._layer(node), self._target.integer_layers)

    def _next(self, node: Node, direct: bool = True) -> Node | None:
        """The one op that reads ``node``, if it can have sites."""
        uses = self.uses(node)
        if len(uses) != 1 or (direct and not uses[0].is_direct):
            return None
        return uses[0].node if uses[0].node.label and self._is_wanted(uses[0].node) else None

    def _grow(self, head: Node) -> FusionGroup:
        kernel = FusionGroup([head])
        if self._is_integer_layer(head):
            kernel.is_integer = True
            self._fold_behind(kernel)
        elif head.label and self._is_wanted(head):
            while kernel.tail.term and (node := self._next(kernel.tail)) and node.term:
                kernel.nodes.append(node)
            if kernel.is_chain and self._folds_forward(kernel):
                kernel.is_folded = True
                return kernel
            kernel.why_float = self._obstacle(kernel)
            kernel.is_integer = kernel.why_float is None
        while kernel.is_integer and (node := self._next(kernel.tail, direct=False)):
            if node.op not in self._target.fused_ops:
                break
            kernel.nodes.append(node)
        return kernel

    def _add(self, kernel: FusionGroup) -> None:
        if kernel.is_layer and kernel.head.inputs:
            source = self.of.get(kernel.operands()[0][1])
            kernel.before = source if source and source.is_folded else None
        makers = (self.of.get(x.origin) for x in kernel.head.inputs if x is not None)
        kernel.depth = max((maker.depth for maker in makers if maker), default=0) + kernel.is_layer
        self.all.append(kernel)
        self.of.update(dict.fromkeys(kernel.nodes, kernel))

    def _fold_behind(self, kernel: FusionGroup) -> None:
        head = kernel.head
        if head.layer in self._plan.folds:
            kernel.nodes.append(self.uses(head)[0].node)
            if inner_activation(self._layer(kernel.tail)):
                return
        while (node := self._next(kernel.tail)) and self._fits(node, head):
            kernel.nodes.append(node)
            kernel.after.append(node)

    def _fits(self, node: Node, layer_node: Node) -> bool:
        """Whether ``node`` scales or shifts by a scalar, or along the layer's channels."""
        layer = self._layer(layer_node)
        wrapper = wrapper_for(layer)
        if node.term is None or wrapper is None or not wrapper._computes_as_stock(layer):
            return False
        axis = wrapper._channels(layer, "input", ())[0] % len(node.shape)
        return node.term.axis in (None, axis)

    def _folds_forward(self, chain: FusionGroup) -> bool:
        uses = self.uses(chain.tail)
        return bool(uses) and all(self._takes_chain(use, chain) for use in uses)

    def _takes_chain(self, use: Use, chain: FusionGroup) -> bool:
        node, terms, source = use.node, chain.terms, chain.operands()[0][1]
        if not (use.is_direct and self._is_integer_layer(node)):
            return False
        if not all(self._fits(member, node) for member in chain.nodes):
            return False
        layer, is_scalar = self._layer(node), all(term.axis is None for term in terms)
        is_convolution = issubclass(wrapper_for(layer) or object, ConvolutionWrapper)
        # On float data a chain may be what brings features of all sizes into one range.
        if not self.is_integer(source) and not (is_scalar and is_convolution):
            return False
        if any(term.scales_channels for term in terms) and self._plan.calls[node.layer] > 1:
            return False  # The calls would need different weights.
        if not (is_convolution and has_zero_padding(layer) and any(t.shifts for t in terms)):
            return True
        if not self._target.rounds_outputs:  # The convolution in front takes the chain in.
            return False
        # The padding becomes a level of the input's grid, whose range must then be the chain's own.
        settings = (self._scope.settings(*names) for names in ([node.name], [source.name]))
        is_plugged_in = any(each.act_quantize_layer is not None for each in settings)
        is_own = len(self.uses(source)) == 1 or not self.is_integer(source)
        return is_scalar and is_own and not is_plugged_in and all(t.is_stored for t in terms)

    def is_forced(self, kernel: FusionGroup) -> bool:
        """Whether the user has asked for this very op."""
        node = kernel.head
        return bool(functional_op(self._layer(node))) or self._scope.is_singled_out(node.name)

    def _obstacle(self, kernel: FusionGroup) -> str | None:
        node, target = kernel.head, self._target
        op = "scale" if kernel.is_chain or node.op in target.fused_ops else node.op
        if op not in (*target.integer_ops, *dict(target.gates)):
            return f"{target.name} has no integer kernel for it"
        if any(term.axis is not None for term in kernel.terms):
            return "it is a scale or shift for each channel, and no layer beside it can take it in"
        if node.op == "add" and target.adds_residuals:
            kernel.accumulates = self._unrounded_operand(node)
            if kernel.accumulates is None:
                return f"{target.name} adds on integers only inside a convolution"
            return None
        if self.is_forced(kernel):
            return None
        if node.kind in ("add", "multiply", "matmul") and None in node.inputs and not kernel.terms:
            return "one operand is a constant or a mask"
        sources = [source for _, source in kernel.operands()]
        if node.kind == "matmul" and any(source.kind == "softmax" for source in sources):
            return "8 bits are too few for probabilities; a Rule that names the op overrides this"
        return None if any(map(self.is_integer, sources)) else "its operands are float"

    def _unrounded_operand(self, add: Node) -> Node | None:
        """The deepest of the operands that a convolution makes for this sum alone."""
        operands = [x for x in add.inputs if x is not None and x.shape == add.shape]
        found = []
        for source in (x.origin for x in operands if len(operands) == 2):
            maker, uses = self.of.get(source), self.uses(source)
            if maker and maker.is_layer and maker.is_integer and len(uses) == 1:
                is_bare = source.op not in self._target.fused_ops and uses[0].is_direct
                if is_bare and not isinstance(self._layer(maker.head), nn.Linear):
                    found.append(maker)
        return max(found, key=lambda kernel: kernel.depth).tail if found else None

    def _is_optional(self, kernel: FusionGroup) -> bool:
        is_layers = kernel.is_layer or kernel.accumulates is not None
        return kernel.is_integer and not is_layers and not self.is_forced(kernel)

    def _drop_dead_end(self, kernel: FusionGroup) -> None:
        if not self._is_optional(kernel) or self.can_return_float(kernel):
            return
        if not any(reader.is_integer for reader in self.readers(kernel.tail)):
            kernel.is_integer, kernel.why_float = False, "only float ops read its result"

    def _stretches(self) -> Iterator[list[FusionGroup]]:
        """The connected groups of integer ops between layers."""
        remaining = dict.fromkeys(filter(self._is_optional, self.all))
        while remaining:
            stretch = [remaining.popitem()[0]]
            for kernel in stretch:
                sources = (self.of.get(source) for _, source in kernel.operands())
                for neighbour in (*sources, *self.readers(kernel.tail)):
                    if neighbour is not None and neighbour in remaining:
                        del remaining[neighbour]
                        stretch.append(neighbour)
            yield stretch

    def _drop_if_too_short(self, stretch: list[FusionGroup]) -> None:
        """Tensors are counted and not measured, so that the example's size changes nothing."""
        tensors = {source for kernel in stretch for _, source in kernel.operands()}
        tensors |= {kernel.tail for kernel in stretch}
        on_integers = sum(map(self._is_converted, tensors))
        for kernel in stretch:
            kernel.is_integer = False
        gain = sum(kernel.head.kind == "matmul" for kernel in stretch)
        is_worth_it = on_integers <= sum(map(self._is_converted, tensors)) + gain
        for kernel in stretch:
            kernel.is_integer, kernel.why_float = is_worth_it, None if is_worth_it else TOO_SHORT

    def _is_converted(self, tensor: Node) -> bool:
        wanted = {reader.is_integer for reader in self.readers(tensor)}
        if not self.is_integer(tensor):
            return True in wanted
        return False in wanted and (True in wanted or not self.can_return_float(self.of[tensor]))
