"""Where activations are quantized without a target: wherever an integer runtime holds integers.

Each real op's result starts a tree of nodes that keep its grid (ports, reshapes, max-pooling),
whose leaves are the ops that use it. One site on the highest suitable port serves all below it.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from paddle import nn

from .._checks import shown
from .._config.ops import OPS, WITH_OPERANDS
from .._paddle.attributes import has_own
from .._plugin import Role
from ..wrappers._catalog import is_in_dataflow, wrapper_for
from .graph import PASSES_GRID, PORTS, Node, Trace
from .plan import Plan, PlannedSite, Port, Skip
from .scope import Scope, children

_ELEMENTWISE = ("relu", "activation", "batch_norm")
_LAYER_FOR_OP = {kind: OPS[kind].layers[0] for kind in WITH_OPERANDS}


@dataclass
class _Uses:
    """The ops that use a tensor, directly or through nodes that keep its grid."""

    integer: list[Node] = field(default_factory=list)
    floating: list[Node] = field(default_factory=list)
    must_stay_float: bool = False
    reaches_integer_op: bool = False

    @property
    def sole_relu(self) -> Node | None:
        is_sole = not self.integer and len(self.floating) == 1
        return self.floating[0] if is_sole and self.floating[0].kind == "relu" else None


class Placer:
    def __init__(self, trace: Trace, scope: Scope, plan: Plan, quantizes_output: bool) -> None:
        self._nodes, self._scope, self._plan = trace.nodes, scope, plan
        self._quantizes_output = quantizes_output
        self._wrapped = {name for name in plan.weighted if is_in_dataflow(scope.layers[name])}
        self._self_placed = set(plan.weighted) - self._wrapped
        self._fed: set[Node] = set()
        """Tensors that come from a quantized layer or the model's input by integer-like ops."""
        self._computed: set[Node] = set()
        """Tensors that any weighted layer has had a part in."""
        self._integer: set[Node] = set()
        """Ops that take their operands on a grid."""
        self._uses: dict[Node, _Uses] = {}
        self._shared: dict[Node, list[int]] = {}
        self._on_port: dict[Node, int] = {}

    def place(self) -> None:
        for node in self._nodes:
            if self._is_fed(node):
                self._fed.add(node)
            if node.kind == "weighted" or not self._computed.isdisjoint(node.inputs):
                self._computed.add(node)
        for node in reversed(self._nodes):
            self._uses[node] = self._gather_uses(node)
            if self._is_integer(node):
                self._integer.add(node)
        # An integer kernel runs from its op through a folded BatchNorm and a ReLU.
        kernels: dict[Node, Node] = {}
        for node in self._nodes:
            if node.kind in PASSES_GRID:
                continue
            start = kernels.get(node) or (node if self._starts_kernel(node) else None)
            successor = start and self._fused_successor(node)
            if start and successor:
                kernels[successor] = start
            else:
                self._place_output_sites(node, start)
            self._note_float_op(node)
        for node in self._nodes:
            if node.kind == "matmul" and node.is_layer:
                found = {x.path: self._site_upstream(x) for x in node.inputs if x is not None}
                operands = {path: index for path, index in found.items() if index is not None}
                self._plan.operands[node.layer, node.call] = operands

    def _site_upstream(self, node: Node | None) -> int | None:
        while node is not None and node.kind in PASSES_GRID and node not in self._on_port:
            node = node.inputs[0]
        return None if node is None else self._on_port.get(node)

    def _is_quantized(self, node: Node) -> bool:
        if node.kind == "weighted":
            in_scope = node.layer in self._wrapped
        else:
            in_scope = self._scope.skip_reason(node.layer) is None and not (
                node.is_layer and self._has_sites(node)
            )
        return in_scope and not self._is_weight_only(node)

    def _has_sites(self, node: Node) -> bool:
        """Whether an earlier call of ``quantize`` dealt with the node's layer."""
        return has_own(self._scope.layers[node.layer], "_ports")

    def _is_fed(self, node: Node) -> bool:
        if node.kind == "input":
            return True
        if node.kind in PASSES_GRID + _ELEMENTWISE:
            return bool(node.inputs) and node.inputs[0] in self._fed
        if node.kind in ("other", "output") or not self._is_quantized(node):
            return False
        if node.is_layer:
            return True
        return node.kind != "matmul" and all(operand in self._fed for operand in node.inputs)

    def _gather_uses(self, node: Node) -> _Uses:
        uses = _Uses()
        for consumer in node.consumers:
            later = self._uses[consumer]
            uses.reaches_integer_op |= later.reaches_integer_op or consumer in self._integer
            if consumer.kind in PASSES_GRID:
                uses.integer += later.integer
                uses.floating += later.floating
                uses.must_stay_float |= later.must_stay_float
            elif consumer in self._integer:
                uses.integer.append(consumer)
            else:
                uses.floating.append(consumer)
                uses.must_stay_float |= self._wants_float(consumer)
        return uses

    def _wants_float(self, node: Node) -> bool:
        if node.kind == "weighted":
            has_own_site = node.layer in self._self_placed or self._has_sites(node)
            return has_own_site or self._is_weight_only(node)
        return node.kind == "output"

    def _is_integer(self, node: Node) -> bool:
        if node.kind == "output":
            return self._quantizes_output
        if node not in self._fed or node.kind not in (*_LAYER_FOR_OP, "pool", "weighted"):
            return False
        if node.is_layer:
            return True
        uses = self._uses[node]
        if node.kind in ("add", "multiply"):
            # A sum that only feeds a softmax or a norm may hold a mask, which no grid survives.
            return bool(uses.integer) or any(op.kind != "other" for op in uses.floating)
        return bool((self._uses[uses.sole_relu] if uses.sole_relu else uses).integer)

    def _starts_kernel(self, node: Node) -> bool:
        return node in self._integer or (node.kind == "divide" and node in self._fed)

    def _fused_successor(self, node: Node) -> Node | None:
        uses = self._uses[node]
        if node.kind == "weighted" and node.layer in self._plan.folds:
            return uses.floating[0]
        return uses.sole_relu

    def _needs_integer_result(self, node: Node, start: Node) -> bool:
        """Integer matrix products can return float. Other integer kernels cannot."""
        is_product = start.kind == "matmul" or (
            start.kind == "weighted" and isinstance(self._scope.layers[start.layer], nn.Linear)
        )
        return not is_product or node.kind == "relu"

    def _place_output_sites(self, producer: Node, start: Node | None) -> None:
        """Place the sites for one op's result. ``start`` began its integer kernel, if any."""
        needs_integer_output = start is not None and self._needs_integer_result(producer, start)
        pending = [(consumer, producer) for consumer in reversed(producer.consumers)]
        while pending:
            node, tensor = pending.pop()
            if node.kind not in PASSES_GRID:
                self._note_float_operand(node)
            elif not (
                self._accepts_site(node, producer, needs_integer_output)
                and self._add_site(node, tensor, producer, start)
            ):
                same = tensor if node.kind in PORTS else node
                pending += [
                    (consumer, consumer if node.kind == "split" else same)
                    for consumer in reversed(node.consumers)
                ]

    def _accepts_site(self, port: Node, producer: Node, needs_integer_output: bool) -> bool:
        uses = self._uses[port]
        if port.kind not in PORTS or uses.must_stay_float or not self._can_host(port):
            return False
        if needs_integer_output:
            return uses.reaches_integer_op
        if uses.floating or not uses.integer:
            return False
        if producer in self._fed and producer.kind != "input":
            return True
        # What no quantized layer made is quantized as late as it can be.
        first, *more = uses.integer
        return bool(more) or not first.is_layer or first in port.consumers

    def _can_host(self, port: Node) -> bool:
        layer = self._scope.layers[port.layer]
        # A sublayer added to an empty Sequential would become a stage of it.
        is_empty = isinstance(layer, nn.Sequential) and not children(layer)
        if is_empty or self._has_sites(port) or self._scope.skip_reason(port.layer):
            return False
        is_quantized = port.layer in self._wrapped and not self._is_weight_only(port)
        return is_quantized or wrapper_for(layer) is None

    def _is_weight_only(self, node: Node) -> bool:
        return self._scope.settings(node.layer).activation_bits is None

    def _add_site(self, port: Node, tensor: Node, producer: Node, start: Node | None) -> bool:
        takers = [op for op in self._uses[port].integer if op.is_layer]
        subjects = [port.layer, *(op.layer for op in takers)]
        settings = self._scope.settings(*subjects)
        if settings.activation_bits is None:
            return False
        plan = self._plan
        siblings = self._shared.setdefault(tensor, []) if port.kind == "inlet" else []
        index = next((i for i in siblings if plan.sites[i].settings == settings), None)
        if index is None:
            rule = self._scope.deciding_rule("input", *subjects)
            reason = self._reason(port, producer, start)
            role: Role = "input" if port.kind == "inlet" else "output"
            index = plan.add(PlannedSite(role, [], settings, rule, reason, port.shape))
            plan.sites[index].tensor = port
            siblings.append(index)
        plan.sites[index].ports.append(port.port)
        self._on_port[port] = index
        if port.kind == "inlet" and producer not in self._computed:
            plan.sites[index].aliases += self._students_ports(port, plan.sites[index])
        for op in takers:
            if op.kind == "weighted":
                plan.sources[op.layer, op.call] = index
        return True

    def _students_ports(self, port: Node, site: PlannedSite) -> list[Port]:
        """Whole models that read one input can each be saved and loaded alone."""
        if len(site.ports) > 1:
            names = [each.layer.split(".") for each in (site.ports[0], port)]
            shared = next((i for i, (a, b) in enumerate(zip(*names)) if a != b), len(names[0]))
            branches = (".".join(name[: shared + 1]) for name in names)
            return [port.port] if all(map(self._is_model, branches)) else []
        inlets = [port]
        while len(inlets) == 1:
            inlets = [node for node in inlets[0].consumers if node.kind == "inlet"]
        ports = [self._lone_port(inlet) for inlet in inlets if self._is_model(inlet.layer)]
        return [each for each in ports if each is not None]

    def _is_model(self, name: str) -> bool:
        layers = self._scope.layers[name].sublayers()
        return sum(wrapper_for(layer) is not None for layer in layers) > 1

    def _lone_port(self, inlet: Node) -> Port | None:
        pending, source = [inlet], Node("input", "")
        while pending:
            node = pending.pop()
            if node.kind in PASSES_GRID and self._accepts_site(
                node, source, needs_integer_output=False
            ):
                return node.port
            pending += reversed(node.consumers) if node.kind in PASSES_GRID else ()
        return None

    def _reason(self, port: Node, producer: Node, start: Node | None) -> str:
        if producer.kind == "input":
            return "the model's input"
        if start is not None:
            return f"result of {_described(start)}"
        return f"operand of {_described(self._uses[port].integer[0])}"

    def _note(self, layer: str, reason: str) -> None:
        self._plan.note(Skip(layer, reason))

    def _note_float_operand(self, op: Node) -> None:
        if op in self._integer and op.kind != "output":
            layer = _LAYER_FOR_OP.get(op.kind)
            fix = f"paddle_qat.wrappers.{layer}" if layer else "a layer"
            self._note(
                op.layer,
                f"an operand of a functional {op.kind} stays float: no layer that may hold a "
                f"quantizer produces it. Write the {op.kind} as {fix}",
            )

    def _note_float_op(self, op: Node) -> None:
        if op.kind not in _LAYER_FOR_OP or op.is_layer or op in self._fed:
            return
        near_quantized = op.kind == "matmul" or any(operand in self._fed for operand in op.inputs)
        if near_quantized and None not in op.inputs and self._is_quantized(op):
            self._note(
                op.layer,
                f"a functional {op.kind} stays float: no quantized layer produces its operands. "
                f"Write it as paddle_qat.wrappers.{_LAYER_FOR_OP[op.kind]} to quantize it",
            )


def _described(op: Node) -> str:
    if op.kind == "output":
        return "the model's output"
    return shown(op.layer) if op.is_layer else f"a functional {op.kind} in {shown(op.layer)}"
