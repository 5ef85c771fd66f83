"""Gradient steps towards the float model."""

from __future__ import annotations

import math
from dataclasses import dataclass

import paddle
from paddle import Tensor, nn

from .._kernels import plain
from .._paddle.autograd import interruptible
from .._paddle.ranks import replica_groups, total
from .._paddle.spilling import spilled_gradients
from .._runtime.modes import is_large, sites_of
from ..wrappers._operands import KernelMath
from ..wrappers._weighted import WeightedWrapper
from .teacher import own_parameters

# What a parameter may move in a step. Adam's steps are about their rate, whatever the gradient.
# They were chosen on ResNet-18 at 4 bits, on photographs that the benchmarks learn from.
_WEIGHT_RATE = 3e-4
"""As a share of the weight's magnitude. Ten times as much undoes a layer's fit in a few steps."""
_RANGE_RATE = 1.5e-3
_OTHER_RATE = 0.01
"""As a share of the parameter's magnitude, over half the levels of the model's coarsest grid."""
_MOMENTA = 0.9, 0.99
_WARM_UP = 0.1


@dataclass
class _Slot:
    parameter: Tensor
    rate: Tensor | float
    exact: Tensor | None
    """A float32 copy, since such small steps are lost in half precision."""
    first: Tensor | float = 0.0
    second: Tensor | float = 0.0


class Descent:
    """Adam, without touching the parameters' gradients and attributes as Paddle's would.

    The rate decays to zero, so weights that flip between two levels come to rest.
    """

    def __init__(
        self, model: nn.Layer, original: nn.Layer, solved: list[WeightedWrapper], steps: int
    ) -> None:
        """Weights that are zero in ``original`` stay so, as pruning left them."""
        self._steps, self._done = steps, 0
        self._leaves = model.parameters() if is_large(model) else None
        with paddle.no_grad():
            rates = _rates(model, original, solved, steps)
        self._slots = [
            _Slot(p, rates[id(p)], None if p.element_size() >= 4 else p.detach().astype("float32"))
            for p in model.parameters()
            if id(p) in rates
        ]

    def add(self, parameters: list[Tensor], rate: float) -> None:
        self._slots += [_Slot(parameter, rate, None) for parameter in parameters]

    def __bool__(self) -> bool:
        return bool(self._slots)

    def step(self, loss: Tensor | None) -> None:
        self._done += 1
        progress = self._done / (self._steps + 1)
        pace = min(progress / _WARM_UP, 1) * (1 + math.cos(math.pi * progress)) / 2
        first_share, second_share = (1 - momentum**self._done for momentum in _MOMENTA)
        with interruptible():
            gradients = self._gradients(loss)
        with paddle.no_grad():
            for slot, gradient in zip(self._slots, gradients):
                slot.first = slot.first * _MOMENTA[0] + gradient * (1 - _MOMENTA[0])
                slot.second = slot.second * _MOMENTA[1] + gradient.square() * (1 - _MOMENTA[1])
                size = (slot.second / second_share).sqrt() + 1e-12
                change = slot.first / size * (slot.rate * (pace / first_share))
                if slot.exact is None:
                    slot.parameter.set_value(slot.parameter - change.astype(slot.parameter.dtype))
                else:
                    slot.exact -= change
                    slot.parameter.set_value(slot.exact.astype(slot.parameter.dtype))

    def _gradients(self, loss: Tensor | None) -> list[Tensor]:
        parameters = [slot.parameter for slot in self._slots]
        found = [None] * len(parameters)
        if loss is not None and not loss.stop_gradient:
            if self._leaves is None:
                found = paddle.grad([loss], parameters, allow_unused=True)
            else:
                found = spilled_gradients(loss, parameters, self._leaves)
        gradients = [
            paddle.zeros(p.shape) if g is None else plain.finite_part(g.astype("float32"))
            for p, g in zip(parameters, found)
        ]
        if groups := replica_groups():
            flat = total(paddle.concat([g.flatten() for g in gradients]), groups)
            parts = flat.split([int(g.size) for g in gradients])
            gradients = [part.reshape(g.shape) for part, g in zip(parts, gradients)]
        return gradients


def _rates(
    model: nn.Layer, original: nn.Layer, solved: list[WeightedWrapper], steps: int
) -> dict[int, Tensor | float]:
    sites = sites_of(model)
    coarsest = 2.0 ** (1 - min((site.info.bits for site in sites), default=8))
    stretches = {
        id(p) for site in sites for name, p in site.named_parameters() if "stretch" in name
    }
    rates: dict[int, Tensor | float] = {}
    for parameter in model.parameters():
        if not parameter.stop_gradient and paddle.is_floating_point(parameter):
            share = _WEIGHT_RATE if parameter.squeeze().ndim > 1 else _OTHER_RATE * coarsest
            rate = share * parameter.astype("float32").abs().mean().item()
            rates[id(parameter)] = _RANGE_RATE if id(parameter) in stretches else rate
    for layer in solved:  # Such weights lie on their levels, and may not get half way to the next.
        assert layer.weight_site is not None
        step = layer.weight_site.quantizer.step(layer.weight).median().item()
        if (
            KernelMath(layer).weight_factor() is None
            and rates.get(id(layer.weight), 0.0) * steps < step
        ):
            rates.pop(id(layer.weight), None)
    for weight, before in own_parameters(model, original):
        if weight.ndim > 1 and id(weight) in rates and not (before.abs() > 0).all():
            rates[id(weight)] = (before.abs() > 0).astype("float32") * rates[id(weight)]
    return rates
