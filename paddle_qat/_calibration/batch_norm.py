"""Re-estimating BatchNorm statistics on the quantized model."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import paddle
from paddle import Tensor, nn

from .._checks import check_model
from .._paddle.layers import (
    activation_of,
    epsilon_of,
    is_batch_norm,
    is_channel_last,
    moving_statistics,
)
from .._paddle.overrides import replace_forward
from .._paddle.ranks import replica_groups, total
from .._paddle.snapshot import eager, temporary_eval
from .._paddle.structure import first_argument
from .batches import calls_from, count_of, run_batch
from .progress import progress


class _Estimator:
    """Stands in for a BatchNorm's forward: normalises by the batch, and pools its statistics."""

    def __init__(self, norm: nn.Layer) -> None:
        self._norm = norm
        self.count = 0
        self._sum: Any = 0.0
        self._squares: Any = 0.0

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        x, norm = first_argument(args, kwargs), self._norm
        if (fold := getattr(norm, "_fold", None)) is not None:
            fold.take(x)
        axis = x.ndim - 1 if is_channel_last(norm) else 1
        rows = x.astype("float64").moveaxis(axis, -1).reshape([-1, x.shape[axis]])
        finite = rows[rows.isfinite().all(axis=1)]
        if not finite.shape[0]:
            return x
        self.count += finite.shape[0]
        self._sum += finite.sum(axis=0)
        self._squares += finite.square().sum(axis=0)
        # All that was seen so far, so that small batches work too.
        mean, variance = self.statistics()
        gain = (variance + epsilon_of(norm)).rsqrt()
        gain = gain if norm.weight is None else gain * norm.weight.astype("float64")
        shift = -mean * gain if norm.bias is None else norm.bias.astype("float64") - mean * gain
        shape = [-1 if dim == axis else 1 for dim in range(x.ndim)]
        gain, shift = (part.astype(x.dtype).reshape(shape) for part in (gain, shift))
        return activation_of(norm, x * gain + shift)

    def merge(self, groups: list[Any]) -> None:
        zeros = paddle.zeros_like(moving_statistics(self._norm)[0], "float64")
        rows = total(
            paddle.stack([zeros + self.count, zeros + self._sum, zeros + self._squares]), groups
        )
        self.count, self._sum, self._squares = int(rows[0, 0].item()), rows[1], rows[2]

    def statistics(self) -> tuple[Tensor, Tensor]:
        mean = self._sum / self.count
        return mean, (self._squares / self.count - mean.square()).clip(min=0)


def reestimate_batch_norm(model: nn.Layer, batches: Iterable[Any]) -> nn.Layer:
    """Replace the BatchNorm statistics by those of the final weights on ``batches``.

    At low bits, weights flip between levels until training stops, so moving averages describe
    earlier networks. Call this after training, with shuffled training batches in the forms that
    ``calibrate`` takes. Nothing else changes. Returns the model.

    Examples:
        >>> model = reestimate_batch_norm(paddle.nn.BatchNorm1D(1), [paddle.full([4, 1], 3.0)])
        >>> model._mean.tolist()
        [3.0]
    """
    check_model(model)
    norms = [layer for layer in model.sublayers(include_self=True) if is_batch_norm(layer)]
    if not norms:
        raise ValueError(f"This {type(model).__name__} has no BatchNorm to re-estimate.")
    estimators = {norm: _Estimator(norm) for norm in norms}
    with temporary_eval(model), eager(), paddle.no_grad():
        for norm, estimator in estimators.items():
            replace_forward(norm, estimator)
        for index, call in enumerate(
            progress(calls_from(model, batches), "batches", count_of(batches))
        ):
            run_batch(model, index, call)
    for norm, estimator in estimators.items():
        estimator.merge(replica_groups())
        if estimator.count:
            for stored, value in zip(moving_statistics(norm), estimator.statistics()):
                stored.set_value(value.astype(stored.dtype))
    return model
