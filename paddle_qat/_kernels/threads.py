"""Splitting a loop over a large tensor among threads.

The loops release the GIL, so plain threads do. Numba's own pools would ignore Paddle's thread
setting, and two of the three hang in a forked ``DataLoader`` worker.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

from .spec import Layout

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


def run(
    loop: Callable[..., Any],
    layout: Layout,
    *arguments: Any,
    merge: Callable[[Any, Any], Any] | None = None,
) -> Any:
    """``loop(*arguments, layout, share)`` for each thread's share, with the results merged."""
    count = 1 if layout[0] * layout[1] * layout[2] < _LEAST_SIZE else _count()
    if count <= 1:
        return loop(*arguments, layout, (0, 1))
    pool = _pool(os.getpid())
    others = [pool.submit(loop, *arguments, layout, (index, count)) for index in range(1, count)]
    try:
        first = loop(*arguments, layout, (0, count))
    finally:  # The loops work on borrowed memory, which must outlive every thread.
        wait(others)
    results = [other.result() for other in others]
    return None if merge is None else functools.reduce(merge, results, first)
