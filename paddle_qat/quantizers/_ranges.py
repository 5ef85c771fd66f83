"""Ranges: where the ends of a grid come from."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from numpy import ndarray
from paddle import Tensor

from .._checks import check_number
from .._kernels import Array, Backend, Learning, backend_for, host, plain
from .._kernels.average import average_in, follow_in, hold_in
from .._kernels.spec import LARGEST_JUMP, SMALLEST_SHARE
from .._paddle import places
from .._paddle.attributes import set_own
from .._paddle.compiling import is_tracing
from .._paddle.state import ExactState, is_loading, keys_being_loaded
from .._plugin import is_set
from ._grids import Grid
from ._shards import AcrossShards

_BATCHES_TO_SETTLE = 100


class Range(ExactState):
    """A source of ends. A quantizer owns a copy, and calls ``prepare`` before anything else."""

    dynamic = False
    """Whether the ends are taken from each tensor as it comes."""

    shard_group: int | None = None
    """The id of the group over whose ranks each of its ranges spans, if there is one."""

    def backend(self, x: Tensor, ops: Backend | None = None) -> Any:
        ops = ops or backend_for(x)
        return ops if self.shard_group is None else AcrossShards(ops, self.shard_group)

    def default_axis(self, rank: int) -> int:
        """The channel axis for a quantizer that is used alone."""
        return 0

    def prepare(self, grid: Grid, axis: int | None, channels: int, of_weight: bool) -> None:
        self.grid, self.axis, self.channels, self.of_weight = grid, axis, channels, of_weight

    def observe(self, ops: Backend, x: Tensor, quantizing: bool) -> None:
        """Take in a training batch, which is then quantized unless a delay is running."""

    def share(self) -> bool:
        """Get ready to merge each pass's batches with other ranks', if they change any state."""
        return False

    def ends(self, ops: Backend, x: Tensor | None) -> tuple[Array, Array]:
        """The ends for ``x``, which a static range of an activation does not need.

        Ends that are both zero mean that there is no range yet.
        """
        raise NotImplementedError

    def learning(self, ops: Backend, x: Tensor) -> Learning | None:
        return None

    def has_profile(self) -> bool:
        """Whether it was calibrated, and now keeps its place among the values."""
        return False

    def is_settled(self) -> bool:
        """Whether one batch hardly moves it, so that it takes a batch in after rounding it.

        A pass on a GPU can then fit and update all such ranges at once.
        """
        return False

    def is_known(self) -> bool:
        return True

    def has_seen_data(self) -> bool:
        """Whether a range that is not known is so because the data was all zeros."""
        return True

    def with_state(self, state: dict[str, Tensor]) -> Range:
        """A twin that reads these in place of its buffers and parameters."""
        twin = copy.copy(self)
        for kind in ("_buffers", "_parameters"):
            set_own(twin, **{kind: {key: state[key] for key in getattr(self, kind)}})
        set_own(twin, host_copies={})
        return twin

    def _batch_ends(self, ops: Backend, x: Tensor) -> tuple[Array, Array]:
        return self.grid.cover(ops, *ops.extremes(x, self.axis))


class Fixed(Range):
    """The constant range ``[low, high]``.

    Examples:
        >>> quantizer = Quantizer(IntGrid(2, narrow=True), Fixed(-1.0, 1.0))
        >>> quantizer(paddle.to_tensor([-5.0, 0.2, 0.7])).tolist()
        [-1.0, 0.0, 1.0]
    """

    def __init__(self, low: float, high: float) -> None:
        super().__init__()
        self.low = check_number("low", low, "a finite number")
        self.high = check_number("high", high, f"a finite number from low={low} up", self.low)
        if self.low == self.high != 0:
            raise ValueError(f"The range [{low}, {high}] is empty: make high larger than low.")

    def ends(self, ops: Backend, x: Tensor | None) -> tuple[Array, Array]:
        return ops.constant(self.low), ops.constant(self.high)

    def extra_repr(self) -> str:
        return f"{self.low}, {self.high}"


class MinMax(Range):
    """The extremes of the tensor itself, and zero, found anew on every call.

    Both ends are multiplied by ``clipping_coeff``.

    Examples:
        >>> quantizer = Quantizer(IntGrid(3, narrow=True), MinMax())
        >>> quantizer(paddle.to_tensor([0.0, 2.2, 6.0])).tolist()
        [0.0, 2.0, 6.0]
    """

    dynamic = True

    def __init__(self, clipping_coeff: float = 1.0) -> None:
        super().__init__()
        self.clipping_coeff = check_number("clipping_coeff", clipping_coeff, "above 0", 1e-30)

    def ends(self, ops: Backend, x: Tensor | None) -> tuple[Array, Array]:
        low, high = ops.extremes(x, self.axis)
        if self.clipping_coeff == 1:
            return low, high
        return low * self.clipping_coeff, high * self.clipping_coeff

    def largest(self, weight: Tensor) -> Tensor:
        """The larger magnitude of the ends where ``clipping_coeff`` is 1, in few plain ops."""
        return plain.largest(weight, self.axis)


class TunedMinMax(MinMax):
    """For a weight's channels: the extremes, and a little more where that rounds them better."""

    def prepare(self, grid: Grid, axis: int | None, channels: int, of_weight: bool) -> None:
        super().prepare(grid, axis, channels, of_weight)
        self.register_buffer("widening", paddle.zeros([channels], "float32"))

    def bare_ends(self, ops: Backend, x: Tensor | None) -> tuple[Array, Array]:
        return super().ends(ops, x)

    def ends(self, ops: Backend, x: Tensor | None) -> tuple[Array, Array]:
        (low, high), factor = self.bare_ends(ops, x), ops.read(self.widening) + 1
        return low * factor, high * factor

    def largest(self, weight: Tensor) -> Tensor:
        found = super().largest(weight)
        for sums in self.summands(weight):
            found = paddle.maximum(found, plain.largest(sums, 0))
        return found * (plain.read(self.widening) + 1)

    def summands(self, weight: Tensor) -> list[Tensor]:
        """Matrices with a row for each channel, whose magnitudes the range must hold too."""
        return []

    def partner_distance(self, shape: Sequence[int]) -> int:
        """How far apart in memory the two terms of each of the summands lie, or 0 if it varies."""
        return 0


