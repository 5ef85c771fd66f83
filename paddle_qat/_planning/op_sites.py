"""Carrying out the part of a plan that concerns functional ops."""

from __future__ import annotations

from collections.abc import Callable

from paddle import nn

from .._paddle.attributes import set_own
from .._runtime.affine import Affines, Chain
from .._runtime.op_specs import Event, OpQuantSpec, OpSequence
from .._runtime.ports import Ports
from .._runtime.site import Site
from ..quantizers._saturation import SaturationBounds
from ..wrappers._embedding import TiedHead
from ..wrappers._interceptor import OpInterceptor
from .plan import Plan, PlannedChain, PlannedSite, Port


class OpSites:
    def __init__(
        self, plan: Plan, layers: dict[str, nn.Layer], new_ports: Callable[[str], Ports]
    ) -> None:
        self._plan, self._layers = plan, layers
        self._steps = {
            port: OpQuantSpec(
                port.name,
                planned.op,
                gate_op=planned.gate,
                term=planned.term,
                makers=planned.makers,
                is_integer=planned.is_integer,
            )
            for port, planned in plan.steps.items()
        }
        for port, table in plan.heads.items():
            head = TiedHead(layers[table], plan.rounds_queries)
            self._steps.setdefault(port, OpQuantSpec(port.name, "matmul")).layer = head
        for (name, call), traced_ops in plan.traced_ops.items():
            events = []
            for seen in traced_ops:
                port = Port(name, call, (), seen.label)
                if seen.label and port.name in plan.weighted and port not in self._steps:
                    self._steps[port] = OpQuantSpec(port.name, seen.op, layer=layers[port.name])
                step = self._steps.get(port) if seen.label else None
                events.append((seen.place, Event(seen.op, seen.rank, step)))
            if any(event.step for _, event in events):
                if not isinstance(layers[name], OpInterceptor):
                    ports = new_ports(name)
                    set_own(OpInterceptor._wrap(layers[name]), _ports=ports)
                layers[name]._ports.calls[call].program = OpSequence(events)

    def bind(self, planned: PlannedSite, site: Site) -> None:
        if planned.readers:
            for port in planned.readers:
                self._steps[port._replace(path=())].operands.append((0, site))
            return
        port = planned.ports[0]
        step = self._steps[port._replace(path=())]
        if planned.role == "input":
            step.operands.append((int(port.path[0]), site))
        elif planned.role == "gate":
            step.gate = site
        else:
            step.result = site

    def link(self, sites: list[Site]) -> None:
        """Once all sites exist, give each step its operands' and each layer its chains."""
        for port, planned in self._plan.steps.items():
            sources = (None if index is None else sites[index] for index in planned.sources)
            self._steps[port].sources = tuple(sources)
        chains: dict[tuple[Port, ...], Chain] = {}
        for each in self._plan.chains:
            if each.ports not in chains:
                chains[each.ports] = Chain([self._steps[port] for port in each.ports])
            self._fold(each, chains[each.ports])

    def _fold(self, planned: PlannedChain, chain: Chain) -> None:
        call = self._layers[planned.layer]._ports.calls[planned.call]
        affines = call.affines = call.affines or Affines()
        if planned.side == "after":
            affines.after = chain.steps[-1].ends = chain
            return
        affines.before, affines.moves_zero_point = chain, planned.meets_padding
        if planned.meets_padding:
            quantizer = call.source.quantizer
            quantizer.window = quantizer.window or SaturationBounds()
            if chain.root not in quantizer.window.anchors:
                quantizer.window.anchors.append(chain.root)
