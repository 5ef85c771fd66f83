"""Hooks that open the groups of ranges for each pass of a model on plain ops."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from paddle import nn

from .._kernels import backend_for, plain
from .._paddle.compiling import entry_point, is_tracing
from .._paddle.hooks import add_hook
from .._paddle.precision import without_auto_cast
from .._paddle.recompute import is_recomputing
from .._paddle.threads import PerThread
from ..quantizers import Quantizer
from ..quantizers._batched import BatchedRanges, kind_of
from .site import Site


class RangeBatching:
    _groups: PerThread[list[BatchedRanges]] = PerThread(lambda _: [])

    def __init__(self, sites: list[Site]) -> None:
        self._sites = sites

    def attach(self, model: nn.Layer) -> None:
        """After the hooks that keep ranks equal, so that these close before those end."""
        add_hook(model, self.begin, pre=True, first=False)
        add_hook(model, self.end, pre=False, first=True, always=True)

    @entry_point
    def begin(self, model: nn.Layer, args: Any, kwargs: Any = None) -> None:
        if is_tracing() or backend_for(self._sites[0]._buffers["format"]) is not plain:
            return
        self._close(keeps_updates=False)  # Paddle 3.0 calls no hook after a pass that raised.
        if not is_recomputing():
            without_auto_cast(self._open)

    @entry_point
    def end(self, model: nn.Layer, args: Any, output: Any) -> None:
        if not is_tracing() and self._groups:
            without_auto_cast(self._close, True)

    def _open(self) -> None:
        members: dict[Any, list[Quantizer]] = defaultdict(list)
        for site in self._sites:
            quantizer = site._sub_layers["quantizer"]
            if site.is_on and type(quantizer) is Quantizer and (kind := kind_of(quantizer)):
                members[kind].append(quantizer)
        self._groups = [kind[0](quantizers) for kind, quantizers in members.items()]

    def _close(self, keeps_updates: bool) -> None:
        groups, self._groups = self._groups, []
        for group in groups:
            group.close(keeps_updates)
