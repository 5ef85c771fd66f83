"""The ranks that train one model on different data, and what passes between them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import paddle
from paddle import Tensor, distributed
from paddle.distributed import fleet

_is_alone: ContextVar[bool] = ContextVar("is_alone", default=False)


@contextmanager
def alone() -> Iterator[None]:
    """For what one rank may do without the others."""
    token = _is_alone.set(True)
    try:
        yield
    finally:
        _is_alone.reset(token)


def replica_groups() -> list[Any]:
    """Under fleet, tensor and pipeline ranks hold other parts of the model, not copies of it."""
    if not distributed.is_initialized() or distributed.get_world_size() == 1 or _is_alone.get():
        return []
    topology = getattr(fleet.fleet, "_hcg", None)
    if topology is None:
        return [None]
    groups = topology.get_data_parallel_group(), topology.get_sharding_parallel_group()
    return [group for group in groups if group is not None and group.nranks > 1]


def gather(x: Tensor, groups: list[Any]) -> Tensor:
    """``[ranks, size]`` from each rank's ``[size]``.

    Gathering, unlike reducing, lets one collective carry maxima and sums, and treats NaN alike on
    every backend.
    """
    rows = x.reshape([1, -1])
    for group in groups:
        parts: list[Tensor] = []
        distributed.all_gather(parts, rows, group)
        rows = paddle.concat(parts)
    return rows


def gather_objects(value: Any, groups: list[Any]) -> list[Any]:
    values = [value]
    for group in groups:
        parts: list[Any] = []
        distributed.all_gather_object(parts, values, group)
        values = [item for part in parts for item in part]
    return values


def total(x: Tensor, groups: list[Any]) -> Tensor:
    x = x.clone()
    for group in groups:
        distributed.all_reduce(x, group=group)
    return x
