"""Placement by cost: which regions of a model are faster in float, conversions counted.

A region is a set of tensors that integer ops link between layers, and it is rounded as a whole or
not at all. A convolution runs on integers if the regions on both its sides are rounded. The
fastest choice for all regions together is a minimum cut.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator

from paddle import nn

from .._config.costs import Costs, Pair, Product
from .._config.settings import Settings
from .._config.targets import Target
from .._paddle.layers import conv_settings
from .disjoint_sets import DisjointSets
from .fusion import FusionGroup, FusionGroups
from .graph import PORTS, Node
from .plan import PlannedSite
from .scope import Scope

_INTEGERS, _FLOAT = -1, -2
"""The two ends of the cut. Regions count from 0."""
_FIX_WIDTHS = ("concat", "split", "rearrange", "slice")


class Regions:
    def __init__(self, kernels: FusionGroups, scope: Scope, target: Target) -> None:
        assert target.costs is not None
        self._kernels, self._scope, self._gates = kernels, scope, dict(target.gates)
        self._costs: Costs = target.costs
        self._numbers: dict[FusionGroup | Node, int] = {}
        self._sets = DisjointSets()
        self._integer = [kernel for kernel in kernels.all if kernel.is_integer]
        for kernel in (kernel for kernel in self._integer if not kernel.is_layer):
            for _, source in kernel.operands():
                self._sets.join(self._of(source), self._of(kernel.tail))
        inputs = (x.head.known_shape for x in kernels.all if x.head.kind == "input")
        self._batch = next((shape[0] for shape in inputs if len(shape) > 1), 0) or 1
        self._rigid = {self._of(x.tail) for x in self._integer if self._has_fixed_width(x.tail)}
        """Those whose channels export cannot pad."""
        self._edges: dict[tuple[int, int], float] = defaultdict(float)
        """The time that it costs if the first is rounded and the second is not."""
        self._served: set[int] = set()
        """Those that some fast integer kernel needs."""

    def decide(self, sites: list[tuple[PlannedSite, Node]]) -> None:
        """Each site comes with a tensor of its region."""
        chosen = {self._of(x) for site, x in sites if _is_chosen(site.settings, site.rule)}
        for kernel in self._integer:
            if self._is_chosen(kernel):
                chosen.update(self._of(x) for x in (kernel.tail, *dict(kernel.operands()).values()))
            (self._add_layer if kernel.is_layer else self._add_op)(kernel)
        for kernel in self._kernels.all:
            self._add_conversions(kernel)
        in_float = self._cut(chosen)
        for site, tensor in sites:
            region = self._of(tensor)
            site.float_is_faster = region in in_float or region not in self._served
            site.overrides_cost = region in chosen

    def _of(self, tensor: Node) -> int:
        maker = self._kernels.of.get(tensor, tensor)
        return self._sets.find(self._numbers.setdefault(maker, len(self._numbers)))

    def _has_fixed_width(self, tensor: Node) -> bool:
        is_read_in_float = not all(x.is_integer for x in self._kernels.readers(tensor))
        return is_read_in_float or any(reader.op in _FIX_WIDTHS for reader in _readers(tensor))

    def _is_chosen(self, kernel: FusionGroup) -> bool:
        name, scope = kernel.head.name, self._scope
        is_asked = _is_chosen(scope.settings(name), scope.deciding_rule("input", name))
        return is_asked or (not kernel.is_layer and self._kernels.is_forced(kernel))

    def _size(self, node: Node | None) -> float:
        """For one example."""
        return math.prod(node.known_shape) / self._batch if node and node.known_shape else 0

    def _charge(self, region: int, time: Pair) -> None:
        """Only the difference counts, and an edge cannot be negative."""
        self._edges[region, _FLOAT] += time.on_integers - min(time)
        self._edges[_INTEGERS, region] += time.in_float - min(time)

    def _conversion(self, per_value: float, size: float) -> float:
        return self._costs.per_conversion + per_value * size

    def _quantizing(self, tensor: Node, relayouts: int) -> float:
        """A max-pool behind a float op runs in float: before the rounding, if it alone reads."""
        costs, size, readers = self._costs, self._size(tensor), list(_readers(tensor))
        per_value = costs.quantize + relayouts * costs.relayout
        pools = [reader for reader in readers if reader.op == "max_pool"]
        if pools and pools == readers:
            read = (use.node.inputs[use.operand] for use in self._kernels.uses(tensor))
            size = min(size, sum(map(self._size, read))) or size
        elif pools:
            per_value += len(pools) * (costs.dequantize + costs.quantize + 2 * costs.relayout)
        return self._conversion(per_value, size)

    def _add_layer(self, kernel: FusionGroup) -> None:
        costs, head = self._costs, kernel.head
        if not kernel.operands():  # Its input is a constant.
            self._served.add(self._of(kernel.tail))
            return
        before, after = self._of(kernel.operands()[0][1]), self._of(kernel.tail)
        shape = _product_of(self._scope.layers[head.layer])
        each = costs.product(shape, self._rigid.isdisjoint((before, after)))
        positions = self._size(head) / shape.outputs
        in_float, on_integers = (
            positions * time + shape.weights * read for time, read in zip(each, costs.per_weight)
        )
        entering = self._quantizing(kernel.tail, 1)
        leaving = self._conversion(costs.dequantize + costs.relayout, self._size(head.inputs[0]))
        self._served.add(after)
        if self._kernels.inner_activation(kernel):
            there_and_back = costs.dequantize + costs.quantize
            self._charge(after, Pair(0, self._conversion(there_and_back, self._size(head))))
        if self._kernels.can_return_float(kernel):
            self._served.add(before)
            self._charge(before, Pair(in_float, on_integers))
            self._edges[after, before] += entering
            return
        if shape.inputs == 1:  # Export runs it in float in any case.
            self._charge(before, Pair(0, leaving))
            self._charge(after, Pair(0, entering))
            return
        self._served.add(before)
        # With one side rounded, it is a float kernel and a conversion. A cut cannot take an integer
        # kernel that is slower than both of those, so the conversions are then overstated.
        extra = on_integers - in_float
        excess = max(extra - entering - leaving, 0) / 2
        self._charge(after, Pair(0, entering + excess))
        self._charge(before, Pair(entering + excess, extra))
        self._edges[before, after] += entering + leaving + 2 * excess - extra

    def _add_op(self, kernel: FusionGroup) -> None:
        costs, head, region = self._costs, kernel.head, self._of(kernel.tail)
        size, shape = max(map(self._size, (head, *head.inputs))), head.known_shape
        if head.kind == "matmul":
            left = head.inputs[0].known_shape if head.inputs[0] else ()
            product = Product(*((x or (1,))[-1] or 1 for x in (left, shape)))
            rows = self._size(head) / product.outputs
            self._charge(region, Pair(*(rows * time for time in costs.product(product))))
            self._served.add(region)
            return
        each = costs.per_value.get("scale" if kernel.is_chain else head.op, Pair(0, 0))
        in_float, on_integers = (size * time for time in each)
        channels = max(shape[1], 1) if len(shape) > 2 else 0
        if head.op in self._gates and channels:  # Most gates have gains to undo.
            rescaling = Product(channels, channels, 1, channels)
            padded = region not in self._rigid
            on_integers += size / channels * costs.product(rescaling, padded).on_integers
        makers = (self._kernels.of.get(source) for _, source in kernel.operands())
        if head.op == "hardswish" and not any(maker and maker.is_layer for maker in makers):
            in_float += size * costs.unfused
        if head.op == "concat" and channels:
            on_integers += size / channels * len(head.inputs) * costs.per_piece
        self._charge(region, Pair(in_float, on_integers))

    def _add_conversions(self, kernel: FusionGroup) -> None:
        """Those beside ops that are float in any case."""
        if kernel.is_folded:
            return
        tail, readers = kernel.tail, self._kernels.readers(kernel.tail)
        wanted = {reader.is_integer for reader in readers}
        if not kernel.is_integer and True in wanted:
            is_picture = tail.kind == "input" and len(tail.known_shape) > 2  # It is padded too.
            self._charge(self._of(tail), Pair(0, self._quantizing(tail, 2 * is_picture)))
        is_rounded = True in wanted or not self._kernels.can_return_float(kernel)
        if kernel.is_integer and False in wanted and is_rounded:
            time = self._conversion(self._costs.dequantize, self._size(tail))
            self._charge(self._of(tail), Pair(0, time))

    def _cut(self, chosen: set[int]) -> set[int]:
        """The regions to leave float. Times are whole numbers, so the result is exact."""
        import networkx  # It takes a quarter of a second.

        graph = networkx.DiGraph()
        graph.add_nodes_from((_INTEGERS, _FLOAT))
        for (first, second), time in self._edges.items():
            if first != second and not (first == _INTEGERS and second in chosen):
                graph.add_edge(first, second, capacity=round(time))
        graph.add_edges_from((_INTEGERS, region) for region in sorted(chosen))  # Without a limit.
        least, (_, in_float) = networkx.minimum_cut(graph, _INTEGERS, _FLOAT)
        saving = graph.in_degree(_FLOAT, "capacity") - least
        return in_float if saving >= self._costs.least_saving else set()


def _is_chosen(settings: Settings, rule: str | None) -> bool:
    """Whether the user has asked for some rounding of activations."""
    has_plugin = settings.act_quantize_layer or settings.act_preprocess_layer
    return rule is not None or settings.activation_bits != 8 or has_plugin is not None


def _product_of(layer: nn.Layer) -> Product:
    if isinstance(layer, nn.Linear):
        return Product(*layer.weight.shape)
    conv = conv_settings(layer)
    return Product(conv.in_channels, conv.out_channels, math.prod(conv.kernel_size), conv.groups)


def _readers(node: Node) -> Iterator[Node]:
    for reader in node.consumers:
        yield from _readers(reader) if reader.kind in PORTS else [reader]
