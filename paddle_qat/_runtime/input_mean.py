"""Bias correction: what rounding does to a layer's mean output is added back.

The means of the input come from ``calibrate``. The correction is worked out from the weight as it
is, unless the weight's site holds one. The model's own parameters are not touched.
"""

from __future__ import annotations

import math

import numpy as np
import paddle
from numpy import ndarray
from paddle import Tensor, nn

from .._kernels import fused_kernel_for, plain
from .._paddle import places
from .._paddle.compiling import live
from .._paddle.layers import conv_settings
from .._paddle.state import ExactState


class InputMean(ExactState):
    """For each group of a layer, the mean of what each weight of an output is multiplied by."""

    def __init__(self, layer: nn.Layer) -> None:
        super().__init__()
        weight, self._is_linear = layer.weight, isinstance(layer, nn.Linear)
        groups = 1 if self._is_linear else conv_settings(layer).groups
        inputs = weight.shape[0] if self._is_linear else math.prod(weight.shape[1:])
        # As for a range, only the ratio to the share counts. The drift is float's mean less this.
        rows = [groups, 1, inputs]
        for name, shape in (("sums", rows), ("share", [1]), ("drift", rows)):
            self.register_buffer(name, paddle.to_tensor(np.zeros(shape, "f4"), place=weight.place))

    def is_known(self) -> bool:
        share = self._buffers["share"]
        known = {} if places.is_on_cpu(share) else self.host_copies
        if "share" not in known:
            known["share"] = bool(share.numpy()[0] > 0)
        return bool(known["share"])

    def store(self, mean: ndarray, in_float: ndarray) -> None:
        for buffer, values in ((self.sums, mean), (self.drift, in_float - mean)):
            buffer.set_value(values.astype(np.float32).reshape(buffer.shape))
        self.share.set_value(np.ones(1, np.float32))
        self.host_copies.clear()

    def clear(self) -> None:
        for buffer in self._buffers.values():
            buffer.set_value(np.zeros(buffer.shape, np.float32))
        self.host_copies.clear()

    def correction(self, weight: Tensor, rounded: Tensor) -> Tensor:
        """The mean of each output in float, less that with the rounded weight and input."""
        kernel = None if self._is_linear else fused_kernel_for(weight)
        state = [self._buffers[name] for name in ("sums", "share", "drift")]
        is_plain = weight.dtype == rounded.dtype == paddle.float32 and rounded.is_contiguous()
        shifts = kernel.mean_shifts(weight, rounded, state) if kernel and is_plain else None
        if shifts is not None:
            return shifts
        sums, share, drift = map(live, state)
        weight, rounded = (plain.detached(x).astype("float32") for x in (weight, rounded))
        return (self._response(weight - rounded, sums) + self._response(weight, drift)) / share

    def _response(self, weight: Tensor, means: Tensor) -> Tensor:
        if self._is_linear:
            return paddle.matmul(means.flatten(), weight)
        rows = weight.reshape([means.shape[0], -1, means.shape[2]])
        return paddle.matmul(rows, means, transpose_y=True).flatten()
