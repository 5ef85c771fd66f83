"""What ``calibrate`` may decide for a site, beside its range.

Each decision is a buffer in which zeros mean "nothing", so a checkpoint restores it, and one
without it is whole. A pass reads a summary that is kept on the host.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import paddle
from numpy import ndarray
from paddle import Tensor, nn

from .._kernels import plain
from .._kernels.spec import ChannelGains
from .._paddle.attributes import set_own
from .._paddle.compiling import forget_programs, is_tracing, live
from .._paddle.overrides import overridable
from .._paddle.structure import as_array


@dataclass(eq=False)
class GainGroup:
    """Tensors that must have the same gains, because only ops that keep gains lie between them."""

    size: int
    """How many gains it has."""
    integer_ops: int = 0
    float_ops: int = 0
    """How many ops the gains add to the file."""
    float_layers: int = 0
    """How many layers they put in float, by standing between a kernel and its result's site."""


class TiedChannels(NamedTuple):
    group: GainGroup
    places: ndarray
    """For each channel of a tensor, which of the group's gains it has."""


class Repairs(NamedTuple):
    is_float: bool = False
    """The site passes values on unrounded, since it does outsize harm or float is faster."""
    gains: Tensor | None = None
    """Each channel is multiplied by its gain before it is rounded, and divided by it after. The
    layers that read the site round their weights divided by it."""
    is_compensated: bool = False
    """The weight is rounded with an offset that makes its rounding errors cancel."""
    holds_statistics: bool = False
    """Training keeps the BatchNorm statistics that the model was calibrated with."""
    offsets: Tensor | None = None
    """By how many steps each channel's limits are moved."""
    on_host: ChannelGains | None = None
    share: float = 1.0
    float_is_faster: bool = False
    """Placement decided this, by the target's costs and the example's sizes."""
    bias_shift: Tensor | None = None
    """The bias correction that was found with the compensation. Training leaves it as it is."""


class Repairable(nn.Layer):
    STEADY_BUFFERS = (
        *("bias_shift", "calibrated", "compensation", "float_is_faster", "holds_statistics"),
        *("left_float", "log_gains", "offsets"),
    )
    OF_THE_WEIGHT = ("bias_shift", "compensation")
    """These belong to the weight that they were found for, and go when another is loaded."""
    gain_axis = -1
    tied: TiedChannels | None = None
    """Without it, ``calibrate`` gives the site no gains."""
    is_chosen = False
    """Whether the user asked for this very rounding, so that it is not to be left float."""
    overrides_cost = False
    """Whether the user's settings keep it on, also where a checkpoint says that float is faster."""
    _repairs: Repairs | None = None

    def add_repair(self, name: str, shape: list[int]) -> None:
        place = self._buffers["format"].place
        # Only the ratios to "calibrated" count, so an average with earlier states keeps them.
        for key, own in ((name, shape), ("calibrated", [1])):
            if key not in self._buffers:
                self.register_buffer(key, paddle.zeros(own, "float32").to(place))

    def can_repair(self, name: str) -> bool:
        return name in self._buffers

    def repair(self, name: str, values: ndarray | float) -> None:
        self._write(name, values * self.repairs.share)
        if name == "compensation" and self.can_repair("bias_shift"):
            self._write("bias_shift", 0)
        if self.can_repair("calibrated"):
            self._write("calibrated", self.repairs.share)
        self.forget_repairs()
        forget_programs()

    def leave_float_for_now(self) -> None:
        """Inside ``temporary_eval``, which puts the site's own buffer back."""
        self._buffers["left_float"] = paddle.full([1], self.repairs.share, "float32")
        self.forget_repairs()

    def drop_repairs(self, *names: str) -> None:
        for name in filter(self.can_repair, names):
            self.repair(name, 0)

    def _write(self, name: str, values: ndarray | float) -> None:
        buffer = self._buffers[name]
        values = np.array(np.broadcast_to(values, buffer.shape), np.float32)
        buffer.set_value(paddle.to_tensor(values).astype(buffer.dtype))

    def forget_repairs(self) -> None:
        set_own(self, _repairs=None)

    @property
    def repairs(self) -> Repairs:
        if self._repairs is None:
            set_own(self, _repairs=self._read_repairs())
        return self.__dict__["_repairs"]

    def _read_repairs(self) -> Repairs:
        buffers, place = self._buffers, self._buffers["format"].place
        with paddle.base.dygraph.guard(place) if is_tracing() else paddle.no_grad():
            found = {key: as_array(buffers[key]) for key in self.STEADY_BUFFERS if key in buffers}
            share = float(found.get("calibrated", [0])[0]) or 1.0
            used = {key: values for key, values in found.items() if values.any()}
            on_host = None
            if used.keys() & {"log_gains", "offsets"}:
                moves = np.rint(used["offsets"] / share) if "offsets" in used else None
                on_host = ChannelGains(self.gain_axis, np.exp2(found["log_gains"] / share), moves)
            shift = used["bias_shift"] / share if "bias_shift" in used else None
            gains, offsets, shift = (
                None if each is None else paddle.to_tensor(each, place=place)
                for each in (*(on_host[1:] if on_host else (None, None)), shift)
            )
        is_harmful, is_slow, holds = (
            bool(found.get(key, 0) >= share / 2)
            for key in ("left_float", "float_is_faster", "holds_statistics")
        )
        is_slow = is_slow and not self.overrides_cost
        is_float, is_compensated = is_harmful or is_slow, "compensation" in used
        return Repairs(
            is_float, gains, is_compensated, holds, offsets, on_host, share, is_slow, shift
        )

    def compensated(self, prepared: Tensor, weight: Tensor, rows: Tensor | None = None) -> Tensor:
        """A weight that has since been pruned stays zero."""
        offset = live(self._buffers["compensation"])
        offset = (offset if rows is None else paddle.gather(offset, rows)).astype("float32")
        offset = offset if self.repairs.share == 1 else offset / self.repairs.share
        offset = offset * (weight.astype("float32") != 0).astype("float32")
        return (prepared.astype("float32") + offset).astype(prepared.dtype)

    def gains(self) -> Tensor:
        if not is_tracing():
            return self.repairs.gains
        # A saved program can hold only tensors of the model's state.
        return (self._traced("log_gains") * math.log(2)).exp()

    def channel_offsets(self) -> Tensor:
        return self._traced("offsets").round() if is_tracing() else self.repairs.offsets

    def held_correction(self) -> Tensor | None:
        shift = self.repairs.bias_shift
        return self._traced("bias_shift") if shift is not None and is_tracing() else shift

    def _traced(self, name: str) -> Tensor:
        return live(self._buffers[name]).astype("float32") / self.repairs.share

    def has_gains_for(self, x: Tensor) -> bool:
        gains = self.repairs.gains
        if gains is None or not -x.ndim <= self.gain_axis < x.ndim:
            return False
        return x.shape[self.gain_axis] in (gains.shape[0], -1)

    @overridable
    def scaled(self, x: Tensor) -> Tensor:
        return x.astype("float32") * plain.along(self.gains(), x, self.gain_axis)

    @overridable
    def unscaled(self, y: Tensor) -> Tensor:
        return y / plain.along(self.gains(), y, self.gain_axis)


class StatisticsHold:
    """What a BatchNorm asks, in place of a step counter, whether its statistics are frozen."""

    def __init__(self, site: Repairable) -> None:
        site.add_repair("holds_statistics", [1])
        self._site = site

    def has_reached(self, step: int) -> bool:
        return self._site.enabled and self._site.repairs.holds_statistics
