"""Making Paddle's CUDA build do as the CPU build, where that decides a model's sites or file.

The CUDA build has fused ops for some functions, and chooses an attention kernel by the GPU. People
train on one build and export on the other, so both must show the same ops.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import paddle
from paddle.base import core

from .replacing import Replacement, replaced

_ATTENTION_CHOOSERS = ("select_sdp_for_sdpa", "_select_sdp", "_select_sdp_for_sdpa")


class _WithoutCuda:
    """Stands for ``paddle``, or its ``core``, in a module that asks it for the build."""

    def __init__(self, module: Any) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._module, name)
        return _WithoutCuda(value) if name == "core" else value

    @staticmethod
    def is_compiled_with_cuda() -> bool:
        return False

    is_compiled_with_rocm = is_compiled_with_cuda


def _in_plain_ops(*args: Any) -> str:
    return "math"


def _without_cuda(*names: str) -> list[Replacement]:
    return [(sys.modules[name], "paddle", _WithoutCuda(paddle)) for name in names]


def functions_in_parts() -> list[Replacement]:
    """``var``, ``std``, ``nansum`` and attention, whose parts may have sites."""
    modules = (sys.modules.get(f"paddle.nn.functional.{x}") for x in ("sdpa", "flash_attention"))
    choosers = [(x, name) for x in modules for name in _ATTENTION_CHOOSERS if hasattr(x, name)]
    return [
        *_without_cuda("paddle.tensor.stat", "paddle.tensor.math"),
        *((module, name, _in_plain_ops) for module, name in choosers),
    ]


def as_the_cpu_build() -> AbstractContextManager[None]:
    """For a trace. Training keeps the fused Linear and the depthwise kernels."""
    convolutions = sys.modules["paddle.nn.functional.conv"]
    return replaced(
        [
            *functions_in_parts(),
            *_without_cuda("paddle.nn.functional.common"),
            (convolutions, "is_compiled_with_cuda", _WithoutCuda.is_compiled_with_cuda),
        ]
    )


@contextmanager
def true_float32() -> Iterator[None]:
    """cuDNN's default, TF32, keeps ten bits of each operand. Only a CUDA build has the switches."""
    with contextlib.ExitStack() as stack:
        for library in ("cudnn", "cublas"):
            if hasattr(core, f"get_{library}_switch"):
                switch = getattr(core, f"set_{library}_switch")
                stack.callback(switch, getattr(core, f"get_{library}_switch")())
                switch(False)
            if (flag := f"FLAGS_{library}_allow_tf32") in core.globals():
                stack.callback(paddle.set_flags, paddle.get_flags(flag))
                paddle.set_flags({flag: False})
        yield
