"""Scales and shifts in the function that is shipped: as plain numbers, or inside a layer.

A folded chain is still traced as it was written, and its result is passed over. So anything else
that reads a value on the way gets the right one, and ops that nothing reads stay out of the file.
Each fold is checked against the traced program. One that does not hold there is noted, for export
to trace again without it.
"""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import paddle
from paddle import Tensor, nn

from .._kernels import backend_for
from .._paddle.interception import OpCall
from .._paddle.overrides import override
from .._paddle.programs import depends_on_inputs, is_same_value
from .._paddle.structure import as_array
from .._runtime.affine import AffineOp, Affines, Chain
from .._runtime.op_specs import OpQuantSpec, Override
from .._runtime.ports import ports_of
from ..wrappers._interceptor import OpInterceptor
from ..wrappers._operands import KernelMath
from ..wrappers._weighted import WeightedWrapper
from .emitters import AffineParams, PlainEmitter
from .gains import Gains, along, gains_of


class Chains:
    """Use inside ``temporary_eval``, after an eager pass."""

    def __init__(self, layers: dict[str, nn.Layer]) -> None:
        self._reached: dict[Chain, tuple[Tensor, Tensor]] = {}
        """For each chain under way, its latest value, and its first input or its folded result."""
        self._broken: set[Chain] = set()
        self._before: dict[OpQuantSpec, Chain] = {}
        self._after: dict[OpQuantSpec, Chain] = {}
        for affines in (call.affines for call in _calls(layers) if call.affines):
            for chain, steps in ((affines.before, self._before), (affines.after, self._after)):
                steps.update(dict.fromkeys(chain.steps, chain) if chain else {})
        for host in layers.values():
            if isinstance(host, OpInterceptor):
                steps_with_terms = (step for step in ports_of(host).steps() if step.term)
                override(
                    host, "_stand_in_for", {s: self._override(s) for s in steps_with_terms}.get
                )

    @property
    def broken(self) -> set[Chain]:
        """After the trace."""
        return self._broken | (set(self._reached) & set(self._after.values()))

    def _override(self, step: OpQuantSpec) -> Override:
        term, chain = step.term, self._before.get(step) or self._after.get(step)
        assert term is not None
        gain, shift = Chain([step]).affine()
        scalars = (gain.item(), shift.item()) if term.axis is None else None

        def run(call: OpCall, operands: list[Any], compute: Callable[[], Tensor]) -> Tensor:
            x, is_constant = operands[term.index], _is_constant(term, call)
            if not is_constant and _is_unknown_size(call.operands[1 - term.index]):
                raise ValueError(
                    f"The op {step.name!r} reads a size that input_spec leaves open, in a hook "
                    "or inner function, where a trace sees -1. Give that size in input_spec, or "
                    "read it with paddle.shape(x)."
                )
            y = paddle.scale(x, *scalars) if is_constant and scalars else call.run(operands)
            if chain is None:
                return y
            if step in self._before and step is chain.steps[0]:
                self._reached[chain] = x, x
            if not (is_constant and self._has_reached(chain, x)):
                self._broken.add(chain)
                return y
            if step in self._after and step is chain.steps[-1]:
                return self._reached.pop(chain)[1]
            self._reached[chain] = y, self._reached[chain][1]
            return y

        return run

    def _has_reached(self, chain: Chain, x: Tensor) -> bool:
        return chain in self._reached and is_same_value(self._reached[chain][0], x)

    def kernel_input(
        self, layer: WeightedWrapper, emitter: PlainEmitter, gains: Gains
    ) -> Callable[[Tensor], Tensor]:
        """From the input of the layer's current call to that of its folded kernel."""
        before, source = layer._affines.before, KernelMath(layer).equalised_source()
        own, axis = source and gains_of(source), layer._channels(layer, "input", ())[0]

        def scaled(x: Tensor) -> Tensor:
            return x if own is None else gains.scaled(own, axis, x)

        if before is None:
            return scaled
        move = _zero_point_mover(layer, emitter) if layer._affines.moves_zero_point else lambda x: x

        def find(x: Tensor) -> Tensor:
            if self._has_reached(before, x):
                return move(scaled(self._reached[before][1]))
            self._broken.add(before)
            return x

        return find

    def begin(self, chain: Chain, unfolded: Tensor, result: Tensor) -> None:
        """A layer has given ``unfolded``, of which the chain behind it is to make ``result``."""
        if chain in self._reached:
            self._broken.add(chain)
        self._reached[chain] = unfolded, result

    def pass_through(self, x: Tensor, y: Tensor) -> None:
        """A folded BatchNorm lies between a layer and its chain."""
        for chain in [chain for chain in self._reached if self._has_reached(chain, x)]:
            self._reached[chain] = y, self._reached[chain][1]


def _calls(layers: dict[str, nn.Layer]) -> list[Any]:
    wrappers = (layer for layer in layers.values() if isinstance(layer, WeightedWrapper))
    return [call for layer in wrappers for call in ports_of(layer).calls]


@contextmanager
def unfolded(layers: dict[str, nn.Layer], chains: set[Chain]) -> Iterator[None]:
    """The model with those scales and shifts as float ops of their own."""
    calls = [(call, call.affines, call.source) for call in _calls(layers) if call.affines]
    ends = [(chain.steps[-1], chain.steps[-1].ends) for chain in chains]
    for call, affines, _ in calls:
        after = None if affines.after in chains else affines.after
        call.affines, call.cached = Affines(affines.before, after, affines.moves_zero_point), None
        if affines.before in chains:
            call.affines, call.source = Affines(None, after), None
    for step, _ in ends:
        step.ends = None
    try:
        yield
    finally:
        for call, affines, source in calls:
            call.affines, call.source, call.cached = affines, source, None
        for step, chain in ends:
            step.ends = chain


def _is_constant(term: AffineOp, call: OpCall) -> bool:
    traced = call.operands[1 - term.index]
    if isinstance(traced, paddle.pir.Value):
        return term.fits and not depends_on_inputs(traced)
    # An open size is a tensor in code that Paddle rewrites, and -1 elsewhere.
    return term.fits and (not isinstance(traced, numbers.Real) or traced == term.constant)


def _is_unknown_size(operand: Any) -> bool:
    return isinstance(operand, int) and operand == -1


def _zero_point_mover(layer: WeightedWrapper, emitter: PlainEmitter) -> Callable[[Tensor], Tensor]:
    before, source = layer._affines.before, ports_of(layer).current.source
    assert before is not None and source is not None
    qparams = source.quantizer.qparams(backend_for(layer.weight))
    scale, low, high = (part.item() for part in qparams)
    steps = KernelMath(layer).zero_point_move()
    if scale == 0 or steps is None:
        root = before.root().item()
        return lambda x: x - root
    if KernelMath(layer).equalised_source() is not None:
        same_grid = emitter.activation(AffineParams(scale, int(low), int(high)))
        moves, axis = as_array(steps * scale), layer._channels(layer, "input", ())[0]
        return lambda x: same_grid(x + along(moves, x, axis))
    move = int(steps.item())
    on_grid = emitter.activation(AffineParams(scale, int(low) + move, int(high) + move))
    return lambda x: on_grid(x + move * scale)
