"""Quantizers for the ``weight_quantize_layer`` and ``act_quantize_layer`` slots, or alone."""

from ._formats import AqtGrid, FloatGrid
from ._get_bounds import GetBounds
from ._grids import IntGrid
from ._learned import Learned
from ._published import DSQ, DoReFa
from ._quantizer import Binary, Quantizer
from ._ranges import Fixed, MinMax, MovingAverage

__all__ = [
    "DSQ",
    "AqtGrid",
    "Binary",
    "DoReFa",
    "Fixed",
    "FloatGrid",
    "GetBounds",
    "IntGrid",
    "Learned",
    "MinMax",
    "MovingAverage",
    "Quantizer",
]
