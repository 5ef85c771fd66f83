"""Quantizers for the ``weight_quantize_layer`` and ``act_quantize_layer`` slots, or alone."""

from ._grids import IntGrid
from ._learned import Learned
from ._quantizer import Quantizer
from ._ranges import Fixed, MinMax, MovingAverage

__all__ = ["Fixed", "IntGrid", "Learned", "MinMax", "MovingAverage", "Quantizer"]
