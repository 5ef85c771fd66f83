"""Interleaved timing, so that a noisy machine slows every contender alike."""

from __future__ import annotations

import platform
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from paddle_qat import _kernels


def interleaved(
    contenders: dict[str, Callable[[], object]], rounds: int, warm_up: int = 3
) -> dict[str, np.ndarray]:
    """The seconds that each contender took in each round."""
    seconds = {name: np.zeros(rounds) for name in contenders}
    order = list(contenders)
    shuffler = np.random.default_rng(0)
    for round_index in range(-warm_up, rounds):
        shuffler.shuffle(order)
        for name in order:
            start = time.perf_counter()
            contenders[name]()
            if round_index >= 0:
                seconds[name][round_index] = time.perf_counter() - start
    return seconds


def ratio(numerator: np.ndarray, denominator: np.ndarray) -> str:
    """The median of the rounds' ratios, and their quartiles."""
    low, median, high = np.percentile(numerator / denominator, [25, 50, 75])
    return f"{median:.2f} ({low:.2f} to {high:.2f})"


@contextmanager
def plain_ops() -> Iterator[None]:
    """Use the plain-ops kernel, within a process that also times the fused one."""
    original = _kernels._cpu_backend
    _kernels._cpu_backend = lambda: _kernels.plain
    try:
        yield
    finally:
        _kernels._cpu_backend = original


def processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    if not cpuinfo.exists():
        return platform.processor()
    text = cpuinfo.read_text()
    names = (line.partition(": ")[2] for line in text.splitlines() if line.startswith("model name"))
    return next(names, platform.machine()) + (" with VNNI" if "vnni" in text else "")
