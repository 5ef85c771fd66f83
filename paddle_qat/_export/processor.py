"""The kind of processor that a file was timed on."""

from __future__ import annotations

import platform
from pathlib import Path


def processor_kind() -> str:
    """Only Linux tells whether it has VNNI, x86's instructions for 8-bit products."""
    machine, facts = platform.machine(), Path("/proc/cpuinfo")
    if machine.lower() not in ("x86_64", "amd64"):
        return machine
    if not facts.exists():
        return "x86"
    return "x86 with VNNI" if b"vnni" in facts.read_bytes() else "x86 without VNNI"
