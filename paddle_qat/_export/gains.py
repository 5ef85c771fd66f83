"""An equalised site in the function that is shipped: its gains go into the layers around it.

Each division by the gains is traced, and what multiplies by them again takes the value from before
it. So any other reader gets the right value, and a division that nothing reads is left out.
"""

from __future__ import annotations

import functools

import paddle
from paddle import Tensor, nn
from paddle.autograd.backward_utils import ValueDict

from .._kernels import plain
from .._paddle.compiling import live
from .._paddle.overrides import override
from .._runtime.site import Site
from ..wrappers._weighted import WeightedWrapper


class Gains:
    """Use inside ``temporary_eval``."""

    def __init__(self, layers: dict[str, nn.Layer]) -> None:
        self._before_division = ValueDict()
        calls = (x._ports.calls[0] for x in layers.values() if isinstance(x, WeightedWrapper))
        self.site_behind: dict[nn.Layer, Site] = {
            call.sole_maker: call.source
            for call in calls
            if call.sole_maker is not None and call.source is not None
            if call.source.repairs.gains is not None and call.source.is_on
        }
        """The layers whose weights and biases take in the gains of the site that follows."""

    def lower(self, site: Site) -> None:
        if site.repairs.gains is not None:
            override(site, "scaled", functools.partial(self.scaled, site))
            override(site, "unscaled", functools.partial(self.unscaled, site))

    def unscaled(self, site: Site, y: Tensor) -> Tensor:
        x = y / plain.along(live(site.repairs.gains), y, site.gain_axis).astype(y.dtype)
        self._before_division[x] = site, y
        return x

    def scaled(self, site: Site, x: Tensor) -> Tensor:
        found = self._find(site, x)
        if found is None:
            return x * plain.along(live(site.repairs.gains), x, site.gain_axis).astype(x.dtype)
        return found

    def _find(self, site: Site, x: Tensor) -> Tensor | None:
        if x in self._before_division and self._before_division[x][0] is site:
            return self._before_division[x][1]
        op = x.get_defining_op()
        if op is None or op.name() not in ("pd_op.assign", "pd_op.cast", "pd_op.relu"):
            return None
        found = self._find(site, op.operand_source(0))
        is_rectified = found is not None and op.name() == "pd_op.relu"
        return paddle.nn.functional.relu(found) if is_rectified else found
