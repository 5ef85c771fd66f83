"""Tensors that wait in a temporary file once a bounded amount of memory is used up."""

from __future__ import annotations

import tempfile
import weakref
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import IO, Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

_LEAST_BYTES_ON_DISK, _BYTES_FOR_BACKWARD = 1 << 16, 64 << 20


def temporary_file(owner: object) -> IO[bytes]:
    """It lasts as long as ``owner``."""
    file = tempfile.TemporaryFile()  # noqa: SIM115
    weakref.finalize(owner, file.close)
    return file


class OnDisk(NamedTuple):
    start: int
    place: Any


class TensorStore:
    def __init__(self, room: int) -> None:
        self._room, self._end = room, 0
        self._file: IO[bytes] | None = None

    def put(self, x: Tensor, copies: bool) -> Tensor | OnDisk:
        size = int(x.size) * x.element_size()
        if size <= max(self._room, _LEAST_BYTES_ON_DISK):
            self._room -= size
            return x.detach().clone() if copies else x.detach()
        if self._file is None:
            self._file = temporary_file(self)
        start = self._file.seek(self._end)
        np.save(self._file, x.numpy())
        self._end = self._file.tell()
        return OnDisk(start, x.place)

    def get(self, kept: Tensor | OnDisk) -> Tensor:
        if not isinstance(kept, OnDisk):
            return kept
        assert self._file is not None
        self._file.seek(kept.start)
        return paddle.to_tensor(np.load(self._file), place=kept.place)


def saved_tensors_spilled(parameters: Iterable[Tensor]) -> AbstractContextManager[None]:
    """What a forward pass saves for backward takes a bounded amount of memory."""
    store, resident = TensorStore(_BYTES_FOR_BACKWARD), {p.data_ptr() for p in parameters}

    def pack(x: Tensor) -> Tensor | OnDisk:
        # Paddle puts a view's strides and offset back on what it is given.
        is_whole = x._is_initialized() and x.is_contiguous() and not x.offset
        return store.put(x, False) if is_whole and x.data_ptr() not in resident else x.detach()

    return paddle.autograd.saved_tensors_hooks(pack, store.get)


def spilled_gradients(loss: Tensor, wanted: list[Tensor], others: list[Tensor]) -> list[Any]:
    """As from ``paddle.grad``, which would keep all that it reads back until it ends.

    ``others`` are the graph's further leaves. Every ``grad`` is left as it was.
    """

    def taken(x: Tensor) -> Tensor | None:
        gradient = None if x.grad is None else x.grad.clone()
        x.clear_gradient(False)
        return gradient

    leaves = {id(x): x for x in (*wanted, *others) if not x.stop_gradient}.values()
    earlier = [taken(x) for x in leaves]
    try:
        loss.backward()
        return [taken(x) for x in wanted]
    finally:
        for x, gradient in zip(leaves, earlier):
            x.clear_gradient(False)
            if gradient is not None:
                x.grad = gradient
