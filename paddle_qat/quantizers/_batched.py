"""Many ranges as the columns of one, so that a pass fits and updates them with a few ops in all.

A pass on plain ops opens a group at its start. Each quantizer then finds its grid ready, and leaves
its batch's ends for the close. An average that must take a batch in first cannot join.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor

from .._kernels import Array, Backend, plain, prefitted
from .._kernels.prefitted import Fitted
from .._kernels.spec import LARGEST, SMALLEST_SCALE
from .._paddle.recompute import as_in_first_run, is_recomputing
from ._grids import IntGrid
from ._learned import Learned
from ._ranges import MovingAverage


class _Open(threading.local):
    def __init__(self) -> None:
        self.groups: dict[int, tuple[BatchedRanges, int]] = {}
        """By the id of a quantizer, its group and its place there."""


_open = _Open()


def quantize_batched(quantizer: Any, x: Tensor) -> Tensor | None:
    """``None`` if the quantizer must do it all itself."""
    entry = _open.groups.get(id(quantizer))
    if entry is not None and (is_recomputing() or not entry[0].admit(entry[1], x)):
        entry = None
    # A block is recomputed after the close, and must round as it did. The key is any of its own.
    entry = as_in_first_run(quantizer._sub_layers, entry)
    return None if entry is None else entry[0].quantize(entry[1], x)


def states_of(ops: Backend, ranges: Sequence[Any], name: str = "state") -> Array:
    states = [source._buffers[name] for source in ranges]
    with paddle.no_grad():
        return ops.read(plain.columns(states))


def kind_of(quantizer: Any) -> tuple[Any, ...] | None:
    """What quantizers have in common that can share a group in the pass that now begins."""
    source, grid, window = quantizer._sub_layers["range"], quantizer.grid, quantizer.window
    is_usual = type(grid) is IntGrid and grid.rounding == "half_even" and grid.bits > 1
    is_idle = quantizer.collector is None and quantizer.padding is None
    if not (is_usual and is_idle and quantizer._prepared) or quantizer.layout or source.shard_group:
        return None
    if (window and (window.anchors or window.gains)) or (
        quantizer.per_channel and not source.of_weight
    ):
        return None
    updates = quantizer.training and not quantizer.frozen
    common = grid, quantizer._rounding.margin, window and (window.low, window.high), updates
    if type(source) is Learned and source.has_started():
        learns = paddle.is_grad_enabled() and not source._parameters["stretch"].stop_gradient
        # A weight's unit is summed in fewer bits here, and evaluation must round as export does.
        if source.of_weight and not (learns and quantizer.training and grid.symmetric):
            return None
        return _BatchedLearned, source.of_weight, learns, *common
    if type(source) is not MovingAverage or source.of_weight or not source.is_known():
        return None
    is_paddles = source.start and grid.symmetric and grid.narrow and common[1:3] == (None, None)
    if updates and not (is_paddles or source.is_settled()):
        return None
    return (
        _BatchedPaddleAverages if updates and is_paddles else _BatchedAverages,
        source.momentum,
        source.start,
        source.has_profile(),
        *common,
    )


class BatchedRanges:
    def __init__(self, quantizers: list[Any]) -> None:
        self._quantizers, self._ranges = (
            quantizers,
            [each._sub_layers["range"] for each in quantizers],
        )
        self._first, self._grid = quantizers[0], quantizers[0].grid
        self._margin = self._first._rounding.margin
        self._updates = self._first.training and not self._first.frozen
        self._fit(states_of(plain, self._ranges))
        _open.groups.update({id(each): (self, index) for index, each in enumerate(quantizers)})

    def _fit(self, state: Tensor) -> None:
        raise NotImplementedError

    def admit(self, index: int, x: Tensor) -> bool:
        """Take note of a batch, or leave the quantizer to itself for the rest of the pass."""
        is_admitted = self._admits(index, x)
        if not is_admitted:
            del _open.groups[id(self._quantizers[index])]
        return is_admitted

    def _admits(self, index: int, x: Tensor) -> bool:
        raise NotImplementedError

    def quantize(self, index: int, x: Tensor) -> Tensor:
        raise NotImplementedError

    def close(self, keeps_updates: bool) -> None:
        for quantizer in self._quantizers:
            _open.groups.pop(id(quantizer), None)

    def _fit_each(self, low: Tensor, high: Tensor, rate: float | None = None) -> list[Fitted]:
        grid, window = self._grid, self._first.window
        if window is not None:
            low, high = window.fit(plain, low, high, grid.steps)
        scale, first, last = grid.fit(plain, low, high)
        scale = scale.clip(min=SMALLEST_SCALE)
        if grid.symmetric:
            first, last = map(float, grid.signed_limits)
            edges = prefitted.edges(first, last, self._margin or 0.0)
            parts = scale.split([source.channels for source in self._ranges])
            return [Fitted(part, first, last, *edges) for part in parts]
        rows = [scale, first, last, *prefitted.edges(first, last, self._margin or 0.0)]
        count, slopes = len(self._ranges), [None] * len(self._ranges)
        parts = paddle.concat(rows).split(len(rows) * count)
        if rate is not None:
            unit = scale * rate
            share = unit * first / (first - last)
            zero = plain.full_like(unit, 0.0)
            slopes = paddle.stack([zero, unit, share, unit, -unit, -share], 1).split(count)
        return [Fitted(*parts[index::count], slopes[index]) for index in range(count)]  # type: ignore[call-arg]


class _BatchedAverages(BatchedRanges):
    def _fit(self, state: Tensor) -> None:
        self._seen: dict[int, tuple[Tensor, ...]] = {}
        ranges = self._ranges
        if ranges[0].has_profile():
            others = (states_of(plain, ranges, name) for name in ("profile", "anchor"))
            self._fitted = self._fit_each(*ranges[0].held(plain, state, *others))
        else:
            self._fitted = self._fit_each(*ranges[0]._stored_ends(plain, state))

    def _admits(self, index: int, x: Tensor) -> bool:
        if index in self._seen:  # Its next batch must come after this one.
            self._update({index: self._seen.pop(index)})
            return False
        if self._updates:
            self._seen[index] = self._observe(x)
        return True

    def _observe(self, x: Tensor) -> tuple[Tensor, ...]:
        if not self._ranges[0].has_profile():
            return prefitted.raw_extremes(x)
        x = self._first.window.clip(x) if self._first.window else x
        return prefitted.extremes_and_moments(x)

    def quantize(self, index: int, x: Tensor) -> Tensor:
        return prefitted.quantize(x, self._fitted[index], self._margin)

    def close(self, keeps_updates: bool) -> None:
        super().close(keeps_updates)
        if self._seen and keeps_updates:
            self._update(self._seen)

    def _update(self, seen: dict[int, tuple[Tensor, ...]]) -> None:
        ranges, ends = [self._ranges[index] for index in seen], self._ends([*seen.values()])
        low, high = self._grid.cover(plain, *ends)
        state = states_of(plain, ranges)
        if ranges[0].has_profile():
            first, second = (paddle.stack([each[at] for each in seen.values()]) for at in (2, 3))
            typical = plain.where(second < first * LARGEST, second / first, 0.0)
            profile = states_of(plain, ranges, "profile")
            low, high = ranges[0].followed(plain, state, profile, low, high, typical)
        summary = [low, high, plain.full_like(low, 1)]
        state = ranges[0].updated(plain, state, summary)
        plain.write_columns([source._buffers["state"] for source in ranges], state)
        for source in ranges:
            source.count_batch()
        if any("pending" in source._buffers for source in ranges):
            for source, *own in zip(ranges, *(row.split(len(ranges)) for row in summary)):
                source._add_pending(plain, own)

    def _ends(self, seen: list[tuple[Tensor, ...]]) -> tuple[Tensor, Tensor]:
        lows, highs = (paddle.stack([each[at] for each in seen]) for at in (0, 1))
        return lows.clip(max=0.0), highs.clip(min=0.0)


class _BatchedPaddleAverages(_BatchedAverages):
    """Paddle's recipe, which must take a batch in before it quantizes it."""

    def _fit(self, state: Tensor) -> None:
        self._seen = {}
        self._sums = state[:3].flatten().split(3 * len(self._ranges))

    def _observe(self, x: Tensor) -> tuple[Tensor, ...]:
        return (prefitted.largest_magnitude(x),)

    def quantize(self, index: int, x: Tensor) -> Tensor:
        state, momentum = self._sums[index :: len(self._ranges)], self._ranges[0].momentum
        return prefitted.quantize_to_average(x, state, momentum, self._grid.bits)

    def _ends(self, seen: list[tuple[Tensor, ...]]) -> tuple[Tensor, Tensor]:
        largest = paddle.stack([each for (each,) in seen])
        return -largest, largest


