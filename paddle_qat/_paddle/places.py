"""Where a tensor lives. Tests and benchmarks replace this to take a device's ways on the CPU."""

from __future__ import annotations

from paddle import Tensor


def is_on_cpu(x: Tensor) -> bool:
    return x.place.is_cpu_place()
