"""Turning what users call batches into calls of the model."""

from __future__ import annotations

import os
import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
import paddle
from paddle import nn
from tqdm.auto import tqdm

from .._checks import add_context
from .._paddle.structure import as_arguments, as_tensors, forward_signature, map_leaves, shapes_of
from .._plugin import Plugin

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass
class _Array:
    values: np.ndarray


class Spool:
    """Nested tensors on disk, so that memory does not grow with their number."""

    def __init__(self, file: IO[bytes], place: Any = None) -> None:
        self._file, self._place = file, place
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
        part = Spool(self._file, self._place)
        part._starts = [self._starts[index] for index in indices]
        return part


def calls_from(model: nn.Layer, batches: Any) -> Iterator[Arguments]:
    """A ``Spool`` holds calls already."""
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
    is_empty = True
    for batch in batches:
        is_empty = False
        yield _without_labels(model, as_tensors(batch))
    if is_empty:
        raise ValueError(
            "batches is empty. A generator is spent after one use: pass a list or a DataLoader, "
            "or make a new generator."
        )


@contextmanager
def repeatable_calls(
    model: nn.Layer, batches: Any, repeats: bool
) -> Iterator[Callable[[], Iterable[Arguments]]]:
    """A function that goes through the batches. A generator's are kept on disk if they repeat."""
    total = len(batches) if isinstance(batches, (list, tuple, Spool)) else None

    def with_progress(source: Any) -> Iterable[Arguments]:
        return tqdm(calls_from(model, source), "batches", total, leave=False, delay=5)

    if not (repeats and isinstance(batches, Iterator)):
        yield lambda: with_progress(batches)
        return
    with tempfile.TemporaryFile() as file:
        spool = Spool(file)
        for call in calls_from(model, batches):
            spool.append(call)
        yield lambda: with_progress(spool)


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
    args, kwargs = call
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
