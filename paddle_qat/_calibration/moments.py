"""The mean and the second moments of what a layer multiplies by its weights."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import paddle
from numpy import ndarray
from paddle import Tensor

from .._kernels.spec import LARGEST
from .._paddle.layers import conv_settings, ungrouped
from .._paddle.ranks import total
from ..wrappers._dense import ConvolutionWrapper
from ..wrappers._weighted import WeightedWrapper

LARGEST_BLOCK = 4608
"""Inputs further apart than this count as unrelated, which bounds one layer's memory."""
# Neighbouring positions of an image say much the same, so a sample of them does.
_POSITIONS_PER_EXAMPLE, _FEWEST_POSITIONS = 256, 4096
_PATCH_ELEMENTS = 1 << 24


def as_matrices(layer: WeightedWrapper, weight: ndarray) -> ndarray:
    """The weight as ``[groups, outputs, inputs]``."""
    if not isinstance(layer, ConvolutionWrapper):
        return np.moveaxis(weight, layer._weight_axis, 0)[None]
    grouped = weight.reshape(conv_settings(layer).groups, -1, *weight.shape[1:])
    grouped = grouped.swapaxes(1, 2) if layer._weight_axis else grouped
    return grouped.reshape(*grouped.shape[:2], -1)


def as_weight(layer: WeightedWrapper, matrices: ndarray) -> ndarray:
    shape = tuple(layer.weight.shape)
    order = as_matrices(layer, np.arange(math.prod(shape)).reshape(shape))
    weight = np.empty(math.prod(shape), np.float32)
    weight[order.ravel()] = matrices.ravel()
    return weight.reshape(shape)


class Mean:
    """Only the mean, for which one mean example of each batch is enough."""

    def __init__(self, layer: WeightedWrapper) -> None:
        self._layer = layer
        self.sums: Any = 0.0
        self.count = self.calls = 0

    def add(self, x: Tensor) -> None:
        self.calls += 1
        x = x.detach().astype("float32")
        if not x.size:
            return
        if isinstance(self._layer, ConvolutionWrapper):
            planes, taps = _planes(self._layer, x.mean(0, keepdim=True))[0], _taps(self._layer, x)
            uses = np.stack([np.bincount(tap, minlength=planes.shape[1]) for tap in taps])
            mean = (planes @ uses.T.astype(np.float32)).ravel() / taps.shape[1]
        else:
            mean = x.numpy().reshape(-1, x.shape[-1]).mean(axis=0)
        if np.abs(mean).max() < LARGEST**0.5:
            self.sums, self.count = (
                self.sums + mean * np.float64(x.shape[0]),
                self.count + x.shape[0],
            )


