"""Which sites must share their gains, which layers take those in, and what ops they add.

A layer can scale each of its output channels for nothing, and the next one can undo that. Between
them lie ReLUs, pools, sums, gates and concats, which pass a scaled channel on as it is.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np
from numpy import ndarray
from paddle import nn

from .._paddle.layers import inner_activation
from .._runtime.repairs import GainGroup, TiedChannels
from .._runtime.site import Site
from ..quantizers._paddle_quanter import PaddleQuanter
from ..wrappers._catalog import is_in_dataflow
from ..wrappers._dense import TransposeWrapper
from .disjoint_sets import DisjointSets
from .graph import PASSES_GRID, PORTS, Node
from .plan import Plan

_KEEP_GAINS = ("copy", "max_pool", "nearest", "relu", "leaky_relu", "avg_pool", "interpolate")
_COSTS = ("integer", "float", "layer")


class _Channels(NamedTuple):
    axis: int
    ids: ndarray
    shape: tuple[int, ...]


def takes_gains(layer: nn.Layer) -> bool:
    """Whether its integer weight can take in a factor for each input or output channel."""
    if not is_in_dataflow(layer) or isinstance(layer, TransposeWrapper) or not layer._is_stock():
        return False
    site = layer.weight_site
    is_plain = site is not None and site.info.shards is None and not layer._is_aqt_mode()
    # A Paddle quanter may keep the scales that it found for the weight without gains.
    is_plain = is_plain and not isinstance(site.quantizer, PaddleQuanter)
    return is_plain and len(layer._ports.calls) == 1


class GainTies:
    """One walk over the trace, which numbers each channel and follows it."""

    def __init__(
        self, plan: Plan, sites: list[Site], suitable: set[Site], layers: dict[str, nn.Layer]
    ) -> None:
        self._plan, self._sites, self._suitable, self._layers = plan, sites, suitable, layers
        self._folded = {port for chain in plan.chains for port in chain.ports}
        self._of: dict[Node, _Channels] = {}
        self._count = 0
        self._channels, self._groups = DisjointSets(), DisjointSets()
        self._costs: dict[str, list[int]] = defaultdict(list)
        """For each kind of added op, a channel of each tensor that needs one."""
        self._members: dict[Site, _Channels] = {}
        self._makers: dict[nn.Layer, _Channels] = {}

    def tie(self) -> None:
        on_tensor = defaultdict(list)
        for planned, site in zip(self._plan.sites, self._sites):
            on_tensor[planned.tensor].append(site)
        for node in self._plan.nodes:
            if (found := self._follow(node)) is not None:
                self._of[node] = found._replace(shape=node.known_shape or found.shape)
            for site in on_tensor[node]:
                self._join(site, node)
        self._assign()

    def _fresh(self, axis: int, size: int, shape: tuple[int, ...]) -> _Channels:
        ids, self._count = np.arange(self._count, self._count + size), self._count + size
        for each in ids[1:].tolist():
            self._groups.join(each, int(ids[0]))
        return _Channels(axis % len(shape), ids, shape)

    def _charge(self, kind: str, found: _Channels) -> None:
        is_convolution = found.axis == 1 and len(found.shape) > 2  # The integer op is one.
        kind = "float" if kind == "integer" and not is_convolution else kind
        self._costs[kind].append(int(found.ids[0]))

    def _join(self, site: Site, node: Node) -> None:
        found, axis, shape = self._of.get(node), site.info.channel_axis, node.known_shape
        if site.can_repair("log_gains"):
            axis = site.gain_axis
        if site not in self._suitable:
            if found is not None:
                self._charge("blocked", self._of.pop(node))
            return
        if found is None and axis is not None and -len(shape) <= axis < len(shape):
            found = self._of[node] = self._fresh(axis, shape[axis], shape)
            # The layer in front of a ReLU6 takes it in, unless a multiplication follows.
            self._charge("layer" if node.origin.kind == "relu" else "float", found)
        if found is None:
            return
        self._members[site] = found
        if site.can_repair("log_gains") and site.log_gains.shape != [len(found.ids)]:
            self._charge("blocked", found)

    def _follow(self, node: Node) -> _Channels | None:
        operands = [self._of.get(x) if x else None for x in node.inputs]
        if node.kind == "weighted":
            return self._through_layer(node, operands[0] if operands else None)
        result, passed = self._through_op(node, operands)
        is_gate = node.op == "hardsigmoid" and self._is_integer(node)
        for index, found in enumerate(operands):
            if found is not None and index not in passed:
                kind = "blocked" if self._needs_grid(node) else "float"
                self._charge("integer" if is_gate else kind, found)
        return result

    def _through_layer(self, node: Node, read: _Channels | None) -> _Channels | None:
        layer = self._layers[node.layer]
        takes = node.layer in self._plan.weighted and takes_gains(layer)
        if read is not None:
            index = self._plan.sources.get((node.layer, node.call))
            own = self._members.get(self._sites[index]) if index is not None else None
            axis = layer._channels(layer, "input", ())[0] % len(read.shape) if takes else None
            if index is None:
                self._charge("float", read)
            elif own is None or axis != read.axis or not np.array_equal(own.ids, read.ids):
                self._charge("blocked", read)
            elif layer._affines.moves_zero_point:
                self._charge("integer", read)
        if not (takes and (shape := node.known_shape)):
            return None
        axis, size = layer._channels(layer, "output", ())
        self._makers[layer] = self._fresh(axis, size, shape)
        return self._makers[layer]

    def _through_op(
        self, node: Node, operands: list[_Channels | None]
    ) -> tuple[_Channels | None, range]:
        """The result's channels, and which operands' gains it takes on."""
        known, shape = [x for x in operands if x is not None], node.known_shape
        if not known:
            return None, range(0)
        first, step = known[0], self._plan.steps.get(node.port._replace(path=()))
        if node.label and step is not None and step.gate:
            self._charge("integer", first)
            return first, range(1)
        if self._keeps_gains(node, first):
            return first, range(len(operands))
        if node.op == "reshape" and all(_is_flat(x, first) for x in (first.shape, shape)):
            return first._replace(axis=1), range(1)
        if node.kind == "multiply" and len(operands) == 2 and not node.term:
            sizes = [math.prod(x.shape) if x and x.shape == shape else 0 for x in operands]
            index = sizes.index(max(sizes))
            return (operands[index], range(index, index + 1)) if any(sizes) else (None, range(0))
        is_alike = len({(x.axis, len(x.shape)) for x in known}) == 1
        if len(known) < len(operands) or len(known) < 2 or not is_alike:
            return None, range(0)
        lengths = [len(x.ids) for x in known]
        is_sum = node.kind == "add" and len(set(lengths)) == 1
        is_joined = node.kind == "concat" and shape[first.axis :][:1] == (sum(lengths),)
        if not (is_sum or is_joined):
            return None, range(0)
        for other in known[1:]:
            self._groups.join(int(other.ids[0]), int(first.ids[0]))
            for pair in zip(other.ids.tolist(), first.ids.tolist()) if is_sum else ():
                self._channels.join(*pair)
        ids = first.ids if is_sum else np.concatenate([x.ids for x in known])
        return first._replace(ids=ids), range(len(operands))

    def _keeps_gains(self, node: Node, found: _Channels) -> bool:
        if node.kind == "batch_norm":
            is_folded = node.layer in self._plan.folds.values()
            return is_folded and inner_activation(self._layers[node.layer]) in (None, "relu")
        if node.term:
            return node.port in self._folded or not (node.term.shifts or node.term.axis is not None)
        size = (node.known_shape or found.shape)[found.axis :][:1]
        return node.kind in PORTS or (node.op in _KEEP_GAINS and size == (len(found.ids),))

    def _is_integer(self, node: Node) -> bool:
        step = self._plan.steps.get(node.port._replace(path=())) if node.label else None
        return step is not None and step.is_integer

    def _needs_grid(self, node: Node) -> bool:
        """Whether an integer kernel reads the node's operand, which a division would prevent."""
        readers = [use.node for use in node.uses()] if node.kind in PASSES_GRID else [node]
        return any(
            self._is_integer(x) or (x.layer, x.call) in self._plan.sources
            for x in readers
            if x.label or x.kind == "weighted"
        )

    def _assign(self) -> None:
        costs = {kind: Counter(map(self._groups.find, ids)) for kind, ids in self._costs.items()}
        costs = defaultdict(Counter, costs)
        groups: dict[int, GainGroup] = {}
        places: dict[int, int] = {}

        def tied(found: _Channels) -> TiedChannels:
            key = self._groups.find(int(found.ids[0]))
            group = groups.setdefault(key, GainGroup(0, *(costs[kind][key] for kind in _COSTS)))
            roots = [self._channels.find(each) for each in found.ids.tolist()]
            for root in (root for root in roots if root not in places):
                places[root], group.size = group.size, group.size + 1
            return TiedChannels(group, np.array([places[root] for root in roots]))

        for site, found in self._members.items():
            if len(found.ids) > 1 and not costs["blocked"][self._groups.find(int(found.ids[0]))]:
                site.gain_axis = found.axis if found.axis < len(found.shape) - 1 else -1
                site.add_repair("log_gains", [len(found.ids)])
                site.tied = tied(found)
        for layer, found in self._makers.items():
            if self._groups.find(int(found.ids[0])) in groups:
                layer._ports.calls[0].result_channels = tied(found)


def _is_flat(shape: tuple[int, ...], found: _Channels) -> bool:
    """Whether it has one value for each example and channel."""
    return len(shape) > 1 and shape[1] == math.prod(shape[1:]) == len(found.ids)
