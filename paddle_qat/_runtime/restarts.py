"""Starting again where a model was calibrated on data of quite another size than it trains on.

Its ranges would take hundreds of steps to follow, and its gains and corrected biases never would.
"""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
from paddle import nn

from .._paddle.compiling import entry_point, forget_programs, is_tracing
from .._paddle.ranks import gather_objects, replica_groups
from .._paddle.structure import as_array
from ..preprocess import PACT
from ..quantizers import Learned, Quantizer
from ..quantizers._ranges import StoredRange
from .input_mean import InputMean
from .modes import sites_of
from .site import Site

_TOO_SMALL, _TOO_LARGE = 1 / 16, 4.0
"""The peak of a batch, and its root mean square, over the largest magnitude of the range."""
_BATCHES = 3
"""One batch may be silence."""


class RangeCheck:
    """It holds the first training batches against the range of the model's first activation."""

    def __init__(self, model: nn.Layer, site: Site) -> None:
        self._model, self._site, self._misfits = model, site, 0
        self._reach = site.quantizer.range.largest_magnitude()
        self._sizes: tuple[float, float] | None = None
        self._hook: Any = None

    @classmethod
    def of(cls, model: nn.Layer) -> RangeCheck | None:
        sites = [x for x in sites_of(model) if x.info.role != "weight" and x.is_on]
        site = min(sites, key=lambda x: int(x.key or 0), default=None)
        if site is None or not isinstance(quantizer := site.quantizer, Quantizer):
            return None
        if (
            not isinstance(site.preprocess, (PACT, type(None)))
            or not quantizer.is_updating()
            or not quantizer._prepared
        ):
            return None
        source = quantizer.range  # Any other follows the data soon enough.
        is_slow = source.has_profile() or (type(source) is Learned and source.has_started())
        return cls(model, site) if is_slow else None

    def begin(self) -> None:
        self._sizes, self._hook = None, self._site.register_forward_pre_hook(self._note)

    @entry_point
    def _note(self, site: Site, args: Any) -> None:
        if is_tracing():
            return
        values, window = as_array(site.quantizer.unpadded(args[0])), site.quantizer.window
        values = np.abs(values[np.isfinite(values)], dtype=np.float64)
        is_clipped = site.preprocess is not None and not site.preprocess.is_calibrated
        if values.any() and site.is_on:
            typical = 0.0 if is_clipped or window else float(np.sqrt(np.mean(values**2)))
            self._sizes = values.max() / self._reach, typical / self._reach

    def end(self) -> bool:
        """Whether the check is over."""
        self._hook.remove()
        found = [sizes for sizes in gather_objects(self._sizes, replica_groups()) if sizes]
        if any(peak > _TOO_SMALL and typical < _TOO_LARGE for peak, typical in found):
            return True
        self._misfits += 1
        if self._misfits == _BATCHES and found:
            warnings.warn(
                f"At {self._site.info}, the training batches reach {found[0][0]:.2g} times the "
                "calibrated range. So all ranges start again from the training data, without what "
                "calibrate found. Give calibrate batches that are normalised as in training.",
                stacklevel=2,
            )
            _forget_calibration(self._model)
        return self._misfits == _BATCHES


def _forget_calibration(model: nn.Layer) -> None:
    for layer in model.sublayers(include_self=True):
        if isinstance(layer, Site):
            layer.drop_repairs("compensation", "left_float", "log_gains", "offsets")
        elif isinstance(layer, (InputMean, PACT)):
            layer.clear()
        elif isinstance(layer, Quantizer) and isinstance(layer.range, StoredRange):
            layer.range.clear()
    forget_programs()
