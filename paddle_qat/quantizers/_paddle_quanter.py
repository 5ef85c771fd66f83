"""The quanters and observers of ``paddle.quantization`` as the quantizer of a site."""

from __future__ import annotations

import math
from contextlib import suppress
from typing import Any

import numpy as np
import paddle
from numpy import ndarray
from paddle import Tensor, nn
from paddle.quantization import BaseQuanter

from .._checks import add_context, check_bits
from .._kernels import QParams, backend_for, plain
from .._kernels.spec import STRAIGHT_THROUGH
from .._paddle import places
from .._paddle.attributes import set_own
from .._paddle.compiling import entry_point, is_tracing, traceable
from .._paddle.overrides import overridable
from .._paddle.quanters import Stock, is_observer, stock_settings, untouched, with_old_scalars
from .._paddle.state import ExactState, is_loading
from .._plugin import SiteInfo
from ._declared import Declared, declared, observed_grid, probe_for, probed_grid
from ._formats import FloatGrid
from ._grids import IntGrid
from ._layouts import Groups
from ._quantizer import Quantizer, WarnOnce
from ._ranges import MinMax, MovingAverage
from ._running import RunningExtremes

_FLOAT_GRIDS = {(4, 3): FloatGrid.e4m3, (5, 2): FloatGrid.e5m2}
_SAMPLE_SIZE = 4096


def as_quantizer(layer: nn.Layer, of_weight: bool) -> nn.Layer:
    """Any other layer, and a quanter that names its grid itself, is a plug-in as it stands."""
    if (stock := stock_settings(layer)) is not None:
        return _stock_quantizer(stock, of_weight)
    is_paddles = isinstance(layer, BaseQuanter) and not hasattr(layer, "integer_grid")
    return PaddleQuanter(layer) if is_paddles else layer


def _stock_quantizer(stock: Stock, of_weight: bool) -> Quantizer:
    grid: Any
    if stock.moving_rate is not None:
        average = MovingAverage(stock.moving_rate, start=1.0)
        return Quantizer(IntGrid(stock.bits, narrow=True), average, gradient="identity")
    if isinstance(stock.bits, tuple) and stock.bits in _FLOAT_GRIDS:
        grid = _FLOAT_GRIDS[stock.bits](scaled=True)
    else:  # No weight lies beyond its own largest magnitude, so none has the lowest level.
        grid = IntGrid(stock.bits, narrow=of_weight)
    source = MinMax() if of_weight else RunningExtremes()
    return Quantizer(grid, source, group_size=stock.group_size, gradient="identity")


class StoredGrid(ExactState):
    """The values ``offset + step * k``, for k from low to high. All zeros mean no grid."""

    axis: int | None = None
    layout: Groups | None = None

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("numbers", paddle.zeros([4, 1], "float32"))

    @property
    def on_host(self) -> ndarray:
        buffer = self._buffers["numbers"]
        known = {} if places.is_on_cpu(buffer) else self.host_copies
        if "numbers" not in known:
            known["numbers"] = buffer.numpy()
        return known["numbers"]

    @property
    def is_known(self) -> bool:
        return bool(self.on_host.any())

    def store(self, numbers: ndarray) -> None:
        buffer = self._buffers["numbers"]
        if list(numbers.shape) == buffer.shape:
            buffer.set_value(numbers)
        else:
            self.register_buffer("numbers", paddle.to_tensor(numbers, place=buffer.place))
        self.host_copies["numbers"] = numbers

    def clear(self) -> None:
        if self.is_known:
            self.store(np.zeros_like(self.on_host))

    def round(self, x: Tensor) -> Tensor:
        values = x.astype("float32")
        values = values if self.layout is None else self.layout.arrange(values)
        ops, has_offset = backend_for(values), self.on_host[3].any()
        numbers = ops.read(self.numbers)
        offset = plain.along(ops.as_tensor(numbers[3]), values, self.axis) if has_offset else None
        qparams = QParams(numbers[0], numbers[1], numbers[2])
        y = values if offset is None else values - offset
        y = ops.quantize(y, qparams, self.axis, STRAIGHT_THROUGH)
        y = y if offset is None else y + offset
        return (y if self.layout is None else self.layout.restore(y)).astype(x.dtype)


