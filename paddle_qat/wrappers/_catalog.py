"""Which wrapper a layer gets."""

from __future__ import annotations

from paddle import nn

from . import _dense, _parallel, _recurrent
from ._embedding import QuantizedEmbedding
from ._weighted import WeightedWrapper

WEIGHTED_WRAPPERS: tuple[type[WeightedWrapper], ...] = (
    _dense.QuantizedConv2D,
    _dense.QuantizedLinear,
    _dense.QuantizedConv2DTranspose,
    _dense.QuantizedConv1D,
    _dense.QuantizedConv1DTranspose,
    _dense.QuantizedConv3D,
    _dense.QuantizedConv3DTranspose,
    QuantizedEmbedding,
    _parallel.QuantizedColumnParallelLinear,
    _parallel.QuantizedRowParallelLinear,
    _recurrent.QuantizedLSTM,
    _recurrent.QuantizedGRU,
    _recurrent.QuantizedSimpleRNN,
    _recurrent.QuantizedLSTMCell,
    _recurrent.QuantizedGRUCell,
    _recurrent.QuantizedSimpleRNNCell,
)
STOCK_LAYERS = tuple(wrapper._stock for wrapper in WEIGHTED_WRAPPERS)


def wrapper_for(layer: nn.Layer) -> type[WeightedWrapper] | None:
    if not isinstance(layer, STOCK_LAYERS):
        return None
    wrapper = next(cls for cls in WEIGHTED_WRAPPERS if isinstance(layer, cls._stock))
    # Such a layer that cannot use the fused op just calls its cells.
    is_plain_loop = issubclass(wrapper, _recurrent.FusedWrapper) and not layer.could_use_cudnn
    return None if is_plain_loop else wrapper


def is_in_dataflow(layer: nn.Layer) -> bool:
    wrapper = wrapper_for(layer)
    return wrapper is not None and wrapper._in_dataflow
