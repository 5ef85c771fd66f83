"""Choosing the scales of 8-bit weights by the error of their layer's output.

A slightly wider range rounds a channel's weights quite differently. Where inputs are alike, as
neighbouring pixels are, some of those roundings cancel far better than others. The weights stay.
"""

from __future__ import annotations

import numpy as np
from paddle import Tensor

from .._kernels import plain
from .._paddle.ranks import replica_groups
from .._paddle.structure import as_array
from ..quantizers._ranges import TunedMinMax
from ..wrappers._operands import KernelMath
from ..wrappers._weighted import WeightedWrapper
from .layer_rounding import before_channel_scales
from .moments import Moments, as_matrices

_WIDENINGS = np.linspace(0, 0.12, 31, dtype=np.float32)
_MOST_INPUTS = 1200
"""The errors of more than these average out, whatever the scale."""
_ENOUGH_EXAMPLES = 32
_DAMPING = 0.01


class Widening:
    def __init__(self, layer: WeightedWrapper) -> None:
        self._layer, self._moments, self._examples = layer, Moments(layer), 0

    @staticmethod
    def suits(layer: WeightedWrapper) -> bool:
        site = layer.weight_site
        if site is None or site.preprocess is not None or not layer._is_stock():
            return False
        is_tuned = isinstance(getattr(site.quantizer, "range", None), TunedMinMax)
        return is_tuned and Moments.sizes(layer)[1] <= _MOST_INPUTS

    def add(self, x: Tensor) -> None:
        if self._examples < _ENOUGH_EXAMPLES or self._moments.count < _MOST_INPUTS:
            self._examples += x.shape[0]
            self._moments.add(x)

    def choose(self) -> None:
        layer, moments = self._layer, self._moments
        if groups := replica_groups():
            moments.merge(groups)
        if not moments.count or layer.weight_site is None:
            return
        # The mean error is taken back in the bias.
        (seconds,) = before_channel_scales(layer, [moments.second(0, True)], moments.blocks)
        diagonal = np.einsum("gkk->gk", seconds)
        # Few samples leave out some ways in which inputs vary.
        diagonal *= 1 + _DAMPING + diagonal.shape[1] / moments.count
        factor, quantizer = KernelMath(layer).weight_factor(), layer.weight_site.quantizer
        weight = layer.weight.detach().astype("float32")
        weight = weight if factor is None else weight * factor.detach().astype("float32")
        bare = quantizer.grid.fit(plain, *quantizer.range.bare_ends(plain, weight)).scale
        matrices, seconds = as_matrices(layer, as_array(weight)), seconds.astype(np.float32)
        scales = np.maximum(as_array(bare), 1e-30).reshape(*matrices.shape[:2], 1)

        def loss(widening: np.float32) -> np.ndarray:
            scale = scales * (1 + widening)
            errors = np.rint(matrices / scale) * scale - matrices
            return np.einsum("goi,goi->go", errors @ seconds, errors).ravel()

        best = np.nan_to_num([loss(widening) for widening in _WIDENINGS]).argmin(axis=0)
        quantizer.range.widening.set_value(_WIDENINGS[best])
