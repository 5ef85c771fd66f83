"""Giving the channels between two layers like ranges, so that one grid serves them all.

A channel is scaled up in the layer that makes it and down in the layer that reads it, which leaves
the float model's function as it was. The reader's weights then differ more, unless it is depthwise,
so each pair takes the share of the remedy for which the two errors together are least.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import paddle
from numpy import ndarray
from paddle import Tensor, nn

from .._kernels.spec import LARGEST
from .._paddle.hooks import add_hook
from .._paddle.ranks import gather_objects, replica_groups
from .._paddle.snapshot import Snapshot, borrowed, eager
from .._paddle.structure import as_array, first_argument, is_float_tensor
from .._runtime.modes import disabled
from ..quantizers import Quantizer
from ..quantizers._histogram import by_channel
from ..quantizers._ranges import StoredRange
from ..wrappers._weighted import WeightedWrapper
from .batches import Arguments, run_batch
from .moments import as_matrices

_SHARES = (0.0, 0.25, 0.5, 0.75, 1.0)
_LARGEST_GAIN = 32.0
"""A channel that the batches leave all but silent may be louder on other data."""


def equalisable(layers: list[WeightedWrapper]) -> list[WeightedWrapper]:
    """Those of ``layers`` that alone read the result of another of them."""
    known, found = set(layers), []
    for layer in layers:
        call = layer._ports.calls[0]
        maker, site = call.sole_maker, call.source
        if maker not in known or site is None or site.preprocess is not None:
            continue
        follows_data = isinstance(site.quantizer, Quantizer) and isinstance(
            site.quantizer.range, StoredRange
        )
        has_gain = maker._fold is None or maker._fold.norm.weight is not None
        if follows_data and has_gain and maker._commutes_with_fold():
            found.append(layer)
    return found


def equalise(
    model: nn.Layer, readers: list[WeightedWrapper], calls: Callable[[], Iterable[Arguments]]
) -> None:
    if not readers:
        return
    channels = {reader: _Channels(reader) for reader in readers}
    first: Any = None
    with borrowed(model), disabled(model), eager(), paddle.no_grad():
        for reader, seen in channels.items():
            add_hook(reader, seen.add, pre=True, first=False)
        for index, call in enumerate(calls()):
            output = run_batch(model, index, call)
            first = first or (call, _floats(output))
    unscaled = Snapshot([], [p for reader in readers for p in scaled_parameters(reader)])
    for reader, seen in channels.items():
        seen.merge(replica_groups())
        _scale(reader, _best_gains(reader, seen))
    # The trace does not see a reader that carries no gradient, such as a comparison.
    with borrowed(model), disabled(model), eager(), paddle.no_grad():
        is_same = _are_close(_floats(run_batch(model, 0, first[0])), first[1])
    if not all(gather_objects(is_same, replica_groups())):
        unscaled.restore()


def scaled_parameters(reader: WeightedWrapper) -> list[Tensor]:
    """The reader's weight, and then what scales the channels of its input."""
    maker = reader._ports.calls[0].sole_maker
    last = maker if maker._fold is None else maker._fold.norm
    return [p for p in (reader.weight, last.weight, last.bias) if p is not None]


def _floats(output: Any) -> list[ndarray]:
    return [as_array(y) for y in paddle.utils.flatten(output) if is_float_tensor(y)]


def _are_close(actual: list[ndarray], expected: list[ndarray]) -> bool:
    return [y.shape for y in actual] == [y.shape for y in expected] and all(
        np.allclose(got, y, 0, 1e-3 * np.abs(y[np.isfinite(y)]).max(initial=0), equal_nan=True)
        for got, y in zip(actual, expected)
    )


class _Channels:
    """The extremes and the mean square of each channel of a layer's input."""

    def __init__(self, layer: WeightedWrapper) -> None:
        self._axis, size = layer._channels(layer, "input", ())
        self.low, self.high, self.squares = np.zeros((3, size))
        self.count = 0

    def add(self, layer: nn.Layer, args: Any, kwargs: Any) -> None:
        rows = by_channel(first_argument(args, kwargs), self._axis)
        rows = np.where(np.abs(rows) < LARGEST, rows, 0)
        self.low = np.minimum(self.low, rows.min(axis=1, initial=0))
        self.high = np.maximum(self.high, rows.max(axis=1, initial=0))
        self.squares = self.squares + np.square(rows, dtype=np.float64).sum(axis=1)
        self.count += rows.shape[1]

    def merge(self, groups: list[Any]) -> None:
        ranks = gather_objects((self.low, self.high, self.squares, self.count), groups)
        lows, highs, squares, counts = zip(*ranks)
        self.low, self.high = np.min(lows, axis=0), np.max(highs, axis=0)
        self.squares, self.count = np.sum(squares, axis=0), sum(counts)


def _best_gains(reader: WeightedWrapper, seen: _Channels) -> ndarray:
    with np.errstate(divide="ignore", invalid="ignore"):
        room = np.fmin(seen.high.max() / seen.high, np.abs(seen.low.min() / seen.low))
    room = np.where(seen.high > seen.low, np.minimum(room, _LARGEST_GAIN), 1)
    factor = 1 if reader._fold is None else as_array(reader._spread(reader._fold.factor()))
    matrices = np.abs(as_matrices(reader, as_array(reader.weight) * factor))
    groups, outputs, _ = matrices.shape
    weight = matrices.reshape(groups, outputs, len(room) // groups, -1).astype(np.float64)
    source = reader._ports.calls[0].source
    assert source is not None and reader.weight_site is not None
    input_step = (seen.high.max() - seen.low.min()) / 2**source.info.bits
    power = (seen.squares / max(seen.count, 1)).reshape(groups, 1, -1, 1)
    weight_levels = 2 ** (reader.weight_site.info.bits - 1)

    def error(share: float) -> float:
        gains = (room**share).reshape(groups, 1, -1, 1)
        scaled = weight / gains
        weight_steps = scaled.max(axis=(2, 3), keepdims=True) / weight_levels
        of_weights = (weight_steps**2 * power * gains**2).sum() * weight.shape[3]
        return float(input_step**2 * np.square(scaled).sum() + of_weights)

    return room ** min(_SHARES, key=error)


def _scale(reader: WeightedWrapper, gains: ndarray) -> None:
    maker, (weight, *upstream) = reader._ports.calls[0].sole_maker, scaled_parameters(reader)
    gain = paddle.to_tensor(gains, "float32", weight.place)
    factors = [1 / reader._spread_over_inputs(gain)]
    factors += [gain if parameter.ndim == 1 else maker._spread(gain) for parameter in upstream]
    for parameter, factor in zip((weight, *upstream), factors):
        parameter.set_value((parameter.detach().astype("float32") * factor).astype(parameter.dtype))
