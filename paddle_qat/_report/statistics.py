"""What passes through a site, in memory that does not grow with the data."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy import ndarray
from paddle import Tensor

from .._kernels import plain
from .._paddle.overrides import original
from .._paddle.structure import as_array
from .._runtime.site import Site
from ..preprocess import PACT
from ..quantizers import Quantizer
from ..quantizers._histogram import Histogram
from .inventory import bits_of, granularity_of, has_int_grid

OUTLIER_RATIO = 10
"""A channel is an outlier if its peak is this many times that of the median channel."""

# This near an end a value is rounded, not clipped. The excess allows for float32's error.
_HALF_A_STEP = 0.501
_MOST_DRAWN_LEVELS = 64
_BARS = 128


def _bars(histogram: Histogram) -> dict[str, Any] | None:
    is_used = histogram.counts > 0
    values = histogram.values()[is_used].astype(np.float64)
    if not values.size:
        return None
    counts, edges = np.histogram(values, _BARS, weights=histogram.counts[is_used])
    return {"low": float(edges[0]), "high": float(edges[-1]), "counts": counts.astype(int).tolist()}


def _spread(quantizer: Quantizer, per_range: Tensor, x: Tensor) -> ndarray:
    """One value for each of the quantizer's ranges, shaped to broadcast against ``x``."""
    if quantizer.layout is not None:
        rows = per_range.reshape([-1, 1]).expand(quantizer.arrange(x).shape)
        return quantizer.restore(rows.contiguous(), x).numpy()
    shape = [1] * x.ndim
    if quantizer.range.axis is not None:
        shape[quantizer.range.axis] = -1
    return per_range.numpy().reshape(shape)


