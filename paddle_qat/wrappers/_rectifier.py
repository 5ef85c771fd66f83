"""A ReLU or ReLU6 whose output is quantized: the fused kernel does both in one pass."""

from __future__ import annotations

from typing import Any

from paddle import Tensor, nn

from .._kernels.spec import RELU, RELU6
from .._paddle.attributes import has_own
from .._paddle.compiling import entry_point
from .._runtime.ports import Ports
from ._base import Wrapper

_CLIPS = {nn.ReLU: RELU, nn.ReLU6: RELU6}


def is_stock_rectifier(layer: nn.Layer) -> bool:
    return type(layer) in _CLIPS and not has_own(layer, "forward")


class QuantizedRectifier(Wrapper):
    _ports: Ports

    @entry_point
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        ports = self._ports
        args, kwargs = ports.quantize_inputs(args, kwargs)
        outputs, relu = ports.current.outputs, lambda: self._float_forward({}, args, kwargs)
        if len(outputs) != 1 or not (args and isinstance(args[0], Tensor)):
            return ports.quantize_outputs(relu())
        return ports.apply_after_relu(outputs[0][1], args[0], _CLIPS[self._float_class], relu)
