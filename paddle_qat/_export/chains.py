"""Scales and shifts in the function that is shipped: as plain numbers, or inside a layer.

A folded chain is still traced as it was written, and its result is passed over. So anything else
that reads a value on the way gets the right one, and ops that nothing reads stay out of the file.
"""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor, nn

from .._kernels import backend_for
from .._paddle.compiling import is_tracing
from .._paddle.interception import OpCall
from .._runtime.affine import Chain, Term
from .._runtime.steps import Override, Step
from ..wrappers._host import Host
from ..wrappers._weighted import WeightedWrapper
from .emitters import AffineParams, PlainEmitter


class Chains:
    """Use inside ``borrowed``, after an eager pass."""

    def __init__(self, layers: dict[str, nn.Layer]) -> None:
        self._inputs: dict[Step, Tensor] = {}
        self._results: dict[Step, Tensor] = {}
        self._folded: set[Step] = set()
        for host in layers.values():
            if isinstance(host, Host):
                steps = (step for step in host._ports.steps() if step.term)
                host.__dict__["_overrides"] = {step: self._override(step) for step in steps}

    def _override(self, step: Step) -> Override:
        term = step.term
        assert term is not None
        gain, shift = Chain([step]).affine()
        scalars = (gain.item(), shift.item()) if term.axis is None else None

        def run(call: OpCall, operands: list[Any], compute: Callable[[], Tensor]) -> Tensor:
            x = self._inputs[step] = operands[term.index]
            if step in self._folded and _follows_a_size(term, call):
                raise ValueError(
                    f"The op {step.name!r} is folded into a layer, but its constant depends on a "
                    "size that input_spec leaves open. Fix that size, or quantize with "
                    f"Rule({step.name!r}, skip=True)."
                )
            if step in self._results:
                return self._results.pop(step)
            is_constant = scalars is not None and not _follows_a_size(term, call)
            return paddle.scale(x, *scalars) if is_constant and scalars else call.run(operands)

        return run

    def kernel_input(
        self, layer: WeightedWrapper, emitter: PlainEmitter
    ) -> Callable[[Tensor], Tensor]:
        """From the input of the layer's current call to that of its folded kernel."""
        affines = layer._affines
        before, after = affines.before, affines.after
        self._folded.update(step for chain in (before, after) if chain for step in chain.steps)
        if before is None:
            return lambda x: x
        move = _zero_point_mover(layer, emitter) if affines.moves_zero_point else lambda x: x
        return lambda x: move(self._inputs[before.steps[0]])

    def end_with(self, chain: Chain, result: Tensor) -> None:
        self._results[chain.steps[-1]] = result


def _follows_a_size(term: Term, call: OpCall) -> bool:
    traced = call.operands[1 - term.index]
    if not is_tracing() or not isinstance(term.constant, numbers.Real):
        return False
    # An open size is a tensor in code that Paddle rewrites, and -1 elsewhere.
    return not isinstance(traced, numbers.Real) or traced != term.constant


def _zero_point_mover(layer: WeightedWrapper, emitter: PlainEmitter) -> Callable[[Tensor], Tensor]:
    before, source = layer._affines.before, layer._ports.current.source
    assert before is not None and source is not None
    lattice = source.quantizer.lattice(backend_for(layer.weight))
    scale, low, high = (part.item() for part in lattice)
    steps = layer._zero_point_move()
    if scale == 0 or steps is None:
        root = before.root().item()
        return lambda x: x - root
    move = int(steps.item())
    on_grid = emitter.activation(AffineParams(scale, int(low) + move, int(high) + move))
    return lambda x: on_grid(x + move * scale)
