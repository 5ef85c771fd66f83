"""The quantizer: a grid, a range and a granularity."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable

from paddle import Tensor

from .._checks import check_choice, check_flag, check_integer
from .._compiling import is_tracing
from .._kernels import Backend, Lattice, Rounding, backend_for
from .._plugin import Plugin, SiteInfo
from ._grids import IntGrid
from ._ranges import Fixed, Range, StoredRange

_GRADIENT_MARGINS = {"clipped": 0.0, "rounded": 0.5, "identity": None}


class UnseenRangeWarning(UserWarning):
    """A quantizer was asked for a result before it had a range."""


class Notice:
    """Lets the quantizers of one model give one warning between them."""

    given = False


class Quantizer(Plugin):
    """Rounds a tensor to ``grid``, between the ends that ``range`` gives.

    Args:
        grid: Which numbers exist.
        range: Where the ends come from. The quantizer keeps its own copy.
        per_channel: One range for each index of ``axis``, not one for the tensor.
        axis: By default the channel axis of the site, or 0 for a quantizer used alone.
        gradient: Rounding always has derivative 1. ``"clipped"`` gives values outside the range
            no gradient, ``"rounded"`` those more than half a step outside, and ``"identity"``
            passes all. Behind a preprocess it is always ``"identity"``: what PACT clips lies
            on or beyond the range's end, so a mask would starve its alpha.

    Example:
        >>> quantizer = Quantizer(IntGrid(3), Fixed(-2.0, 1.5))
        >>> quantizer(paddle.to_tensor([-3.0, 0.3, 0.8, 2.0])).tolist()
        [-2.0, 0.5, 1.0, 1.5]
    """

    collector: Callable[[Tensor], None] | None = None
    """While calibration sets this, tensors go to it and pass unchanged."""

    def __init__(
        self,
        grid: IntGrid,
        range: Range,
        per_channel: bool = False,
        *,
        axis: int | None = None,
        gradient: str = "clipped",
    ) -> None:
        super().__init__()
        if not isinstance(grid, IntGrid):
            raise TypeError(f"grid must be a grid such as IntGrid(8), got {grid!r}.")
        if not isinstance(range, Range):
            raise TypeError(
                "range must be an instance of Fixed, MinMax, MovingAverage or Learned, such as "
                f"MinMax(), got {range!r}."
            )
        if axis is not None and not per_channel:
            raise ValueError(f"axis={axis!r} has no effect unless per_channel=True.")
        self.grid = grid
        self.range = copy.deepcopy(range)
        self.per_channel = check_flag("per_channel", per_channel) and not isinstance(range, Fixed)
        self.axis = None if axis is None else check_integer("axis", axis, "an axis or None", -9, 9)
        self.gradient = check_choice("gradient", gradient, _GRADIENT_MARGINS)
        self.notice = Notice()
        self._prepared = False
        if not self.per_channel:
            self._prepare(None, 1)

    @property
    def bits(self) -> int:
        return self.grid.bits

    @property
    def scheme(self) -> str:
        """A few words for a table."""
        symmetry = "symmetric" if self.grid.symmetric else "asymmetric"
        granularity = "channel" if self.per_channel else "tensor"
        return f"{symmetry}, per {granularity}, {type(self.range).__name__}"

    def bind_site(self, site: SiteInfo) -> None:
        super().bind_site(site)
        if site.preprocessed:
            self.gradient = "identity"
        if not self.per_channel:
            self._prepare(None, 1)
        elif site.role == "weight" and site.weight_shape is not None:
            self._prepare_for_shape(site.weight_shape)
        elif self.axis in (None, site.channel_axis) and site.channels is not None:
            self._prepare(site.channel_axis, site.channels)

    def _prepare(self, axis: int | None, channels: int) -> None:
        of_weight = self.site is not None and self.site.role == "weight"
        self.range.prepare(self.grid, axis, channels, of_weight)
        margin = _GRADIENT_MARGINS[self.gradient]
        self._rounding = Rounding(self.grid.rounding == "half_up", self.grid.half_steps, margin)
        self._prepared = True

    def _prepare_for_shape(self, shape: tuple[int, ...]) -> None:
        axis = self.axis
        if axis is None:
            axis = 0 if self.site is None else self.site.channel_axis or 0
        if not -len(shape) <= axis < len(shape):
            raise ValueError(f"{self._name()} has axis={axis}, which shape {list(shape)} lacks.")
        self._prepare(axis, shape[axis])

    def _fit_channels(self, x: Tensor) -> None:
        """Fail here, because the fused kernel trusts that there is a scale for each channel."""
        if not self._prepared:
            self._prepare_for_shape(tuple(x.shape))
        source = self.range
        has_axis = -x.ndim <= source.axis < x.ndim
        if not (has_axis and (source.dynamic or x.shape[source.axis] == source.channels)):
            raise ValueError(
                f"{self._name()} has ranges for {source.channels} channels on axis "
                f"{source.axis}, but got shape {list(x.shape)}."
            )

    def _name(self) -> str:
        return f"The quantizer on {self.site}" if self.site else "This quantizer"

    def transform(self, x: Tensor) -> Tensor:
        if self.per_channel:
            self._fit_channels(x)
        if self.collector is not None:
            self.collector(x)
            return x
        ops, source = backend_for(x), self.range
        if self.training and not self.frozen:
            source.observe(ops, x, quantizing=True)
        elif not is_tracing() and not source.is_known():
            self._warn_unseen()
        lattice = source.lattice(ops, x)
        return ops.quantize(x, lattice, source.axis, self._rounding, source.learning(ops, x))

    def observe(self, x: Tensor) -> None:
        """Update the range from a training batch that will not be quantized."""
        if self.frozen or 0 in x.shape:
            return
        if self.per_channel:
            self._fit_channels(x)
        self.range.observe(backend_for(x), x.astype("float32"), quantizing=False)

    def lattice(self, ops: Backend, x: Tensor | None = None) -> Lattice:
        """The lattice that evaluation uses. A weight's or a dynamic range needs ``x``."""
        return self.range.lattice(ops, None if x is None else x.astype("float32"))

    def _warn_unseen(self) -> None:
        if self.notice.given:
            return
        self.notice.given = True
        only_zeros = isinstance(self.range, StoredRange) and self.range.has_seen_data()
        warnings.warn(
            f"{self._name()} has {'seen only zeros' if only_zeros else 'not seen any data'}, so "
            "it has no range. Such quantizers pass values on in float. Call "
            "paddle_qat.calibrate(model, batches), or train in model.train() mode, first.",
            UnseenRangeWarning,
            stacklevel=2,
        )

    def __repr__(self) -> str:
        options = ", per_channel=True" if self.per_channel else ""
        return f"Quantizer({self.grid}, {self.range}{options}, gradient={self.gradient!r})"
