"""The layers that ``quantize`` makes, and those that a model can use for functional ops."""

from ._dense import (
    QuantizedConv1D,
    QuantizedConv1DTranspose,
    QuantizedConv2D,
    QuantizedConv2DTranspose,
    QuantizedConv3D,
    QuantizedConv3DTranspose,
    QuantizedLinear,
)
from ._embedding import QuantizedEmbedding
from ._functional import QuantizedAdd, QuantizedConcat, QuantizedMatmul, QuantizedMultiply
from ._parallel import QuantizedColumnParallelLinear, QuantizedRowParallelLinear

__all__ = [
    "QuantizedAdd",
    "QuantizedColumnParallelLinear",
    "QuantizedConcat",
    "QuantizedConv1D",
    "QuantizedConv1DTranspose",
    "QuantizedConv2D",
    "QuantizedConv2DTranspose",
    "QuantizedConv3D",
    "QuantizedConv3DTranspose",
    "QuantizedEmbedding",
    "QuantizedLinear",
    "QuantizedMatmul",
    "QuantizedMultiply",
    "QuantizedRowParallelLinear",
]
