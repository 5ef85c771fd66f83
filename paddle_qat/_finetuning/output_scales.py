"""Learning a scale for each output of a Linear whose rounded weight is otherwise fixed.

A learned range follows its weight's magnitude. So scaling an output's weights scales their steps,
and every integer stays. The scale is learned on the output, which needs no weight gradient.
"""

from __future__ import annotations

import functools
from contextlib import AbstractContextManager
from typing import Any

import paddle
from paddle import Tensor, nn

from .._paddle.attributes import has_own
from .._paddle.overrides import original, overriding
from .._paddle.structure import as_array
from ..quantizers import Learned
from ..wrappers._operands import KernelMath
from ..wrappers._weighted import WeightedWrapper

RATE = 2e-3


def _is_scalable(layer: WeightedWrapper) -> bool:
    site, math = layer._sub_layers["weight_site"], KernelMath(layer)
    if not isinstance(layer, nn.Linear) or not site.repairs.is_compensated:
        return False
    is_plain = layer._fold is None and not has_own(layer, "_adapter") and not math.corrects_bias()
    is_per_output = isinstance(site.quantizer.range, Learned) and site.quantizer.range.channels > 1
    return is_plain and is_per_output


class OutputScales:
    def __init__(self, layers: list[WeightedWrapper]) -> None:
        self._growths: dict[WeightedWrapper, Tensor] = {}
        for layer in filter(_is_scalable, layers):
            self._growths[layer] = paddle.zeros_like(layer.weight[0].detach(), "float32")
            self._growths[layer].stop_gradient = False

    @property
    def parameters(self) -> list[Tensor]:
        return list(self._growths.values())

    def applied(self) -> AbstractContextManager[None]:
        computes = {layer: functools.partial(self._compute, layer) for layer in self._growths}
        return overriding("_compute", computes)

    def _compute(self, layer: WeightedWrapper, args: Any, kwargs: Any) -> Tensor:
        y = original(layer, "_compute")(args, kwargs)
        product = y if layer.bias is None else y - layer.bias
        return y + product * self._growths[layer].astype(y.dtype)

    def fold(self) -> None:
        """Move the scales into the weights' offsets."""
        for layer, growth in self._growths.items():
            site = layer._sub_layers["weight_site"]
            weight, fitted = as_array(layer.weight), site.compensated(layer.weight, layer.weight)
            site.repair("compensation", as_array(fitted) * (1 + growth.numpy()) - weight)
            growth.set_value(paddle.zeros_like(growth))
