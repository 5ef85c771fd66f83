"""A range over a tensor of which each rank holds a part."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from .._kernels import Array, Backend, Learning, QParams, Rounding
from .._paddle.ranks import gather, gather_objects, total


class AcrossShards:
    """A backend whose statistics, and whose gradient for a learned range, span all the shards."""

    def __init__(self, ops: Backend, group_id: int) -> None:
        self._ops, self._groups = ops, [paddle.distributed.get_group(group_id)]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def _gather(self, values: Array) -> Array:
        return self._ops.read(gather(self._ops.as_tensor(values), self._groups))

    def extremes(self, x: Tensor, axis: int | None) -> tuple[Array, Array]:
        low, high = self._ops.extremes(x, axis)
        largest = self._gather(self._ops.concatenate([-low, high])).max(axis=0)
        return -largest[: low.shape[0]], largest[low.shape[0] :]

    def mean_magnitude(self, x: Tensor, axis: int | None) -> Array:
        return self._gather(self._ops.mean_magnitude(x, axis)).mean(axis=0)

    def whole_rows(self, rows: np.ndarray) -> np.ndarray:
        return np.concatenate(gather_objects(rows, self._groups), axis=1)

    def quantize(
        self, x: Tensor, qparams: QParams, axis: int | None, rounding: Rounding, learning: Any
    ) -> Tensor:
        if learning is not None and paddle.is_grad_enabled():
            parameter = learning.parameter.clone()
            parameter.register_hook(lambda gradient: total(gradient, self._groups))
            learning = Learning(parameter, learning.rate)
        return self._ops.quantize(x, qparams, axis, rounding, learning)
