"""The layers that ``quantize`` makes, and those that a model can use for functional ops."""

from ._functional import QuantizedAdd, QuantizedConcat, QuantizedMatmul, QuantizedMultiply
from ._weighted import QuantizedConv2D, QuantizedConv2DTranspose, QuantizedLinear

__all__ = [
    "QuantizedAdd",
    "QuantizedConcat",
    "QuantizedConv2D",
    "QuantizedConv2DTranspose",
    "QuantizedLinear",
    "QuantizedMatmul",
    "QuantizedMultiply",
]
