"""Low-rank adapters, such as LoRA: the weight is rounded together with them, and ships as one.

The user's code computes in float, so the adapters train as before, dropout included. What it does
to an identity matrix is the merged weight, however it is spelled, and the rounding of that is
added.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

from .._kernels import plain
from .._paddle.attributes import get_own, pop_own, set_own
from .._paddle.compiling import entry_point, is_tracing, live, traceable
from .._paddle.interception import handled_by
from .._paddle.precision import exact
from .._paddle.structure import first_argument, is_float_tensor
from .._paddle.threads import PerThread
from ._base import Wrapper
from ._merged import add_rounding, is_the_same

_PROBE_SCALES = (1, 1e2, 1e4, 1e8)
_LARGEST_IN_HALF = 1e2


class Adapter:
    """``block`` computes ``base``, a Linear, plus a correction. It may be that Linear itself."""

    is_inside = PerThread(lambda _: False)
    """Whether the user's own code of the block is running."""
    is_called = PerThread(lambda _: False)
    """Whether the block was called, and not only its Linear."""
    _held = True
    stands_alone = False
    """Whether the merged weight is in place, and the user's code need not run."""
    is_checked = False
    """Whether eager passes run the user's code even so, and compare."""
    is_refuted = False
    """Whether such a pass has shown that the block is no Linear."""

    def __init__(self, block: nn.Layer, base: nn.Linear) -> None:
        self.block, self.base = block, base

    def in_float(self, x: Tensor) -> Any:
        forward = getattr(type(self.block), "_float_class", type(self.block)).forward
        self.is_inside = True
        try:
            with handled_by(None), self.unmerged():
                return traceable(forward.__get__(self.block))(x)
        finally:
            self.is_inside = False

    @exact
    def _evaluated(self, x: Tensor) -> Any:
        modes = {layer: layer.training for layer in self.block.sublayers(include_self=True)}
        try:
            for layer in modes:
                set_own(layer, training=False)
            with paddle.no_grad():
                return self.in_float(x)
        finally:
            for layer, training in modes.items():
                set_own(layer, training=training)

    def merged_weight(self) -> Tensor:
        weight, bias = self.base._parameters["weight"], self.base.bias
        merged = self._evaluated(paddle.eye(weight.shape[0]).astype(weight.dtype))
        return plain.detached(merged if bias is None else merged - live(bias))

    def holds(self) -> bool:
        """Whether the block is a Linear with the merged weight. A clip shows on large inputs."""
        weight = self.base._parameters["weight"]
        scales = np.minimum(
            _PROBE_SCALES, _LARGEST_IN_HALF if weight.dtype == paddle.float16 else np.inf
        )
        values = np.random.default_rng(0).standard_normal((len(scales), 3, weight.shape[0]))
        values = (values * scales[:, None, None]).astype(np.float32)
        x = paddle.to_tensor(values, place=weight.place).astype(weight.dtype)
        y = self._evaluated(x)
        if not is_float_tensor(y) or y.shape != [*x.shape[:2], weight.shape[1]]:
            return False
        linear = nn.functional.linear(x, self.merged_weight(), self.base.bias)
        return all(map(is_the_same, y, linear))

    @contextmanager
    def _merged(self) -> Iterator[None]:
        set_own(self.base, weight=self.merged_weight())
        try:
            yield
        finally:
            pop_own(self.base, "weight")

    @contextmanager
    def unmerged(self) -> Iterator[None]:
        merged = pop_own(self.base, "weight")
        try:
            yield
        finally:
            if merged is not None:
                set_own(self.base, weight=merged)

    def run(self, x: Tensor, quantized: Callable[[], Tensor]) -> Tensor | None:
        """The block's result, from ``quantized()`` of its Linear. ``None`` if it is no Linear
        now."""
        if self.is_refuted:
            return None
        if self.stands_alone and (is_tracing() or not self.is_checked):
            return quantized()
        if self.stands_alone:
            y = add_rounding(self.base, self.in_float(x), x, quantized, True)
            self.is_refuted = y is None
            return y
        if is_tracing() and not self._held:
            return None
        total = self.in_float(x)
        with self._merged():
            y = add_rounding(self.base, total, x, quantized, not self.block.training)
        self._held = y is not None and (self._held or not self.block.training)
        return y


@contextmanager
def adapters_merged(model: nn.Layer, is_checked: bool = False) -> Iterator[list[Adapter]]:
    """For a while in which no weight changes, each adapted Linear has its merged weight."""
    merged = []
    with ExitStack() as stack:
        for layer in model.sublayers(include_self=True):
            adapter = get_own(layer, "_adapter")
            if adapter and adapter.base is layer and not adapter.stands_alone and adapter.holds():
                stack.enter_context(adapter._merged())
                switches = dict.fromkeys(("stands_alone", "is_checked", "is_refuted"), False)
                stack.callback(vars(adapter).update, switches)
                adapter.stands_alone, adapter.is_checked = True, is_checked
                merged.append(adapter)
        yield merged


class AdaptedBlock(Wrapper):
    """A layer that holds a Linear and its adapters. The Linear's wrapper does the work."""

    _adapter: Adapter

    @entry_point
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        adapter = self._adapter
        if len(args) + len(kwargs) != 1:
            return self._float_forward({}, args, kwargs)
        adapter.is_called = True
        try:
            return adapter.base(first_argument(args, kwargs))
        finally:
            adapter.is_called = False
