"""The values that other data would hold beyond each channel's extremes.

A range or a gain that fits only what was seen clips the next example. As much other data holds
about one value beyond each extreme, and these are two estimates of where it lies.
"""

from __future__ import annotations

import numpy as np
from numpy import ndarray

from .._kernels.spec import LARGEST
from ..quantizers._histogram import Histogram

_OCTAVES_ABOVE, _FEWEST_IN_TAIL = 3, 4
_MOST_PEERS = 1024
_CAUTION = 4
"""A peer's odds count so many times: the rarest records did not come up in the sample at all."""


class Headroom:
    def __init__(self, channels: int) -> None:
        self._halves = np.zeros((2, channels, 2), np.float32)
        """For each half of the examples, each channel's largest magnitude on each side."""
        self._calls = 0

    def note(self, rows: ndarray, examples: int) -> None:
        self._calls += 1
        for index, part in enumerate(np.array_split(rows, min(max(examples, 1), 2), axis=1)):
            ends = np.stack([-part.min(axis=1, initial=0), part.max(axis=1, initial=0)], 1)
            half = self._halves[(self._calls + index) % 2]
            np.maximum(half, ends, out=half, where=ends < LARGEST)

    def merge(self, other: Headroom) -> None:
        np.maximum(self._halves, other._halves, out=self._halves)

    def odds(self, histogram: Histogram) -> ndarray:
        """By bin. The histogram gets bins for them."""
        histogram.extend(_OCTAVES_ABOVE)
        odds = _of_own_tail(histogram)
        if len(histogram.low) > 1 and self._halves.any(axis=(1, 2)).all():
            for side, sign in enumerate((-1, 1)):
                sizes, shares = _of_peers(*self._halves[:, :, side])
                histogram.add(sign * sizes, unseen=shares * _CAUTION)
        of_peers = histogram.table("unseen")
        return odds if of_peers is None else np.maximum(odds, of_peers)


def _of_own_tail(histogram: Histogram) -> ndarray:
    """The excess is exponential, with the mean excess of the largest values that were seen."""
    counts, sizes = histogram.counts, np.abs(histogram.values(), dtype=np.float64)
    last, above = histogram.last_bins(), counts[:, :, ::-1].cumsum(2)[:, :, ::-1]
    wanted = np.maximum(np.sqrt(above[:, :, 1:2].sum(2, keepdims=True)), _FEWEST_IN_TAIL)
    in_tail = np.clip(wanted - (above - counts), 0, counts)
    start = np.where(above > wanted, sizes, 0).max(2, keepdims=True)
    extreme = np.take_along_axis(sizes, last, 2)
    excess = (in_tail * (sizes - start)).sum(2, keepdims=True) / wanted
    beyond = np.exp(-np.maximum(sizes - extreme, 0) / (excess + 1e-40))
    odds = -np.diff(beyond, axis=2, prepend=1)
    return odds * ((last > 0) & (odds > 1e-7))


def _of_peers(first: ndarray, second: ndarray) -> tuple[ndarray, ndarray]:
    """Magnitudes and their odds, ``[channels, peers]``.

    A late channel may answer to one class alone, and look quiet until that comes. So it may grow
    as any other did from one half of the examples to the other: as many times, but to no more.
    """
    own, stride = np.maximum(first, second)[:, None], -(-len(first) // _MOST_PEERS)
    low, high = np.minimum(first, second)[::stride], own[::stride, 0]
    sizes = high * np.divide(own, low, out=np.ones((len(own), len(low)), "f4"), where=low > own)
    return sizes, (sizes > own) / np.float32(2 * len(low))