class _BatchedLearned(BatchedRanges):
    def _fit(self, state: Tensor) -> None:
        source = self._ranges[0]
        self._stretches = [each._parameters["stretch"] for each in self._ranges]
        self._learns = paddle.is_grad_enabled() and not self._stretches[0].stop_gradient
        with paddle.no_grad():
            growth = source.growth(plain, paddle.concat(self._stretches, 1))
        low, high = source._stored_ends(plain, state)
        self._fitted = self._fit_each(
            low * growth[0], high * growth[-1], source.GAIN if self._learns else None
        )

    def _admits(self, index: int, x: Tensor) -> bool:
        source = self._ranges[index]
        if self._learns and self._stretches[index].stop_gradient:  # Its weight has been frozen.
            return False
        is_judged = self._updates and source.may_restart
        return not (is_judged and source.needs_restart_for(x.detach().numpy()))

    def quantize(self, index: int, x: Tensor) -> Tensor:
        source, fitted, stretch = self._ranges[index], self._fitted[index], self._stretches[index]
        masks = self._margin is not None
        if not self._learns:
            return prefitted.quantize(x, fitted, self._margin)
        if not self._grid.symmetric:
            return prefitted.quantize_learned(x, fitted, stretch, masks)
        if source.of_weight:
            axis = None if source.axis is None else source.axis % x.ndim
            means = prefitted.summed_magnitudes(x, axis).scale(source.channels / int(x.size))
            fitted = fitted._replace(scale=fitted.scale * means)
        return prefitted.quantize_symmetric_learned(
            x, fitted, source.axis, stretch, source.GAIN, masks
        )
