"""Turning what users call batches into calls of the model."""

from __future__ import annotations

import math
import os
import pickle
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
import paddle
from paddle import nn

from .._checks import add_context
from .._paddle.spilling import temporary_file
from .._paddle.structure import (
    as_arguments,
    as_tensors,
    copied,
    forward_signature,
    map_leaves,
    shapes_of,
    tensors_in,
)
from .._plugin import Plugin

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

MOST_BATCHES, MOST_BYTES = 1000, 1 << 30
"""What is read of a stream. No more bytes than that are ever kept on disk."""


@dataclass
class _Array:
    values: np.ndarray


class Spool:
    """Nested tensors on disk, so that memory does not grow with their number."""

    def __init__(self, place: Any = None, whole: Spool | None = None) -> None:
        self._place, self._whole = place, whole
        self._file: IO[bytes] = temporary_file(self) if whole is None else whole._file
        self._starts: list[int] = []

    def __len__(self) -> int:
        return len(self._starts)

    def append(self, item: Any) -> None:
        self._starts.append(self._file.seek(0, os.SEEK_END))
        stored = map_leaves(item, lambda _, x: _Array(x.numpy()) if paddle.is_tensor(x) else x)
        pickle.dump(stored, self._file)

    def __getitem__(self, index: int) -> Any:
        def restore(_: Any, x: Any) -> Any:
            return paddle.to_tensor(x.values, place=self._place) if isinstance(x, _Array) else x

        self._file.seek(self._starts[index])
        return map_leaves(pickle.load(self._file), restore)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def part(self, indices: Iterable[int]) -> Spool:
        part = Spool(self._place, self)
        part._starts = [self._starts[index] for index in indices]
        return part


def calls_from(model: nn.Layer, batches: Any, warns: bool = True) -> Iterator[Arguments]:
    """A ``Spool`` holds calls already. ``warns`` is of a stream that is cut short."""
    if isinstance(batches, Spool):
        yield from batches
        return
    if isinstance(batches, (paddle.Tensor, np.ndarray, Mapping)):
        batches = [batches]  # One batch: iterating over it would take its first axis or its keys.
    if isinstance(batches, (str, bytes, paddle.io.Dataset)) and not isinstance(
        batches, paddle.io.IterableDataset
    ):
        raise TypeError(
            f"batches must yield batches, but a {type(batches).__name__} does not. "
            "Wrap a Dataset in paddle.io.DataLoader."
        )
    if not isinstance(batches, Iterable):
        raise TypeError(
            "batches must be a list, generator or DataLoader of input batches, "
            f"got {type(batches).__name__}."
        )
    is_stream, count, size = count_of(batches) is None, 0, 0
    for batch in batches:
        if is_stream and (count == MOST_BATCHES or size > MOST_BYTES):
            if warns:
                warnings.warn(
                    f"Only the first {count} batches were read: a stream may be endless, so it is "
                    f"cut at {MOST_BATCHES} batches or {MOST_BYTES >> 30} GB. A list or a "
                    "DataLoader with a length is read whole.",
                    stacklevel=2,
                )
            return
        call = _without_labels(model, as_tensors(batch))
        count, size = count + 1, size + bytes_of(call)
        yield call
    if not count:
        raise ValueError(
            "batches is empty. A generator is spent after one use: pass a list or a DataLoader, "
            "or make a new generator."
        )


def repeatable(model: nn.Layer, batches: Any) -> Any:
    """Batches that can be read again. Those of a generator are kept on disk."""
    if not isinstance(batches, Iterator):
        return batches
    spool = Spool()
    for call in calls_from(model, batches):
        spool.append(call)
    return spool


def count_of(batches: Any) -> int | None:
    if isinstance(batches, (paddle.Tensor, np.ndarray, Mapping)):
        return 1
    try:
        return len(batches)
    except (TypeError, ValueError, RuntimeError):  # As for a DataLoader of an IterableDataset.
        return None


def bytes_of(call: Arguments) -> int:
    return sum(math.prod(x.shape) * x.element_size() for x in tensors_in(call).values())


def _without_labels(model: nn.Layer, batch: Any) -> Arguments:
    """Drop what ``forward`` has no place for."""
    parameters = forward_signature(model).parameters
    if isinstance(batch, dict) and not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        named = {key: value for key, value in batch.items() if key in parameters}
        args, kwargs = as_arguments(model, named)
        return (args, kwargs) if kwargs else ((batch,), {})
    if isinstance(batch, (tuple, list)):
        kinds = [p for p in parameters.values() if p.kind not in (p.KEYWORD_ONLY, p.VAR_KEYWORD)]
        if isinstance(model, Plugin):
            return (batch[0],), {}
        if not any(p.kind is p.VAR_POSITIONAL for p in kinds):
            # A label must not land in an optional switch such as ``return_features=False``.
            takes = sum(p.default is p.empty or p.default is None for p in kinds)
            return tuple(batch[: max(takes, 1)]), {}
    return as_arguments(model, batch)


def run_batch(model: nn.Layer, index: int, call: Arguments) -> Any:
    args, kwargs = copied(call)
    try:
        return model(*args, **kwargs)
    except Exception as error:
        add_context(
            error,
            f"This came from running {type(model).__name__} on batch {index}, as inputs of shapes "
            f"{shapes_of(args, kwargs)}. A batch is a tensor or array with its batch axis, or a "
            "tuple or dict of forward's arguments. The model is unchanged.",
        )
        raise