class PaddleQuanter(nn.Layer):
    """A user's ``BaseQuanter`` or ``BaseObserver``, and the grid that it stands for.

    A quanter's own ``forward`` computes until it is frozen, and from then on its grid does, as
    after Paddle's ``convert``. An observer's grid always does.
    """

    WHILE_INSPECTED = (("is_inspected", True),)
    is_inspected = frozen = False

    def __init__(self, quanter: nn.Layer) -> None:
        super().__init__()
        self.quanter, self.stored = quanter, StoredGrid()
        self.scheme, self.is_observer = type(quanter).__name__, is_observer(quanter)
        self.bits = check_bits(f"{self.scheme}.bit_length()", quanter.bit_length())
        self.notice = WarnOnce()
        self._sample: ndarray | None = None
        self._last: tuple[tuple[int, ...], Any] | None = None
        """The shape and the name of the dtype of the last tensor."""
        self._has_no_grid = False
        self._first_scale: Any = None

    def bind_site(self, site: SiteInfo) -> None:
        self.site = site
        with suppress(Exception):  # Many cannot answer before they have seen data.
            self._first_scale = getattr(self._ask(site.weight_shape or ()), "scale", None)
        if site.role == "weight" and site.weight_shape is not None:
            # A checkpoint must find room for the grid.
            ramp = paddle.linspace(-1, 1, math.prod(site.weight_shape)).reshape(site.weight_shape)
            self._read_grid(ramp)
            self._forget()

    @property
    def layout(self) -> Groups | None:
        return self.stored.layout

    def freeze(self) -> None:
        self.frozen = True
        for parameter in self.parameters():
            parameter.stop_gradient = True

    @entry_point
    def forward(self, x: Tensor) -> Tensor:
        if not self.frozen and (self.training or not (self.is_observer or self.is_inspected)):
            x = self.observe(x)
            if not self.is_observer:
                return x
        return self.transform(x)

    def observe(self, x: Tensor) -> Tensor:
        """The user's own ``forward``, which may change its scales."""
        if is_tracing():
            return traceable(self.quanter)(x)
        self._forget()
        set_own(self, _last=(tuple(x.shape), str(x.dtype).rpartition(".")[2]))
        if self.is_observer and self.site.role != "weight":
            values = x.detach().flatten()
            values = values[:: int(values.size) // _SAMPLE_SIZE | 1].astype("float32").numpy()
            self._sample = values if values.any() else self._sample
        with with_old_scalars(self.quanter):
            return self.quanter(x)

    def _forget(self) -> None:
        self.stored.clear()
        set_own(self, _has_no_grid=False)

    @overridable
    def transform(self, x: Tensor) -> Tensor:
        if not is_tracing():
            self.settle(x)
        if self.stored.is_known:
            return self.stored.round(x)
        if is_tracing() and not self.is_observer:
            return traceable(self.quanter)(x)
        if self.is_observer:
            self.notice.warn_unseen(f"The {self.scheme} on {self.site}")
            return x
        with untouched(self.quanter):
            return self.quanter(x)

    def settle(self, x: Tensor | None = None) -> None:
        """Read the grid if it is not known. That of a weight takes the weight."""
        if self.stored.is_known or self._has_no_grid or (x is None and self.site.role == "weight"):
            return
        if x is None:
            shape, dtype = self._last or ((1,), "float32")
            x = paddle.zeros(shape, dtype)
        self._read_grid(x.detach())
        set_own(self, _has_no_grid=not self.stored.is_known)

    def lacks_a_range(self) -> bool:
        if not self.is_observer or self.site.role == "weight":
            return False
        self.settle()
        return not self.stored.is_known and self._last is None

    def _ask(self, shape: tuple[int, ...]) -> Declared | None:
        with untouched(self.quanter), paddle.no_grad():
            return declared(self.quanter, shape)

    def _read_grid(self, x: Tensor) -> None:
        try:
            said, grid = (self._of_weight if self.site.role == "weight" else self._of_activation)(x)
        except Exception as error:
            add_context(error, f"This came from asking {self.scheme} on {self.site} for its grid.")
            raise
        if said is not None:
            set_own(self.stored, axis=said.axis, layout=said.layout)
            if grid is None or not np.isfinite(grid).all():
                grid = np.zeros((4, len(said.scale)), np.float32)
            self.stored.store(grid)

    def _has_started(self, said: Declared | None) -> bool:
        return said is not None and not np.array_equal(said.scale, self._first_scale)

    def _run(self, x: Tensor) -> tuple[Tensor, Declared | None]:
        with untouched(self.quanter), paddle.no_grad():
            return self.quanter(x.clone()).clone(), declared(self.quanter, tuple(x.shape))

    def _of_weight(self, weight: Tensor) -> tuple[Declared | None, ndarray | None]:
        y, used = self._run(weight)
        if used is None or self.is_observer:
            return used, used and observed_grid(used, used.rows(weight))
        # LSQ+ starts its scale anew in each of its first calls, even after loading.
        trained = self._ask(tuple(weight.shape)) if used.is_trained else None
        kept = trained if trained is not None and self._has_started(trained) else used
        return kept, probed_grid(kept, used, weight, y, of_weight=True)

    def _of_activation(self, x: Tensor) -> tuple[Declared | None, ndarray | None]:
        try:
            said = self._ask(tuple(x.shape))
        except Exception:
            if self._last is not None:
                raise
            said = None  # It has seen no data.
        is_new = self._last is None and not self._has_started(said)
        if said is None or (self.is_observer and is_new):
            return None, None
        if self.is_observer:
            return said, observed_grid(said, None if self._sample is None else self._sample[None])
        probe = probe_for(said, tuple(x.shape), x.dtype)
        y, used = self._run(probe)
        if used is None or (is_new and not np.array_equal(used.scale, said.scale)):
            return said, None
        return said, probed_grid(said, used, probe, y, of_weight=False)

    def integer_grid(self, x: Tensor | None) -> tuple[Any, int, int, int] | None:
        self.settle(x)
        (step, low, high, offset), axis = self.stored.on_host, self.stored.axis
        if not self.stored.is_known or offset.any():
            return None
        if self.site.role == "weight":
            is_usual = axis is None or self.layout is not None or axis == self.site.channel_axis
            return (step, 0, int(low.min()), int(high.max())) if is_usual else None
        has_zero = axis is None and step[0] > 0 and low[0] <= 0 <= high[0]
        return (step.item(), 0, int(low[0]), int(high[0])) if has_zero else None

    def _state_dict_impl(self, *args: Any, **kwargs: Any) -> Any:
        if is_loading(args, kwargs):
            set_own(self, _has_no_grid=False)
        elif self.is_observer and not is_tracing():
            # Observers seldom keep what they saw in a checkpoint. Any error comes again in convert.
            with suppress(Exception):
                self.settle()
        return super()._state_dict_impl(*args, **kwargs)
