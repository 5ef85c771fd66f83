"""A ReLU or ReLU6 whose output is quantized: the fused kernel does both in one pass."""

from __future__ import annotations

from typing import Any

from paddle import nn

from .._kernels.spec import RELU, RELU6
from .._paddle.compiling import entry_point
from .._runtime.ports import Ports
from ._base import Wrapper

_CLIPS = {nn.ReLU: RELU, nn.ReLU6: RELU6}


def is_stock_rectifier(layer: nn.Layer) -> bool:
    return type(layer) in _CLIPS and "forward" not in vars(layer)


class QuantizedRectifier(Wrapper):
    _ports: Ports

    @entry_point
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        ports = self._ports
        args, kwargs = ports.quantize_inputs(args, kwargs)
        y = ports.rectify_and_quantize(args[0], _CLIPS[self._float_class]) if args else None
        if y is None:
            return ports.quantize_outputs(self._float_forward({}, args, kwargs))
        return y
