"""The keys, ranges and weights of checkpoints from Paddle 3's ``QAT`` and ``PTQ``."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Container, Mapping

import numpy as np
from numpy import ndarray
from paddle import nn

from .._runtime.ports import has_ports, ports_of
from .._runtime.site import Site
from ..quantizers import IntGrid, MinMax, MovingAverage, Quantizer
from ..quantizers._declared import grid_of_bounds
from ..quantizers._paddle_quanter import PaddleQuanter
from ..quantizers._running import RunningExtremes
from .foreign_checkpoints import SAME_SETTINGS, their_range

State = dict[str, ndarray]

_QUANTER = re.compile(r"(?:(.*?)\.)??(weight_quanter|activation_quanter|_observer)\.(.+)")
_SCALES, _ZERO_POINT = "_dequanter._scales", "_dequanter._zero_point"


class Paddle3Checkpoint:
    """``state`` has this package's keys. What the model has no place for keeps its own."""

    def __init__(self, given: State, layers: Mapping[str, nn.Layer], own: Container[str]) -> None:
        self.state: State = {}
        self.problems: list[str] = []
        self.is_converted = False
        self._given, self._layers = given, layers
        self._names = {layer: name for name, layer in reversed(list(layers.items()))}
        quanters: dict[tuple[str, str], State] = defaultdict(dict)
        for key, array in given.items():
            name = key if key in own else re.sub(r"(^|\.)_observed\.", r"\1", key)
            found = None if name in own else _QUANTER.fullmatch(name)
            if found is None:
                self.state[name if name in own else key] = array
            elif not self._is_second_key(found[1] or "", found[3], array):
                quanters[found[1] or "", found[2]][found[3]] = array
        self.is_paddles = bool(quanters) or self.state.keys() != given.keys()
        filled: set[Site] = set()
        for (name, slot), fields in quanters.items():
            site, prefix = self._site(name, slot), f"{name}.{slot}".lstrip(".")
            if slot == "weight_quanter" and _SCALES in fields and "_quanter._scales" not in fields:
                self._dequantize(name, site, fields)
            if site is not None and site not in filled:
                filled.add(site)
                self._fill(site, prefix, fields)
            else:
                self.state |= {f"{prefix}.{field}": array for field, array in fields.items()}

    def _is_second_key(self, name: str, field: str, array: ndarray) -> bool:
        """A quanter that keeps its layer saves that layer's tensors again."""
        parts = field.split(".")
        keys = (
            ".".join(filter(None, (name, wrapper, *parts[start:])))
            for wrapper in ("", "_observed")
            for start in range(1, len(parts))
        )
        return any(np.array_equal(self._given.get(key, ()), array) for key in keys)

    def _site(self, name: str, slot: str) -> Site | None:
        if name not in self._layers:
            return None
        if slot == "weight_quanter":
            return self._layers[name]._sub_layers.get("weight_site")
        layer = self._layers[name]
        inputs = ports_of(layer).calls[0].inputs if has_ports(layer) else []
        return next((site for _, site in inputs), None)

    def _fill(self, site: Site, prefix: str, fields: State) -> None:
        quantizer, owner = site.quantizer, f"{self._names[site]}.quantizer"
        if _SCALES in fields:
            self.is_converted = True
            self._fill_converted(quantizer, owner, prefix, fields)
        elif isinstance(quantizer, PaddleQuanter):
            self.state |= {f"{owner}.quanter.{field}": array for field, array in fields.items()}
            self.state[f"{owner}.stored.numbers"] = np.zeros_like(quantizer.stored.on_host)
        elif isinstance(quantizer, Quantizer):
            theirs = {f"{prefix}.{field}": array for field, array in fields.items()}
            self.state |= their_range(owner, quantizer, f"{prefix}._scale", theirs, self.problems)
        else:
            self.state |= {f"{owner}.{field}": array for field, array in fields.items()}

    def _fill_converted(self, quantizer: nn.Layer, owner: str, prefix: str, fields: State) -> None:
        bounds = fields[_SCALES].T.ravel()
        source = quantizer.range if isinstance(quantizer, Quantizer) else None
        is_symmetric = source is not None and quantizer.grid.symmetric
        if isinstance(quantizer, PaddleQuanter):
            grid = grid_of_bounds(bounds, quantizer.bits)
            if _has_zero_points(fields):
                grid[0], grid[1:3] = bounds, grid[1:3] - fields[_ZERO_POINT].T.ravel()
            self.state[f"{owner}.stored.numbers"] = grid
            # The grid is all that a converted model has.
            for field, tensor in quantizer.quanter.state_dict().items():
                self.state[f"{owner}.quanter.{field}"] = tensor.astype("float32").numpy()
        elif is_symmetric and type(source) in (MovingAverage, RunningExtremes):
            ones = np.ones_like(bounds)
            self.state[f"{owner}.range.state"] = np.stack([-bounds, bounds, ones, ones])
        elif not (is_symmetric and type(source) is MinMax and source.channels == bounds.size):
            self.problems.append(
                f"{prefix} has another grid or range than {owner}. {SAME_SETTINGS}"
            )

    def _dequantize(self, name: str, site: Site | None, fields: State) -> None:
        """Unless it is told to keep the weights, ``convert`` writes their levels over them."""
        key = f"{name}.weight".lstrip(".")
        if key not in self.state:
            return
        levels, scales = self.state[key].astype(np.float32), fields[_SCALES]
        quantizer, largest = site and site.quantizer, float(np.abs(levels).max())
        if scales.ndim == 2:
            size = len(levels) // len(scales)
            scales, shifts = (np.repeat(fields[x], size, 0) for x in (_SCALES, _ZERO_POINT))
            if _has_zero_points(fields):
                self.state[key] = (levels - shifts) * scales
                return
        elif scales.size > 1:
            axis = quantizer.stored.axis if isinstance(quantizer, PaddleQuanter) else None
            axis = int(levels.ndim == 2) if axis is None else axis
            scales = scales.reshape([-1 if dim == axis else 1 for dim in range(levels.ndim)])
        top = _top_level(quantizer, levels)
        reaches_top = isinstance(getattr(quantizer, "range", None), MinMax) and largest > 0
        if largest > top + 1 or (reaches_top and largest != top):
            self.problems.append(
                f"{key} has levels of up to {largest:.0f}, not {top:.0f}. Use its bit width"
            )
        self.state[key] = levels * (scales / np.float32(top))


def _has_zero_points(fields: State) -> bool:
    """Only with groups does Paddle read them, and then it takes the scales for steps."""
    return fields[_SCALES].ndim == 2 and bool(fields[_ZERO_POINT].sum() != 0)


def _top_level(quantizer: nn.Layer | None, levels: ndarray) -> float:
    if isinstance(quantizer, Quantizer) and not isinstance(quantizer.grid, IntGrid):
        return getattr(quantizer.grid, "largest", 1)
    if isinstance(bits := getattr(quantizer, "bits", None), int):
        return 2 ** (bits - 1) - 1
    if not np.array_equal(levels, levels.round()):  # FP8.
        return float(np.abs(levels).max())
    return 2 ** np.ceil(np.log2(max(levels.max() + 1, -levels.min(), 2))) - 1
