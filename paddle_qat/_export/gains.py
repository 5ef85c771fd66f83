"""Gains in the function that is shipped: they go into the layers around their sites.

Each division by gains is traced. What multiplies by them again repeats the ops in between on the
value from before the division. So any other reader gets the right value, and a division that
nothing reads is left out.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import paddle
from numpy import ndarray
from paddle import Tensor
from paddle.autograd.backward_utils import ValueDict

from .._paddle.attributes import get_own
from .._paddle.compiling import is_in_scope, is_tracing, live
from .._paddle.overrides import override
from .._paddle.programs import repeated
from .._paddle.structure import as_array
from .._runtime.ports import ports_of
from .._runtime.repairs import GainGroup
from .._runtime.site import Site
from ..wrappers._weighted import WeightedWrapper
from .capture import op_name

_ELEMENTWISE = ("assign", "cast", "dropout", "leaky_relu", "relu")
_SPATIAL = ("bicubic_interp", "bilinear_interp", "nearest_interp", "pool2d", "pool3d")
_RESHAPES = ("flatten", "reshape", "squeeze", "unsqueeze")


def gains_of(site: Site) -> ndarray | None:
    gains = site.repairs.gains
    return None if gains is None or not site.is_on else as_array(gains)


class Gains:
    """Use inside ``temporary_eval``."""

    def __init__(self, sites: list[Site]) -> None:
        self._scaled = ValueDict()
        """For a traced value, what it is when scaled, by axis and gains."""
        self._of_groups: dict[GainGroup, ndarray] = {}
        self._of_makers = {get_own(site, "_sole_maker"): gains_of(site) for site in sites}
        for site, (group, index) in ((x, x.tied) for x in reversed(sites) if x.tied and x.is_on):
            gains = gains_of(site)
            whole = self._of_groups.setdefault(group, np.ones(group.size, np.float32))
            whole[index] = 1 if gains is None else gains

    def taken_in_by(self, layer: WeightedWrapper) -> ndarray | None:
        """What the layer's kernel multiplies its result by, for the sites that follow."""
        tied = ports_of(layer).calls[0].result_channels
        whole = tied and self._of_groups.get(tied.group)
        if tied and whole is not None and (whole[tied.places] != 1).any():
            return whole[tied.places]
        return self._of_makers.get(layer)

    def lower(self, site: Site) -> None:
        if (gains := gains_of(site)) is not None:
            override(site, "scaled", functools.partial(self.scaled, gains, site.gain_axis))
            override(site, "unscaled", functools.partial(self.unscaled, gains, site.gain_axis))

    def unscaled(self, gains: ndarray, axis: int, y: Tensor) -> Tensor:
        if (gains == 1).all():
            return y
        x = y / along(gains, y, axis)
        if is_tracing():
            self._scaled[x] = {(axis % y.ndim, gains.tobytes()): y}
        return x

    def scaled(self, gains: ndarray, axis: int, x: Tensor) -> Tensor:
        found = self._find(gains, axis % x.ndim, x) if is_tracing() else None
        return x * along(gains, x, axis) if found is None else found

    def _find(self, gains: ndarray, axis: int, x: Tensor) -> Tensor | None:
        """``x`` times the gains, if that takes no multiplication."""
        if (gains == 1).all():
            return x
        if x not in self._scaled:
            self._scaled[x] = {}
        known, key = self._scaled[x], (axis, gains.tobytes())
        if key not in known or not (known[key] is None or is_in_scope(known[key])):
            known[key] = self._repeat(gains, axis, x)
        return known[key]

    def _repeat(self, gains: ndarray, axis: int, x: Tensor) -> Tensor | None:
        op = x.get_defining_op()
        if op is None or not op.num_operands() or not op.result(0).is_same(x):
            return None
        name, operands = op_name(op), op.operands_source()
        if name == "concat":
            return self._concat(gains, axis, x, operands[0].get_defining_op().operands_source())
        if name in ("add", "subtract", "multiply"):
            found = [
                self._find(gains, axis, each) if _has_channels(each, x, axis, gains) else None
                for each in operands
            ]
            known = [index for index, each in enumerate(found) if each is not None]
            if name == "multiply":
                return repeated(op, {known[0]: found[known[0]]}) if known else None
            return repeated(op, dict(enumerate(found))) if len(known) == 2 else None
        if not _keeps_gains(name, op, axis, len(gains)):
            return None
        inner = self._find(gains, axis, operands[0])
        return None if inner is None else repeated(op, {0: inner})

    def _concat(self, gains: ndarray, axis: int, x: Tensor, parts: list[Tensor]) -> Tensor | None:
        sizes = [part.shape[axis] for part in parts]
        if min(sizes) < 1 or sum(sizes) != len(gains):
            return None
        shares = np.split(gains, np.cumsum(sizes)[:-1])
        found = [self._find(own, axis, part) for own, part in zip(shares, parts)]
        return None if any(each is None for each in found) else paddle.concat(found, axis)


def along(values: ndarray, x: Tensor, axis: int) -> Tensor:
    """A constant with one value for each channel of ``x``."""
    shape = [-1 if each == axis % x.ndim else 1 for each in range(x.ndim)]
    with paddle.base.dygraph.guard(paddle.CPUPlace()) if is_tracing() else paddle.no_grad():
        constant = paddle.to_tensor(values.reshape(shape))
    return live(constant).astype(x.dtype)


def _has_channels(operand: Tensor, result: Tensor, axis: int, gains: ndarray) -> bool:
    return operand.ndim == result.ndim and operand.shape[axis] in (len(gains), -1)


def _keeps_gains(name: str, op: Any, axis: int, channels: int) -> bool:
    """Whether the op gives a scaled result for a scaled first operand."""
    attributes = op.attrs()
    if name in _ELEMENTWISE or name == "scale":
        return not attributes.get("bias", 0)
    x, y = op.operand_source(0), op.result(0)
    if name in _SPATIAL:
        return axis == (1 if attributes["data_format"][1] == "C" else x.ndim - 1)
    if name == "mean":
        axes = attributes.get("axis") or op.operand_source(1).get_defining_op().attrs().get("value")
        return bool(axes) and min(each % x.ndim for each in axes) > axis
    flat = (each.shape[1:] == [channels, *[1] * (each.ndim - 2)] for each in (x, y))
    return name in _RESHAPES and axis == 1 and all(flat)