class Moments:
    def __init__(self, layer: WeightedWrapper) -> None:
        self._layer = layer
        groups, inputs = self.sizes(layer)
        self.blocks = self._blocks(inputs)
        self.count = 0
        self._sums = np.zeros((groups, inputs))
        self._products: list[Any] = [0.0] * len(self.blocks)
        self._origin: Any = None
        self._rng = np.random.default_rng(0)

    @staticmethod
    def sizes(layer: WeightedWrapper) -> tuple[int, int]:
        groups, _, inputs = as_matrices(layer, np.broadcast_to(False, layer.weight.shape)).shape
        return groups, inputs

    @staticmethod
    def _blocks(inputs: int) -> list[slice]:
        return [
            slice(at, min(at + LARGEST_BLOCK, inputs)) for at in range(0, inputs, LARGEST_BLOCK)
        ]

    @classmethod
    def bytes_for(cls, layer: WeightedWrapper) -> int:
        groups, inputs = cls.sizes(layer)
        return 4 * groups * sum((block.stop - block.start) ** 2 for block in cls._blocks(inputs))

    def add(self, x: Tensor) -> None:
        for rows in self.rows_of(x):
            self.add_rows(rows)

    def rows_of(self, x: Tensor) -> Iterator[ndarray]:
        """A sample of what the layer multiplies. Two new objects take the same positions."""
        layer, x = self._layer, x.detach().astype("float32")
        if not isinstance(layer, ConvolutionWrapper):
            rows = x.numpy().reshape(1, -1, x.shape[-1])
            at_once = max(_PATCH_ELEMENTS // max(layer.weight.shape), 1)
            yield from (rows[:, at : at + at_once] for at in range(0, rows.shape[1], at_once))
            return
        positions = min(_POSITIONS_PER_EXAMPLE, 2 * self._sums.shape[1])
        positions = max(positions, _FEWEST_POSITIONS // max(x.shape[0], 1))
        taps = _taps(layer, x)
        per_example = len(taps) * min(taps.shape[1], positions) * conv_settings(layer).in_channels
        at_once = max(_PATCH_ELEMENTS // max(per_example, math.prod(x.shape[1:])), 1)
        for start in range(0, x.shape[0], at_once):
            chosen = taps
            if taps.shape[1] > positions:
                chosen = taps[:, self._rng.choice(taps.shape[1], positions, False)]
            patches = _planes(layer, x[start : start + at_once]).take(chosen, axis=2)
            rows = patches.reshape(len(patches), conv_settings(layer).groups, -1, chosen.shape[1])
            yield rows.transpose(1, 0, 3, 2).reshape(conv_settings(layer).groups, -1, rows.shape[2])

    def add_rows(self, rows: ndarray) -> None:
        """``rows`` is ``[groups, samples, inputs]``."""
        usable = (np.abs(rows) < LARGEST**0.5).all(axis=(0, 2))
        rows = rows if usable.all() else rows[:, usable]
        if not rows.size:
            return
        if self._origin is None:  # Sums around a rough mean lose nothing in float32.
            self._origin = rows.mean(axis=1)
        rows = rows - self._origin[:, None]
        self.count += rows.shape[1]
        self._sums += rows.sum(axis=1, dtype=np.float64)
        for index, block in enumerate(self.blocks):
            parts = np.ascontiguousarray(rows[:, :, block])
            self._products[index] += parts.swapaxes(1, 2) @ parts

    def merge(self, groups: list[Any]) -> None:
        """Become the moments of all ranks' inputs."""

        def summed(values: Any) -> ndarray:
            return total(paddle.to_tensor(np.asarray(values, np.float64)), groups).numpy()

        own, count = self.count, int(summed([self.count])[0])
        if not count:
            return
        own_mean = self.mean() if own else self._sums
        mean = summed(own_mean * own) / count
        for index, block in enumerate(self.blocks):
            shift = (own_mean - mean)[:, block]
            spread = shift[:, :, None] * shift[:, None] + (self.second(index, True) if own else 0)
            self._products[index] = summed(spread * own).astype(np.float32)
        self.count, self._origin, self._sums = count, mean, np.zeros_like(mean)

    def mean(self) -> ndarray:
        return self._origin + self._sums / self.count

    def second(self, index: int, centred: bool) -> ndarray:
        """For one block, the covariance of each group's inputs, or their mean products."""
        shift, mean = (
            part[:, self.blocks[index]] for part in (self._sums / self.count, self.mean())
        )
        moments = (
            self._products[index] / np.float64(self.count) - shift[:, :, None] * shift[:, None]
        )
        return moments if centred else moments + mean[:, :, None] * mean[:, None]


def _planes(layer: ConvolutionWrapper, x: Tensor) -> ndarray:
    """``[examples, channels, 1 + positions]``. The first is a zero, which stands for padding."""
    values = x.numpy() if conv_settings(layer).channel_dim == 1 else np.moveaxis(x.numpy(), -1, 1)
    return np.pad(values.reshape(*values.shape[:2], -1), [(0, 0), (0, 0), (1, 0)])


def _taps(layer: ConvolutionWrapper, x: Tensor) -> ndarray:
    """``[kernel, output positions]``: the position in ``_planes`` that each weight multiplies.

    The layer's own convolution, on numbered positions and with kernels that each pick one tap,
    knows all about its padding, stride, dilation and transposition.
    """
    settings = conv_settings(layer)
    is_channel_last, count = settings.channel_dim != 1, math.prod(settings.kernel_size)
    sizes = x.shape[1:-1] if is_channel_last else x.shape[2:]
    shape = (1, *sizes, 1) if is_channel_last else (1, 1, *sizes)
    numbers = np.arange(1.0, math.prod(sizes) + 1).reshape(shape)
    pickers = np.expand_dims(
        np.eye(count).reshape(-1, *settings.kernel_size), 1 - layer._weight_axis
    )
    numbers, pickers = (paddle.to_tensor(a, place=paddle.CPUPlace()) for a in (numbers, pickers))
    substitutes = {"weight": pickers, "bias": None} | ungrouped(layer)
    y = layer._float_forward(substitutes, (numbers,), {}).numpy()[0].astype(np.intp)
    return (np.moveaxis(y, -1, 0) if is_channel_last else y).reshape(count, -1)
