"""Where a target's sites go: on each tensor that one of its integer kernels reads or writes."""

from __future__ import annotations

import dataclasses

from .._checks import shown
from .._config.ops import OPS
from .._config.settings import Settings
from .._config.targets import Target
from .._paddle.attributes import has_own
from .._plugin import Role
from ..wrappers._catalog import is_in_dataflow
from ..wrappers._dense import has_zero_padding
from .fusion import TOO_SHORT, FusionGroup, FusionGroups
from .graph import Node, Trace
from .plan import INNER, Plan, PlannedChain, PlannedOp, PlannedSite, Port, Skip
from .regions import Regions
from .scope import Scope


class TargetPlacer:
    def __init__(
        self, trace: Trace, scope: Scope, plan: Plan, target: Target, quantizes_output: bool
    ) -> None:
        self._scope, self._plan, self._target = scope, plan, target
        self._trace, self._quantizes_output = trace, quantizes_output
        self._kernels = FusionGroups(trace, scope, plan, target)
        self._grids: dict[Node, int] = {}
        """The site on whose grid a tensor lies, up to a scale that is folded."""
        self._operand_sites: dict[tuple[Node, int], int] = {}

    def place(self, by_cost: bool) -> None:
        self._plan.traced_ops, placed = self._trace.traced_ops, []
        for kernel in self._kernels.all:
            first = len(self._plan.sites)
            sources = self._place_operands(kernel) if kernel.is_integer else {}
            self._describe(kernel, sources)
            self._place_inner(kernel)
            self._place_result(kernel, sources)
            self._note_float(kernel)
            if kernel.is_layer and kernel.is_integer:
                self._plan.integer_layers.add(kernel.head.layer)
            placed += [(x, (x.tensor or kernel.tail).origin) for x in self._plan.sites[first:]]
        if by_cost and self._target.costs is not None:
            Regions(self._kernels, self._scope, self._target).decide(placed)

    def _step(self, node: Node) -> PlannedOp:
        port = node.port._replace(path=())
        makers = tuple(None if x is None else x.origin.name for x in node.inputs)
        return self._plan.steps.setdefault(port, PlannedOp(node.op, makers=makers))

    def _add(self, role: Role, node: Node, port: Port, subjects: list[str], reason: str) -> int:
        settings, rule = self._scope.settings(*subjects), self._scope.deciding_rule(role, *subjects)
        if port.op:
            self._step(node)
        return self._plan.add(PlannedSite(role, [port], settings, rule, reason, node.shape))

    def _widen_unless_multiplied(self, site: int, takers: list[FusionGroup]) -> None:
        """A tensor takes a byte anyway, so fewer bits are only for the operands of products."""
        planned, allowed = self._plan.sites[site], self._target.activation_bits
        is_chosen = planned.rule is not None or planned.settings.act_quantize_layer is not None
        if planned.bits in allowed and not is_chosen and not self._has_product(takers):
            planned.settings = dataclasses.replace(planned.settings, activation_bits=allowed[-1])

    def _has_product(self, kernels: list[FusionGroup]) -> bool:
        return any(
            kernel.is_layer
            or kernel.head.kind == "matmul"
            or (kernel.is_chain and self._has_product(self._kernels.readers(kernel.tail)))
            for kernel in kernels
        )

    def _place_operands(self, kernel: FusionGroup) -> dict[int, int]:
        """The site of each operand. One that has none upstream gets one here."""
        reader, sources = kernel.reader, {}
        for index, source in kernel.operands():
            if source in self._grids:
                sources[index] = self._grids[source]
            elif reader.op not in self._target.shared_scales:
                sources[index] = self._operand_site(kernel, index)
        if not reader.term and reader.kind in ("add", "multiply", "matmul"):
            for index in (i for i, operand in enumerate(reader.inputs) if operand is None):
                sources[index] = self._operand_site(kernel, index)
        return sources

    def _operand_site(self, kernel: FusionGroup, index: int) -> int:
        reader = kernel.reader
        if (reader, index) not in self._operand_sites:
            operand = reader.inputs[index]
            is_input = operand is not None and operand.origin.kind == "input"
            reason = "the model's input" if is_input else f"operand of {shown(kernel.head.name)}"
            port = reader.port._replace(path=(index,))
            site = self._add("input", reader, port, [reader.name, kernel.head.name], reason)
            self._plan.sites[site].shape = operand.shape if operand and operand.shape else None
            self._plan.sites[site].tensor = operand
            self._widen_unless_multiplied(site, [kernel])
            self._operand_sites[reader, index] = site
        return self._operand_sites[reader, index]

    def _describe(self, kernel: FusionGroup, sources: dict[int, int]) -> None:
        """Tell the plan what the kernel's ops do beside holding sites."""
        head, plan = kernel.head, self._plan
        if kernel.is_layer:
            if 0 in sources or kernel.before:
                plan.sources[head.layer, head.call] = next(iter(sources.values()))
            for side, nodes in (("before", kernel.before), ("after", kernel.after)):
                self._add_chain(
                    head, side, nodes.nodes if isinstance(nodes, FusionGroup) else nodes
                )
            return
        if not head.label or not (kernel.is_integer or head.kind == "matmul"):
            return
        self._step(head).sources = [sources.get(index) for index in range(len(head.inputs))]
        for node in kernel.nodes:
            step = self._step(node)
            step.term, step.is_integer = node.term, kernel.is_integer
        if kernel.is_integer and (gate := dict(self._target.gates).get(head.op)):
            self._step(head).gate = gate
            settings = Settings(activation_bits=self._target.gate_bits)
            reason = f"the {gate} inside {shown(head.name)}"
            plan.add(PlannedSite("gate", [head.port], settings, None, reason, head.shape))
            plan.sites[-1].bounds = (0.0, 1.0)

    def _add_chain(self, layer: Node, side: str, nodes: list[Node] | None) -> None:
        if not nodes:
            return
        for node in nodes:
            step = self._step(node)
            step.term, step.is_integer = node.term, True
        shifts = side == "before" and any(node.term and node.term.shifts for node in nodes)
        meets_padding = shifts and has_zero_padding(self._scope.layers[layer.layer])
        ports = tuple(node.port for node in nodes)
        self._plan.chains.append(PlannedChain(layer.layer, layer.call, side, ports, meets_padding))

    def _place_inner(self, kernel: FusionGroup) -> None:
        if op := self._kernels.inner_activation(kernel):
            head, norm = kernel.nodes[:2]
            port, reason = norm.port._replace(path=INNER), f"result of {shown(head.name)}"
            index = self._add("output", norm, port, [head.name, norm.name], reason)
            self._widen_unless_multiplied(index, [])
            site = self._plan.sites[index]
            site.shape, site.tensor = norm.known_shape, head
            site.window = OPS[op].flat_outside if op in OPS else None

    def _place_result(self, kernel: FusionGroup, sources: dict[int, int]) -> None:
        tail, readers = kernel.tail, self._kernels.readers(kernel.tail)
        takers = [reader for reader in readers if reader.is_integer]
        port = self._result_port(tail)
        if port is None or kernel.is_folded or not self._needs_site(kernel, readers, takers):
            return
        if _only_rescales(kernel, takers, self._target) and sources:
            self._grids[tail] = next(iter(sources.values()))
            return
        subjects = [tail.name, *(taker.head.name for taker in takers)]
        if self._scope.settings(*subjects).activation_bits is None:
            return
        if kernel.is_integer or not takers:
            reason = f"result of {shown(kernel.head.name)}"
        else:
            reason = f"operand of {shown(takers[0].head.name)}"
        self._grids[tail] = self._add("output", tail, port, subjects, reason)
        self._widen_unless_multiplied(self._grids[tail], takers)
        site = self._plan.sites[-1]
        site.shape, site.tensor = site.shape or self._outlets(tail)[0].shape, tail
        if tail.op in OPS and OPS[tail.op].is_probability:
            site.bounds = (0.0, 1.0)
        windows = [reader.head.window for reader in readers if reader.is_integer]
        if len(windows) == len(readers) and windows and all(windows):
            lows, highs = zip(*filter(None, windows))
            site.window = min(lows), max(highs)
            site.readers = [reader.head.port._replace(path=(0,)) for reader in readers]

    def _outlets(self, layer: Node) -> list[Node]:
        return [node for node in layer.consumers if node.kind == "outlet"]

    def _result_port(self, tail: Node) -> Port | None:
        if tail.label:
            return None if self._scope.skip_reason(tail.name) else tail.port
        outlets = self._outlets(tail)
        is_own = tail.is_layer and self._kernels.is_integer(tail) and len(outlets) == 1
        return outlets[0].port if is_own else None

    def _needs_site(
        self, kernel: FusionGroup, readers: list[FusionGroup], takers: list[FusionGroup]
    ) -> bool:
        if not readers or any(self._wants_float(reader.head) for reader in readers):
            return False
        if len(readers) == 1 and takers and takers[0].head.op in self._target.shared_scales:
            return False  # Rounding the result rounds this operand to the same grid.
        if readers[0].accumulates is kernel.tail:
            return False
        if self._quantizes_output and any(reader.head.kind == "output" for reader in readers):
            return True
        if not kernel.is_integer and not self._target.one_grid_per_tensor:
            return len(takers) == len(readers)
        if not kernel.is_integer:
            return bool(takers)
        return bool(takers) or not self._kernels.can_return_float(kernel)

    def _wants_float(self, node: Node) -> bool:
        """Whether a layer was asked to take a float input, or has its own site for it."""
        if node.kind != "weighted":
            return False
        layer = self._scope.layers[node.layer]
        has_own_site = has_own(layer, "_ports") or not is_in_dataflow(layer)
        return has_own_site or self._scope.settings(node.layer).activation_bits is None

    def _note_float(self, kernel: FusionGroup) -> None:
        head, kernels = kernel.head, self._kernels
        is_done = kernel.is_integer or kernel.is_folded or head.port in self._plan.heads
        if is_done or not (head.op or kernel.is_layer):
            return
        if kernel.is_layer:
            layer, target = self._scope.layers[head.layer], self._target
            if is_in_dataflow(layer) and not isinstance(layer, target.integer_layers):
                reason = f"{target.name} has no integer kernel for it: only its weight is quantized"
                self._plan.note(Skip(head.layer, reason))
            return
        is_near = any(kernels.is_integer(source) for _, source in kernel.operands()) or any(
            reader.is_integer for reader in kernels.readers(kernel.tail)
        )
        if head.label and (why := kernel.why_float or self._scope.skip_reason(head.name)):
            if is_near or why == TOO_SHORT or head.kind == "matmul":
                self._plan.note(Skip(head.name, f"the {head.op} stays float: {why}"))
        elif not head.label and is_near and not self._scope.skip_reason(head.layer):
            reason = (
                f"a functional {head.op} stays float: it runs in a hook, in attention, in a "
                "forward that was set on the instance, or through a stored builtin"
            )
            if OPS[head.op].kind != "activation" or head.op in self._target.integer_ops:
                self._plan.note(Skip(head.layer, reason))


def _only_rescales(kernel: FusionGroup, takers: list[FusionGroup], target: Target) -> bool:
    """A tensor times a scalar is the same integers with another scale, for any op to read."""
    is_scale = kernel.is_integer and kernel.is_chain and not any(t.shifts for t in kernel.terms)
    return is_scale and not any(t.is_layer or t.head.op in target.shared_scales for t in takers)
