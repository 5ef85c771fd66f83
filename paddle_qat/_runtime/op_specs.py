"""The functional ops of one call of a layer, and how a pass finds them again.

In eager mode an op is known by its place in the source, or else by what made its operands.
 A traced program has no such places, so it must repeat the last eager pass op for op.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from paddle import Tensor

from .._checks import first_few
from .._kernels.spec import RECTIFIERS
from .._paddle.interception import CallSite, OpCall
from .._paddle.structure import maker_of
from .affine import AffineOp, Chain
from .site import Site

Override = Callable[[OpCall, list[Any], Callable[[], Tensor]], Tensor]
"""Gets a call, its quantized operands and the way to its result, and returns the result."""


@dataclass(eq=False)
class OpQuantSpec:
    """What is done at one op."""

    name: str
    op: str
    is_integer: bool = False
    operands: list[tuple[int, Site]] = field(default_factory=list)
    gate: Site | None = None
    gate_op: str | None = None
    result: Site | None = None
    term: AffineOp | None = None
    ends: Chain | None = None
    """The chain, folded into the layer in front of it, whose last term this is."""
    sources: tuple[Site | None, ...] = ()
    """The site, here or upstream, on whose grid each operand lies."""
    makers: tuple[str | None, ...] = ()
    """The layer or step that makes each operand, where a pass can tell."""
    layer: Any = None
    """The layer that runs in place of a product with a parameter, or of a sum of branches."""

    def sites(self) -> list[Site]:
        own = [*(x for _, x in self.operands if x.info.role == "input"), self.gate, self.result]
        return [site for site in own if site is not None]

    def is_spelled_again(self, call: OpCall) -> bool:
        """Whether an op from another place in the source does the same to the same tensors."""
        tensors = range(len(call.operands)) if self.term is None else [self.term.index]
        if len(call.operands) != len(self.makers):
            return False
        if not all(
            self.makers[i] and maker_of(call.operands[i]) == self.makers[i] for i in tensors
        ):
            return False
        if self.term is None:
            return True
        own, other = self.term.constant, call.operands[1 - self.term.index]
        return own is other or (
            not isinstance(other, Tensor) and not isinstance(own, Tensor) and own == other
        )

    def run(self, call: OpCall, operands: list[Any], ports: Any, override: Override | None) -> Any:
        operands = list(operands)
        for index, site in self.operands:
            operands[index] = ports.apply(site, operands[index])
        if override is not None:
            y = override(call, operands, lambda: self._compute(call, operands, ports))
        elif self.result is not None and self.op in RECTIFIERS:
            relu = functools.partial(call.run, operands)
            return ports.apply_after_relu(self.result, operands[0], RECTIFIERS[self.op], relu)
        else:
            y = self._compute(call, operands, ports)
        return y if self.result is None else ports.apply(self.result, y)

    def _compute(self, call: OpCall, operands: list[Any], ports: Any) -> Tensor:
        x = operands[0]
        if self.layer is not None:
            y = self.layer.run(call, operands)
            if y is None:
                self._warn(ports, "has other operands or attributes", "It computes in float")
            return call.run(operands) if y is None else y
        if self.gate is not None and self.gate.is_on:
            return self.gate.call_as_gate(x, str(self.gate_op), self.sources[0])
        if self.term is not None and not self.term.note(call):
            self._warn(ports, "has an operand of another shape", "No layer takes it in")
        y = call.run(operands)
        return y if self.ends is None else self.ends.finish(y)

    def _warn(self, ports: Any, change: str, outcome: str) -> None:
        ports.warn_once(
            f"The op {self.name!r} {change} than it had with the example inputs. {outcome} for as "
            "long as that is so. To quantize it as it is now, quantize a float copy again."
        )


class Event(NamedTuple):
    op: str
    rank: int
    step: OpQuantSpec | None


class OpSequence:
    """All ops that the trace saw in a call, with the steps of those that have one."""

    def __init__(self, events: list[tuple[CallSite, Event]]) -> None:
        self.steps = [event.step for _, event in events if event.step is not None]
        self.ops = {event.op for _, event in events if event.step is not None}
        """No other op can be mistaken for a step, so no other is looked at."""
        self.by_place: dict[tuple[str, CallSite], list[OpQuantSpec | None]] = {}
        for place, event in events:
            self.by_place.setdefault((event.op, place), []).append(event.step)
        self.traced = [event for _, event in events if event.op in self.ops]
        self.scripts = {False: self.traced}
        """The last eager pass in training mode, and in eval mode."""


class ByCallSite:
    """Finds the steps of an eager pass."""

    def __init__(self, program: OpSequence) -> None:
        self._program = program
        self._counts: Counter[tuple[str, CallSite]] = Counter()
        self._ran: set[OpQuantSpec | None] = set()
        self.script: list[Event] = []

    def find(self, call: OpCall, place: CallSite, outer: int) -> OpQuantSpec | None:
        """The last ``outer`` positions lead to ``recompute``, which the trace may not have used."""
        key, step = (call.op, place), None
        if outer and key not in self._program.by_place:
            key = self._called_directly(call.op, place[:-outer]) or key
        steps = self._program.by_place.get(key, [])
        self._counts[key] += 1
        if any(steps):
            step = steps[self._counts[key] - 1] if self._counts[key] <= len(steps) else None
        elif not steps:
            step = self._by_operands(call)
        self._ran.add(step)
        self.script.append(Event(call.op, call.rank, step))
        return step

    def _by_operands(self, call: OpCall) -> OpQuantSpec | None:
        """Detectors write their heads twice, as ``forward_train`` and ``forward_eval``."""
        events = (event for event in self._program.traced if event[:2] == (call.op, call.rank))
        steps = (event.step for event in events if event.step and event.step not in self._ran)
        return next((step for step in steps if step.is_spelled_again(call)), None)

    def _called_directly(self, op: str, inner: CallSite) -> tuple[str, CallSite] | None:
        for key, steps in self._program.by_place.items():
            if (key[0], key[1][: len(inner)]) == (op, inner) and self._counts[key] < len(steps):
                return key
        return None

    def finish(self) -> list[OpQuantSpec]:
        """The steps that did not run, or whose loop ran longer than it has steps for."""
        return [
            step
            for key, steps in self._program.by_place.items()
            for step in steps
            if step is not None and (step not in self._ran or self._counts[key] > len(steps))
        ]


class ByScript:
    """Finds the steps of a pass that repeats an earlier one."""

    def __init__(self, program: OpSequence, script: list[Event]) -> None:
        self._program, self._expected = program, script
        self.script: list[Event] = []

    def find(self, call: OpCall, place: CallSite, outer: int) -> OpQuantSpec | None:
        done = len(self.script)
        if done == len(self._expected) or self._expected[done][:2] != (call.op, call.rank):
            raise self._other_ops()
        self.script.append(self._expected[done])
        return self._expected[done].step

    def finish(self) -> list[OpQuantSpec]:
        if len(self.script) < len(self._expected):
            raise self._other_ops()
        return []

    def _other_ops(self) -> RuntimeError:
        names = [step.name for step in self._program.steps]
        return RuntimeError(
            f"The sites of {first_few(map(repr, names))} cannot be matched to their ops: a traced "
            "or recomputed pass ran other ops than the eager pass before it. Before "
            "to_static(full_graph=True), call the model once in the same mode. To leave such an "
            f"op float, quantize with Rule({names[0]!r}, skip=True)."
        )