class SiteStatistics:
    """Stands in for a site's ``prepare_and_quantize``, and keeps sums of what goes in and out."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._count = self._clipped = self._clipped_by_pact = self._not_finite = 0
        self._signal = self._noise = self._clipping_noise = self._peak = 0.0
        self._channel_peaks: ndarray | None = None
        self._histogram, self._unit = Histogram(1), "value"
        self._ends: list[float] = []
        self._levels = np.zeros(0)
        """Those to draw, in the histogram's unit."""
        self._used: ndarray | None = None
        """Which integer levels have occurred."""
        self._most_distinct: float = 0

    def __call__(self, x: Tensor, factor: Any = None) -> tuple[Tensor, Tensor]:
        site = self._site
        prepared, y = original(site, "prepare_and_quantize")(x, factor)
        is_known_weight = site.info.role == "weight" and self._count
        if 0 not in x.shape and not is_known_weight:
            raw, unrounded = (t if factor is None else t * factor for t in (x, prepared))
            with np.errstate(all="ignore"):
                self._add(raw, unrounded, y)
        return prepared, y

    def _add(self, raw: Tensor, prepared: Tensor, result: Tensor) -> None:
        site = self._site
        x, y = as_array(raw), as_array(result)
        rounded = x if prepared is raw else as_array(prepared)
        if (window := getattr(site.quantizer, "window", None)) is not None:
            # What the readers cannot tell apart is no error.
            x, rounded, y = (as_array(window.clip(each)) for each in (raw, prepared, result))
        finite = np.isfinite(x)
        self._not_finite += int(np.count_nonzero(finite & ~np.isfinite(y)))
        usable = finite & np.isfinite(y)
        if not usable.all():
            x, rounded, y = (np.where(usable, values, 0) for values in (x, rounded, y))
        # A user's preprocess may change the units, so only its result can be held against the grid.
        is_pact = isinstance(site.preprocess, PACT)
        incoming = x if is_pact else rounded
        if has_int_grid(site.quantizer):
            clipped, drawn = self._on_grid(incoming, y, prepared)
        else:
            clipped, drawn = self._from_outputs(incoming, y), incoming
        if is_pact:
            beyond_alpha = (x != rounded) & (rounded != 0)
            self._clipped_by_pact += int(np.count_nonzero(beyond_alpha))
            clipped = clipped | (x != rounded)
        error = np.square(y - x, dtype="float64")
        self._count += int(np.count_nonzero(usable))
        self._clipped += int(np.count_nonzero(clipped))
        self._signal += float(np.square(x, dtype="float64").sum())
        self._noise += float(error.sum())
        self._clipping_noise += float(error[clipped].sum())
        self._histogram.count(drawn[usable & np.isfinite(drawn)][None])
        self._add_peaks(np.abs(x))

    def _on_grid(self, x: ndarray, y: ndarray, prepared: Tensor) -> tuple[ndarray, ndarray]:
        """Which values are clipped, and the values in the histogram's unit."""
        quantizer = self._site.quantizer
        qparams = quantizer.qparams(plain, prepared)
        scale, low, high = (_spread(quantizer, part, prepared) for part in qparams)
        if self._site.repairs.offsets is not None:
            moves = as_array(
                plain.along(self._site.repairs.offsets, prepared, self._site.gain_axis)
            )
            low, high = low + moves, high + moves
        has_range = scale > 0  # Otherwise the channel passes unchanged.
        if not has_range.any():
            return np.zeros(x.shape, bool), x
        step, top = np.where(has_range, scale, 1), round(float(np.max(high - low)))
        if self._used is None:
            self._used = np.zeros(top + 1, bool)
        codes = np.rint(y / step - low).clip(0, len(self._used) - 1).astype(np.intp)
        self._used[codes[np.broadcast_to(has_range, x.shape)]] = True
        steps = x / step - low
        clipped = has_range & (np.abs(steps - top / 2) > top / 2 + _HALF_A_STEP)
        levels = np.arange(top + 1.0)
        if low.size > 1 or (quantizer.range.dynamic and self._site.info.role != "weight"):
            self._unit, x = "level", steps  # The only unit in which all the grids coincide.
        else:
            levels = (levels + low.item()) * scale.item()
        self._levels, self._ends = levels, [float(levels[0]), float(levels[-1])]
        return clipped, x

    def _from_outputs(self, x: ndarray, y: ndarray) -> ndarray:
        """Which values are clipped, judged by the outermost values that come out."""
        distinct = np.unique(y)
        low, high = float(distinct[0]), float(distinct[-1])
        self._ends = [min([low, *self._ends]), max([high, *self._ends])]
        if len(self._levels) <= _MOST_DRAWN_LEVELS:
            self._levels = np.union1d(self._levels, distinct[: _MOST_DRAWN_LEVELS + 1])
        available = 2 ** bits_of(self._site)
        for kept in self._granularities(y):
            shared = tuple(axis for axis in range(y.ndim) if axis not in kept)
            rows = y.transpose(*kept, *shared).reshape(math.prod(y.shape[a] for a in kept), -1)
            if kept and rows.shape[1] <= available:  # So short a row would fit any grid.
                continue
            gaps = np.diff(np.sort(rows), axis=1)
            count = int(np.count_nonzero(gaps, axis=1).max()) + 1
            if count <= available:
                self._most_distinct = max(self._most_distinct, count)
                break
        else:
            self._most_distinct = math.inf
            shared, gaps = tuple(range(y.ndim)), np.diff(distinct)[None]
        steps = [np.median(row[row > 0]) if row.any() else 0 for row in gaps]
        lowest, highest = y.min(shared, keepdims=True), y.max(shared, keepdims=True)
        margin = np.reshape(steps, np.shape(lowest)) * _HALF_A_STEP
        return (x < lowest - margin) | (x > highest + margin)

    def _granularities(self, y: ndarray) -> list[tuple[int, ...]]:
        """Axes along which a scale may vary: none, the channels, the examples, the tokens."""
        channel = self._channel_axis(y)
        found: list[tuple[int, ...]] = [()] if channel is None else [(), (channel,)]
        if y.ndim > 1 and self._site.info.role != "weight":
            found += [(0,), tuple(range(y.ndim - 1))]
        return found

    def _channel_axis(self, x: ndarray) -> int | None:
        axis = self._site.info.channel_axis
        return axis % x.ndim if axis is not None and -x.ndim <= axis < x.ndim else None

    def _add_peaks(self, magnitudes: ndarray) -> None:
        self._peak = max(self._peak, float(magnitudes.max()))
        axis = self._channel_axis(magnitudes)
        if axis is None:
            return
        peaks = magnitudes.max(axis=tuple(a for a in range(magnitudes.ndim) if a != axis))
        if self._channel_peaks is None:
            self._channel_peaks = peaks
        elif self._channel_peaks.shape == peaks.shape:
            self._channel_peaks = np.maximum(self._channel_peaks, peaks)

    def _outliers(self) -> dict[str, Any] | None:
        """The channels that stretch a range which all channels share."""
        peaks = self._channel_peaks
        shares_range = granularity_of(self._site.quantizer) in ("tensor", "token")
        if peaks is None or not shares_range or self._site.info.bounds:
            return None
        if np.count_nonzero(peaks) < 3:
            return None
        ratios = peaks / np.median(peaks[peaks > 0])
        channels = [int(c) for c in np.argsort(-ratios)[:8] if ratios[c] >= OUTLIER_RATIO]
        return {"channels": channels, "ratio": float(ratios.max())} if channels else None

    def result(self) -> dict[str, Any]:
        is_measurable = self._signal > 0 and self._noise > 0
        if self._used is not None:
            used, available = int(self._used.sum()), len(self._used)
        else:
            is_known = 0 < self._most_distinct < math.inf
            used, available = int(self._most_distinct) if is_known else 0, 2 ** bits_of(self._site)
        bars = _bars(self._histogram)
        is_drawn = len(self._levels) <= _MOST_DRAWN_LEVELS
        grid = {
            "unit": self._unit,
            "ends": self._ends,
            "levels": self._levels.tolist() if is_drawn else [],
        }
        return {
            "values": self._count,
            "peak": self._peak,
            "not_finite": self._not_finite,
            "snr_db": 10 * math.log10(self._signal / self._noise) if is_measurable else None,
            "clipped": self._clipped / self._count if self._count else None,
            "clipped_by_pact": self._clipped_by_pact / self._count if self._count else None,
            "clipping_noise": self._clipping_noise / self._noise if self._noise else None,
            "levels_used": used or None,
            "levels": available,
            "outliers": self._outliers(),
            "histogram": bars and bars | grid,
        }
