"""Splitting a loop over a large tensor among threads.

The loops release the GIL, so plain threads do. Numba's own pools would ignore Paddle's thread
setting, and two of the three hang in a forked ``DataLoader`` worker.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from numpy import ndarray

# Below this many elements, waking a thread costs more than it saves.
_LEAST_SIZE = 1 << 20
# A few threads already use all of the memory's bandwidth.
_MOST_THREADS = 8


def _count() -> int:
    """Paddle sets the variable to 1 when it is imported, unless the user has set it."""
    text = os.environ.get("OMP_NUM_THREADS", "1").partition(",")[0].strip()
    return min(int(text), _MOST_THREADS) if text.isdecimal() else 1


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Threads do not survive a fork, so each process has its own."""
    return ThreadPoolExecutor(_MOST_THREADS - 1, "paddle_qat")


def are_worth_it(size: int) -> bool:
    return size >= _LEAST_SIZE and _count() > 1


def over_parts(
    loop: Callable[..., Any], arrays: tuple[Any, ...], options: tuple[Any, ...] = ()
) -> list[Any]:
    """Run ``loop`` on parts of arrays of the shape ``[1, 1, size]``; some may be ``None``."""
    size, count = arrays[0].size, _count()

    def run_part(index: int) -> Any:
        part = slice(size * index // count, size * (index + 1) // count)
        pieces = (None if a is None else a.ravel()[part].reshape(1, 1, -1) for a in arrays)
        return loop(*pieces, *options)

    others = [_pool(os.getpid()).submit(run_part, index) for index in range(1, count)]
    try:
        first = run_part(0)
    finally:  # The arrays are borrowed memory, which must outlive every thread.
        results = [other.result() for other in others]
    return [first, *results]


def run(loop: Callable[..., Any], arrays: tuple[Any, ...], options: tuple[Any, ...] = ()) -> None:
    first: ndarray = arrays[0]
    if first.shape[1] == 1 and are_worth_it(first.size):
        over_parts(loop, arrays, options)
    else:
        loop(*arrays, *options)