class PairedMinMax(TunedMinMax):
    """For a weight's channels: the extremes of its values, and of the sums of its neighbours.

    No two levels that a kernel adds together then exceed 128, so their products with 8-bit inputs
    fit 16 bits. It never costs more than the one bit that 7-bit weights would.
    """

    def __init__(self, pairs_channels: bool = False) -> None:
        super().__init__()
        self.pairs_channels = pairs_channels

    def pairs(self, weight: Any) -> tuple[Any, Any]:
        """Of a tensor or an array. A convolution sums with the input channel varying fastest."""
        order = [1, 0] if self.axis else [0, *range(2, weight.ndim), 1]
        rows = weight.transpose(order)
        if self.pairs_channels:  # An odd last channel has no partner.
            rows = rows[..., : rows.shape[-1] // 2 * 2]
        rows = rows.reshape([self.channels, math.prod(rows.shape[1:])])
        return rows[:, : rows.shape[1] // 2 * 2 : 2], rows[:, 1::2]

    def summands(self, weight: Tensor) -> list[Tensor]:
        if self.axis == 0 and weight.shape[1] % 2 == 0:  # Without moving the weight about.
            first, second = weight.reshape([self.channels, weight.shape[1] // 2, 2, -1]).unbind(2)
        else:
            first, second = self.pairs(weight)
        return [first + second] if second.shape[1] else []

    def partner_distance(self, shape: Sequence[int]) -> int:
        inputs = 0 if self.axis else 1
        return 0 if shape[inputs] % 2 else math.prod(shape[inputs + 1 :])

    def bare_ends(self, ops: Backend, x: Tensor | None) -> tuple[Array, Array]:
        assert x is not None
        low, high = ops.extremes(x, self.axis)
        for sums in (ops.extremes(each, 0) for each in self.summands(x.detach())):
            low, high = ops.minimum(low, sums[0]), ops.maximum(high, sums[1])
        return low, high


class MeanMagnitude(Range):
    """Plus and minus the tensor's mean magnitude: the least squared error for two levels."""

    dynamic = True

    def ends(self, ops: Backend, x: Tensor | None) -> tuple[Array, Array]:
        magnitude = ops.mean_magnitude(x, self.axis)
        return -magnitude, magnitude


class UpdatedRange(Range):
    """A range whose state is updated from a summary of each batch, a column for each channel."""

    _LEAST: tuple[int, ...] = ()
    _GREATEST: tuple[int, ...] = ()
    _SUMMED: tuple[int, ...] = ()
    """The rows of a summary by how those of two batches combine."""
    _STATE: tuple[str, ...] = ()

    seen: list[Any] | None = None
    """During a pass on several ranks, the ends of each batch. Only a program needs a buffer."""
    is_traced = False

    def summarise(self, ops: Backend, x: Tensor, quantizing: bool) -> list[Array]:
        raise NotImplementedError

    def take_in(self, ops: Backend, summary: Sequence[Array]) -> None:
        raise NotImplementedError

    def observe(self, ops: Backend, x: Tensor, quantizing: bool) -> None:
        summary = self.summarise(ops, x, quantizing)
        self.take_in(ops, summary)
        self._add_pending(ops, summary)

    def _add_pending(self, ops: Backend, summary: list[Array]) -> None:
        if self.seen is not None and not is_tracing():
            self.seen.append((summary[0], summary[1]))
        elif "pending" in self._buffers:
            set_own(self, is_traced=self.is_traced or is_tracing())
            pending = ops.read(self.pending)
            rows = [self._combined(ops, row, pending[row], new) for row, new in enumerate(summary)]
            ops.write(self.pending, rows)

    def _combined(self, ops: Backend, row: int, first: Array, second: Array) -> Array:
        if row in self._SUMMED:
            return first + second
        return (ops.minimum if row in self._LEAST else ops.maximum)(first, second)

    def _nothing_pending(self) -> list[float]:
        return [0.0] * len(self._LEAST + self._GREATEST + self._SUMMED)

    def share(self) -> bool:
        if not hasattr(self, "channels"):
            raise ValueError(
                "Under several ranks, a per-channel activation range needs its site's channel "
                "axis. Leave out axis=, or use a range for the whole tensor."
            )
        rows = np.repeat(np.array(self._nothing_pending(), np.float32)[:, None], self.channels, 1)
        place = self._buffers[self._STATE[0]].place
        self.register_buffer("pending", paddle.to_tensor(rows, place=place), persistable=False)
        return True

    def begin_pass(self) -> list[Array]:
        """Empty what is pending, and return the state to go back to."""
        ops, pending = backend_for(self.pending), self.pending
        row = ops.read(pending)[0]
        ops.write(pending, [ops.full_like(row, value) for value in self._nothing_pending()])
        return [ops.read(self._buffers[name]) + 0 for name in self._STATE]

    def end_pass(self, before: list[Array], summaries: Array) -> None:
        """Redo the pass's update from all ranks' summaries, ``[ranks, rows, channels]``."""
        ops = backend_for(self.pending)
        for name, state in zip(self._STATE, before):
            ops.write(self._buffers[name], state.reshape([1, -1]))
        self.take_in(ops, self._merged(ops, summaries))

    def _merged(self, ops: Backend, summaries: Array) -> list[Array]:
        least, greatest, summed = (getattr(summaries, f)(axis=0) for f in ("min", "max", "sum"))
        return [
            (least if row in self._LEAST else summed if row in self._SUMMED else greatest)[row]
            for row in range(summaries.shape[1])
        ]


class StoredRange(UpdatedRange):
    """A range that comes from data and is kept in the checkpoint.

    The rows of ``state`` are the weighted sums of the low and of the high ends, the sum of the
    weights, and the number of batches seen. There is a column for each channel. Only ratios of the
    first three count, so an average with states that had no range yet has the others' range.
    """

    # A summary is the low end, the high end, and 1 for "there was a batch".
    _LEAST = (0,)
    _GREATEST: tuple[int, ...] = (1, 2)
    _STATE: tuple[str, ...] = ("state",)

    def summarise(self, ops: Backend, x: Tensor, quantizing: bool) -> list[Array]:
        low, high = self._batch_ends(ops, x)
        return [low, high, ops.full_like(low, 1)]

    def prepare(self, grid: Grid, axis: int | None, channels: int, of_weight: bool) -> None:
        super().prepare(grid, axis, channels, of_weight)
        self.register_buffer("state", paddle.zeros([4, channels], "float32"))

    def is_known(self) -> bool:
        return self.of_weight or is_set(self, "_has_range", self.state, row=2)

    def has_seen_data(self) -> bool:
        return is_set(self, "_has_seen_data", self.state, row=3)

    def set_ends(self, x: Tensor | None, low: ndarray, high: ndarray, batches: int) -> None:
        """Take calibrated ends. ``x`` is the weight that they were chosen for, if it is one."""
        self._store(*self.grid.cover(host, low, high), 1.0, batches)

    def largest_magnitude(self) -> float:
        """Of an activation's ends."""
        return max(end.abs().max().item() for end in self.ends(plain, None))

    def clear(self) -> None:
        """Back to having seen no data."""
        for tensor in (*self._buffers.values(), *self._parameters.values()):
            tensor.set_value(paddle.zeros_like(tensor))
        self.host_copies.clear()

    def _store(self, low: ndarray, high: ndarray, weight: float, batches: int) -> None:
        weights = np.where(high > low, weight, 0)
        rows = [low * weights, high * weights, weights, np.full_like(low, batches)]
        self.state.set_value(np.array(rows, np.float32))

    def _stored_ends(self, ops: Backend, state: Array | None = None) -> tuple[Array, Array]:
        state = ops.read(self.state) if state is None else state
        weight = ops.at_least(state[2], SMALLEST_SHARE)
        return state[0] / weight, state[1] / weight


class MovingAverage(StoredRange):
    """An average of the batches' ranges, in which each earlier batch counts ``momentum`` as much.

    It is debiased, so the first batch sets it exactly; a momentum of 0 keeps the last batch.
    With ``start``, the range ``[-start, start]`` counts as one batch before the first.
    Training updates and then quantizes; evaluation uses the stored range. So that one odd batch
    is soon forgotten, none counts as more than 64 times as wide as the average.

    Examples:
        >>> quantizer = Quantizer(IntGrid(2, symmetric=False), MovingAverage(0.9))
        >>> quantizer(paddle.to_tensor([0.0, 1.2, 3.0])).tolist()
        [0.0, 1.0, 3.0]
    """

    keeps_profile = False
    """Whether a calibrated range stays, or keeps its place among values that grow or shrink."""

    def __init__(self, momentum: float = 0.9, *, start: float | None = None) -> None:
        super().__init__()
        self.momentum = check_number("momentum", momentum, "a number from 0 to 1", 0, 1)
        self.start = None if start is None else check_number("start", start, "None or >= 0", 0)

    def prepare(self, grid: Grid, axis: int | None, channels: int, of_weight: bool) -> None:
        super().prepare(grid, axis, channels, of_weight)
        if self.keeps_profile:
            self.register_buffer("profile", paddle.zeros([5, 1], "float32"))
            self.register_buffer("anchor", paddle.zeros([2, 1], "float32"))

    def _state_dict_impl(self, *args: Any, **kwargs: Any) -> Any:
        if "anchor" in self._buffers and is_loading(args, kwargs):
            prefix, loaded = keys_being_loaded(args, kwargs)
            if f"{prefix}state" in loaded and f"{prefix}anchor" not in loaded:
                self.anchor.set_value(paddle.zeros_like(self.anchor))
        return super()._state_dict_impl(*args, **kwargs)

    def has_profile(self) -> bool:
        if not self.keeps_profile:
            return False
        profile = self._buffers["profile"]
        known = {} if places.is_on_cpu(profile) else self.host_copies
        if "profile" not in known:
            known["profile"] = bool(profile.numpy()[-1, 0] > 0)
        return bool(known["profile"])

    def is_settled(self) -> bool:
        if not self.keeps_profile:
            return False
        state = self._buffers["state"]
        known = {} if places.is_on_cpu(state) else self.host_copies
        if "batches" not in known:
            known["batches"] = int(state.numpy()[3, 0])
        return (known["batches"] >= _BATCHES_TO_SETTLE and self.is_known()) or self.has_profile()

    def count_batch(self) -> None:
        """So that a device is not asked again."""
        if "batches" in self.host_copies:
            self.host_copies["batches"] += 1
        elif self.keeps_profile and not places.is_on_cpu(self._buffers["state"]):
            self.is_settled()

    def set_profile(self, ends: Any, extremes: Any, typical: float) -> None:
        """The calibrated ends, and the extremes and the typical magnitude of their data.

        Its rows are the ends over that magnitude and over the extremes, and 1 for "there is one".
        The ends themselves are the anchor.
        """
        ends, extremes = (np.array(self.grid.cover(host, *each)) for each in (ends, extremes))
        profile = np.zeros((5, 1), np.float32)
        if typical > 0:
            shares = np.divide(ends, extremes, out=np.ones_like(ends), where=extremes != 0)
            profile[:] = np.concatenate([np.abs(ends) / typical, shares, [[1]]])
        self.profile.set_value(profile)
        self.anchor.set_value((ends * profile[4]).astype(np.float32))
        self.host_copies.pop("profile", None)

    def summarise(self, ops: Backend, x: Tensor, quantizing: bool) -> list[Array]:
        low, high, batches = super().summarise(ops, x, quantizing)
        if self.has_profile():
            state, profile = ops.read(self.state), ops.read(self.profile)
            low, high = self.followed(ops, state, profile, low, high, ops.typical_magnitude(x))
        return [low, high, batches]

    def followed(
        self, ops: Backend, state: Array, profile: Array, low: Array, high: Array, typical: Array
    ) -> tuple[Array, Array]:
        """The ends that a batch counts as having. The columns may be those of many ranges."""
        follow = follow_in(ops.where, ops.maximum, lambda _, number: number)
        (bottom, top), has_values = self._stored_ends(ops, state), high > low
        return (
            -follow(profile, 0, -bottom, -low, typical, has_values),
            follow(profile, 1, top, high, typical, has_values),
        )

    def held(
        self, ops: Backend, state: Array, profile: Array, anchor: Array
    ) -> tuple[Array, Array]:
        """The ends that a calibrated range rounds with. The columns may be those of many ranges."""
        hold = hold_in(ops.where, ops.maximum, ops.full_like)
        return hold(anchor, profile[4], *self._stored_ends(ops, state))

    @property
    def weight_of_one_batch(self) -> float:
        return 1.0 if self.start is None else 1.001 + self.momentum

    def take_in(self, ops: Backend, summary: Sequence[Array]) -> None:
        ops.write(self.state, self.updated(ops, ops.read(self.state), summary))
        self.count_batch()

    def updated(self, ops: Backend, state: Array, summary: Sequence[Array]) -> Array:
        """The columns may be those of many ranges that have the same settings."""
        (low, high, batches), settings = (
            summary,
            (self.momentum, self.start, self.weight_of_one_batch),
        )
        update = average_in(ops.where, ops.maximum, ops.full_like)
        rows = update(state[0], state[1], state[2], low, high, *settings)
        return ops.stack([*rows, state[3] + batches])

    def ends(self, ops: Backend, x: Tensor | None) -> tuple[Array, Array]:
        if self.has_profile():
            return self.held(ops, *map(ops.read, (self.state, self.profile, self.anchor)))
        low, high = self._stored_ends(ops)
        if self.of_weight:  # A weight needs no data to know its range.
            own_low, own_high = self._batch_ends(ops, x)
            known = high > low
            low, high = ops.where(known, low, own_low), ops.where(known, high, own_high)
        return low, high

    def set_ends(self, x: Tensor | None, low: ndarray, high: ndarray, batches: int) -> None:
        weight = float(np.sum(self.momentum ** np.arange(batches)))
        self._store(*self.grid.cover(host, low, high), weight, batches)

    def extra_repr(self) -> str:
        return f"{self.momentum}" + ("" if self.start is None else f", start={self.start}")


class WindowMax(StoredRange):
    """The largest magnitude of the last ``window_size`` batches: PaddleSlim's ``range_abs_max``."""

    _STATE = ("state", "window")

    def __init__(self, window_size: int) -> None:
        super().__init__()
        self.register_buffer("window", paddle.zeros([window_size], "float32"))

    def take_in(self, ops: Backend, summary: Sequence[Array]) -> None:
        _, high, batches = summary
        old = ops.read(self.window)
        # An odd batch would stay for the whole window. A lasting rise is soon caught up with.
        before = old.max().reshape([1])
        high = ops.where((high > before * LARGEST_JUMP) & (before > 0), before * 2, high)
        window = ops.where(high > 0, ops.concatenate([high, old])[:-1], old)
        bound = window.max().reshape([1])
        ops.write(self.window, [window])
        weight = ops.where(bound > 0, 1.0, bound)
        ops.write(self.state, [-bound, bound, weight, ops.read(self.state)[3] + batches])

    def ends(self, ops: Backend, x: Tensor | None) -> tuple[Array, Array]:
        return self._stored_ends(ops)

    def set_ends(self, x: Tensor | None, low: ndarray, high: ndarray, batches: int) -> None:
        super().set_ends(x, low, high, batches)
        window = np.zeros(self.window.shape, np.float32)
        window[0] = max(-low.item(), high.item())
        self.window.set_value(window)
