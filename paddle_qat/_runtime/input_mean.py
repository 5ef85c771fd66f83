"""Bias correction: what rounding a weight does to its layer's mean output is added back.

The mean of the input comes from ``calibrate``. The correction is worked out from the weight as it
is, so it stays right through training, and the model's own parameters are not touched.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import paddle
from numpy import ndarray
from paddle import Tensor, nn
from paddle.pir.core import _convert_into_value

from .._kernels import plain
from .._paddle import places
from .._paddle.compiling import is_tracing
from .._paddle.state import ExactState


class InputMean(ExactState):
    """For each group of a layer, the mean of what each weight of an output is multiplied by."""

    def __init__(self, layer: nn.Layer) -> None:
        super().__init__()
        weight, self._is_linear = layer.weight, isinstance(layer, nn.Linear)
        groups = 1 if self._is_linear else layer._groups
        inputs = weight.shape[0] if self._is_linear else math.prod(weight.shape[1:])
        # As for a range, only the ratio of the two counts.
        for name, shape in (("sums", [groups, 1, inputs]), ("share", [1])):
            self.register_buffer(name, paddle.to_tensor(np.zeros(shape, "f4"), place=weight.place))

    def is_known(self) -> bool:
        share = self._buffers["share"]
        known = {} if places.is_on_cpu(share) else self.host_copies
        if "share" not in known:
            known["share"] = bool(share.numpy()[0] > 0)
        return bool(known["share"])

    def store(self, mean: ndarray) -> None:
        self.sums.set_value(mean.astype(np.float32).reshape(self.sums.shape))
        self.share.set_value(np.ones(1, np.float32))
        self.host_copies.clear()

    def response(self, weight: Tensor) -> Tensor:
        """The mean of each output, for that weight."""
        state: Any = (self._buffers[name] for name in ("sums", "share"))
        sums, share = map(_convert_into_value, state) if is_tracing() else state
        weight = plain.detached(weight).astype("float32")
        if self._is_linear:
            return paddle.matmul(sums.flatten(), weight) / share
        rows = weight.reshape([sums.shape[0], -1, sums.shape[2]])
        return paddle.matmul(rows, sums, transpose_y=True).flatten() / share
