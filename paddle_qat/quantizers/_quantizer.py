"""The quantizer: a grid, a range and a granularity."""

from __future__ import annotations

import copy
import math
import warnings
from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor

from .._checks import check_choice, check_flag, check_integer
from .._kernels import Backend, Clip, QParams, Rounding, fused_kernel_for, plain
from .._kernels.spec import STRAIGHT_THROUGH, ChannelGains, WeightChange
from .._paddle import release
from .._paddle.attributes import set_own
from .._paddle.compiling import is_tracing
from .._paddle.overrides import overridable
from .._paddle.recompute import as_in_first_run
from .._plugin import Plugin, Shards, SiteInfo
from ._batched import quantize_batched
from ._compiled import COMPILED
from ._formats import BoundedGrid
from ._grids import Grid, IntGrid, SignOrStepGrid
from ._layouts import Blocks, Groups, Tokens
from ._learned import Learned
from ._ranges import Fixed, MeanMagnitude, MinMax, MovingAverage, PairedMinMax, Range, TunedMinMax
from ._saturation import SaturationBounds

_GRADIENT_MARGINS = {"clipped": 0.0, "rounded": 0.5, "identity": None}
_EXTREMES = (MinMax, PairedMinMax, TunedMinMax)


class WarnOnce:
    """Lets the quantizers of one model give one warning between them."""

    given = False

    def warn_unseen(self, subject: str, only_zeros: bool = False) -> None:
        if not self.given:
            self.given = True
            warnings.warn(
                f"{subject} has {'seen only zeros' if only_zeros else 'not seen any data'}, so it "
                "has no range. Such quantizers pass values on in float. Call "
                "paddle_qat.calibrate(model, batches), or train in model.train() mode, first.",
                stacklevel=2,
            )


class Quantizer(Plugin):
    """Rounds a tensor to ``grid``, between the ends that ``range`` gives.

    Args:
        grid: Which numbers exist.
        range: Where the ends come from. The quantizer keeps its own copy. An unscaled
            ``FloatGrid`` needs none.
        per_channel: One range for each index of ``axis``, not one for the tensor. With
            ``MinMax()`` and ``axis=0`` on an activation, that is one for each example.
        axis: By default the channel axis of the site, or 0 for a quantizer used alone.
        per_token: One ``MinMax`` range for each vector along the last axis.
        group_size: One range for each so many neighbouring weights of an output channel.
        gradient: Rounding always has derivative 1. ``"clipped"`` gives values outside the range
            no gradient, ``"rounded"`` those more than half a step outside, and ``"identity"``
            passes all. Behind a preprocess it is always ``"identity"``: what PACT clips lies
            on or beyond the range's end, so a mask would starve its alpha.
        mode: On the weight of a Linear, ``"aqt"`` first folds the input's per-channel scales
            into the weight's rows, so that the product can be one of integers.

    Examples:
        >>> quantizer = Quantizer(IntGrid(3), Fixed(-2.0, 1.5))
        >>> quantizer(paddle.to_tensor([-3.0, 0.3, 0.8, 2.0])).tolist()
        [-2.0, 0.5, 1.0, 1.5]
    """

    collector: Callable[[Tensor, Tensor], Tensor] | None = None
    """While calibration sets this, it gets each tensor and the range's view of it, and answers."""
    window: SaturationBounds | None = None
    pads_groups = False
    """Whether a channel's last group may be short."""

    def __init__(
        self,
        grid: Grid,
        range: Range | None = None,
        per_channel: bool = False,
        *,
        axis: int | None = None,
        per_token: bool = False,
        group_size: int | None = None,
        gradient: str = "clipped",
        mode: str = "fake_quant",
    ) -> None:
        super().__init__()
        self.grid: Any = grid
        self.range = copy.deepcopy(_checked_range(grid, range))
        if group_size is not None:
            group_size = check_integer("group_size", group_size, "None, or 1 or more", 1)
        if check_flag("per_token", per_token) and (per_channel or group_size):
            raise ValueError("per_token cannot be combined with per_channel or group_size.")
        if per_token and not self.range.dynamic:
            raise ValueError(
                "per_token=True needs the range MinMax(): a token has no range to store."
            )
        if axis is not None and not (per_channel or group_size):
            raise ValueError(f"axis={axis!r} has no effect unless per_channel=True.")
        varies = not isinstance(self.range, Fixed)
        self.per_channel = varies and (check_flag("per_channel", per_channel) or bool(group_size))
        self.group_size = group_size if varies else None
        self.axis = None if axis is None else check_integer("axis", axis, "an axis or None", -9, 9)
        self.gradient = check_choice("gradient", gradient, _GRADIENT_MARGINS)
        self.mode = check_choice("mode", mode, ("fake_quant", "aqt"))
        self.layout: Tokens | Groups | None = Tokens() if per_token else None
        self.notice = WarnOnce()
        self._prepared = False
        if not self.per_channel:
            self._prepare(0 if per_token else None, 1)

    @property
    def bits(self) -> int:
        return self.grid.bits

    @property
    def is_affine(self) -> bool:
        """Whether it is whole steps of one scale for the tensor, or for each channel."""
        return isinstance(self.grid, IntGrid) and self.layout is None

    @property
    def scheme(self) -> str:
        """A few words for a table."""
        grid = "symmetric" if self.grid.symmetric else "asymmetric"
        unit = "token" if self.layout else "channel" if self.per_channel else "tensor"
        unit = f"group of {self.group_size}" if self.group_size else unit
        unit = f"block of {self.layout.size}" if isinstance(self.layout, Blocks) else unit
        kind = grid if isinstance(self.grid, IntGrid) else type(self.grid).__name__
        return f"{kind}, per {unit}, {type(self.range).__name__}"

    def bind_site(self, site: SiteInfo) -> None:
        super().bind_site(site)
        if site.role != "weight" and (self.group_size or self.mode == "aqt"):
            raise ValueError(f"group_size and mode='aqt' are for weights, not for {site}.")
        if site.preprocessed:
            self.gradient = "identity"
        if not self.per_channel:
            self._prepare(0 if self.layout else None, 1)
        elif site.role == "weight" and site.weight_shape is not None:
            self._prepare_for_shape(site.weight_shape)
        elif self.axis in (None, site.channel_axis) and site.channels is not None:
            self._prepare(site.channel_axis, site.channels)

    def _prepare(self, axis: int | None, channels: int) -> None:
        of_weight = self.site is not None and self.site.role == "weight"
        self.range.prepare(self.grid, axis, channels, of_weight)
        if isinstance(self.grid, IntGrid):
            margin = _GRADIENT_MARGINS[self.gradient]
            self._rounding = Rounding(self.grid.rounding == "half_up", self.grid.half_steps, margin)
        self._prepared = True
        if self.site is not None and self.site.shards is not None:
            self._span_shards(self.site.shards)

    def _span_shards(self, shards: Shards) -> None:
        """A range either lies within a shard, and is the rank's own, or spans all of them."""
        axis = self.range.axis
        is_own = bool(self.group_size) or (
            self.per_channel and axis is not None and (axis == 0) == (shards.axis == 0)
        )
        self.range.shard_group = None if is_own else shards.group_id
        for tensor in self.range.state_dict().values():
            tensor.is_distributed = is_own  # Fleet would copy the first rank's to the others.

    def _prepare_for_shape(self, shape: tuple[int, ...]) -> None:
        axis = self.axis
        if axis is None and self.site is not None:
            axis = self.site.channel_axis
        if axis is None:
            axis = self.range.default_axis(len(shape))
        if not -len(shape) <= axis < len(shape):
            raise ValueError(f"{self._name()} has axis={axis}, which shape {list(shape)} lacks.")
        if self.group_size is None:
            self._prepare(axis, shape[axis])
            return
        fan_in = Groups.fan_in(shape, axis)
        if fan_in % self.group_size and not self.pads_groups:
            raise ValueError(
                f"{self._name()} has group_size={self.group_size}, which does not divide the "
                f"{fan_in} weights of a channel. Choose one that does, with a Rule for this layer."
            )
        self.layout = Groups(self.group_size, axis % len(shape), shape)
        self._prepare(0, shape[axis] * math.ceil(fan_in / self.group_size))

    def _check_channels(self, x: Tensor) -> None:
        """Fail here, because the fused kernel trusts that there is a scale for each channel."""
        if not self._prepared:
            self._prepare_for_shape(tuple(x.shape))
        source, shape = self._sub_layers["range"], x.shape
        if isinstance(self.layout, Groups):
            if tuple(shape) != self.layout.shape:
                raise ValueError(
                    f"{self._name()} has groups for shape {list(self.layout.shape)}, "
                    f"but got {list(x.shape)}."
                )
            return
        has_axis = -len(shape) <= source.axis < len(shape)
        if not (has_axis and (source.dynamic or shape[source.axis] == source.channels)):
            raise ValueError(
                f"{self._name()} has ranges for {source.channels} channels on axis "
                f"{source.axis}, but got shape {list(x.shape)}."
            )

    def _name(self) -> str:
        return f"The quantizer on {self.site}" if self.site else "This quantizer"

    def arrange(self, x: Tensor) -> Tensor:
        """``x`` as the range sees it: its ``axis`` runs over the ranges."""
        return x if self.layout is None else self.layout.arrange(x)

    def restore(self, arranged: Tensor, like: Tensor) -> Tensor:
        return arranged if self.layout is None else self.layout.restore(arranged, like)

    def fused(
        self, x: Tensor, clip: Clip | None = None, change: ChannelGains | WeightChange | None = None
    ) -> Tensor | None:
        """``transform`` of ``x`` behind ``clip``, if the fused kernel can do all of that itself."""
        source, ops = self._sub_layers["range"], fused_kernel_for(x)
        fit = COMPILED.get(type(source))
        if fit is None or ops is None or not self._suits_compiled_range(source):
            return None
        if change is None and self.window is not None and self.window.gains is not None:
            return None  # The tensor is scaled already, and the window is not.
        if self.per_channel:
            self._check_channels(x)
        job = ops.job_for(self.arrange(x), source.axis, clip, change)
        fitted = fit(ops, job, source, self)
        if fitted is None:
            return None
        y = job.quantize(fitted[0], self._rounding, fitted[1])
        if source.of_weight and self.layout is None and change is None:
            release.allow(y, job.values)
        return self.restore(y, x)

    @property
    def rounds_rows_apart(self) -> bool:
        """Whether some rows of a table can be rounded without the others."""
        axis = self.layout.axis if isinstance(self.layout, Groups) else self.range.axis
        return (
            self.per_channel and axis == 0 and type(self.range) in (MinMax, MeanMagnitude, Learned)
        )

    def of_rows(self, rows: Tensor) -> Quantizer:
        """A twin for those rows of its table. A learned range is a constant in it."""
        twin, index = copy.copy(self), rows
        if isinstance(self.layout, Groups):
            count = self.range.channels // self.layout.shape[0]
            index = (rows[:, None] * count + paddle.arange(count, dtype=rows.dtype)).flatten()
            shape = rows.shape[0], *self.layout.shape[1:]
            set_own(twin, layout=Groups(self.layout.size, 0, shape))
        state = self.range._buffers | self.range._parameters
        own = {
            key: x.detach() if x.ndim == 1 else paddle.gather(x.detach(), index, 1)
            for key, x in state.items()
        }
        source = self.range.with_state(own)
        set_own(source, channels=index.shape[0])
        set_own(twin, _sub_layers={"range": source})
        return twin

    def fused_hardswish(self, x: Tensor) -> Tensor | None:
        """``x * transform(hardsigmoid(x))``, if the fused kernel can do that in one pass."""
        source, ops, grid = self._sub_layers["range"], fused_kernel_for(x), self.grid
        if ops is None or type(source) is not Fixed or not self._suits_compiled_range(source):
            return None
        if (source.low, source.high) != (0, 1) or grid.symmetric or self._rounding.half_up:
            return None
        return ops.Job(x, None).hardswish(grid.steps)

    def _suits_compiled_range(self, source: Range) -> bool:
        is_usual = type(self.grid) is IntGrid and source.shard_group is None
        knows_window = self.window is None or type(source) is MovingAverage
        return is_usual and knows_window and self.collector is None and self.padding is None

    @overridable
    def transform(self, x: Tensor) -> Tensor:
        y = self.fused(x)
        if y is None and not is_tracing():
            if self.per_channel:
                self._check_channels(x)
            y = quantize_batched(self, x)
        return self._step_by_step(x) if y is None else y

    def _step_by_step(self, x: Tensor) -> Tensor:
        if self.per_channel:
            self._check_channels(x)
        values = self.arrange(x)
        # A padded token has a range of its own, so there is nothing for it to move.
        sample = values if self.padding is None or self.layout else self.unpadded(x)
        source, grid = self.range, self.grid
        if self.window and self._sees_only_its_window():
            sample = self.window.clip(sample)
        if self.collector is not None:
            return self.collector(x, sample)
        ops = source.backend(x, None if isinstance(grid, IntGrid) else plain)
        updates_after = self.is_updating() and source.is_settled()
        if self.is_updating() and not updates_after:
            source.observe(ops, sample, quantizing=True)
        elif not is_tracing() and not source.is_known():
            self.notice.warn_unseen(self._name(), only_zeros=source.has_seen_data())
        if ops is plain and sample is values and self._spans_largest_magnitude():
            bound = source.largest(values.detach())
            y = plain.quantize_to_largest(values, bound, source.axis, grid.signed_limits[1])
        elif isinstance(grid, IntGrid):
            qparams, learning = self._qparams(ops, sample), source.learning(ops, values)
            qparams = self._as_in_first_run(qparams)
            y = ops.quantize(values, qparams, source.axis, self._rounding, learning)
        else:
            y = self._quantize_to_bound(grid, values, sample)
        if updates_after:
            source.observe(ops, sample, quantizing=True)
        return self.restore(y, x)

    def _sees_only_its_window(self) -> bool:
        """A range is about to be searched for, or follows one that was."""
        source = self.range
        if self.is_updating() and (source.has_profile() or (self.window and self.window.gains)):
            return True
        return not is_tracing() and bool(self.collector or not source.is_known())

    def _as_in_first_run(self, fitted: Any) -> Any:
        """By the time that a block is recomputed, later calls may have moved the range."""
        moves = self.training and not self.range.dynamic and not is_tracing()
        return as_in_first_run(self, fitted) if moves else fitted

    def _spans_largest_magnitude(self) -> bool:
        """Whether, in eager mode, it is the usual quantizer of a weight at 8 bits."""
        source, grid = self.range, self.grid
        if is_tracing() or type(source) not in _EXTREMES or type(grid) is not IntGrid:
            return False
        is_mirrored = grid.symmetric and grid.narrow and grid.bits > 2
        return is_mirrored and source.clipping_coeff == 1 and self._rounding == STRAIGHT_THROUGH

    def _quantize_to_bound(self, grid: BoundedGrid, x: Tensor, sample: Tensor) -> Tensor:
        bound = plain.along(self._as_in_first_run(self._bound(sample)), x, self.range.axis)
        y, inside = grid.quantize(plain.detached(x), bound)
        if not isinstance(self.range, Fixed):
            unranged = (bound <= 0).expand_as(x)
            y, inside = paddle.where(unranged, plain.detached(x), y), inside | unranged
        return plain.straight_through(y, x, None if self.gradient == "identity" else inside)

    def _bound(self, sample: Tensor | None) -> Tensor:
        return self.grid.cover(plain, *self.range.ends(self.range.backend(sample, plain), sample))[
            1
        ]

    def _qparams(self, ops: Backend, sample: Tensor | None) -> QParams:
        assert isinstance(self.grid, IntGrid)
        if isinstance(self.range, Fixed) and self.range.low == self.range.high:
            return QParams(ops.constant(1), ops.constant(0), ops.constant(0))
        low, high = self.range.ends(ops, sample)
        if self.window is not None:
            low, high = self.window.fit(ops, low, high, self.grid.steps)
        return self.grid.fit(ops, low, high)

    def observe(self, x: Tensor, always: bool = False) -> None:
        """Update the range from a batch that will not be quantized: in training, or ``always``."""
        if not (self.is_updating() or (always and not self.frozen)) or 0 in x.shape:
            return
        if self.per_channel:
            self._check_channels(x)
        sample = self.arrange(self.unpadded(x.astype("float32")))
        if self.window and self._sees_only_its_window():
            sample = self.window.clip(sample)
        self.range.observe(self.range.backend(x), sample, quantizing=False)

    def qparams(self, ops: Backend, x: Tensor | None = None) -> QParams:
        """The qparams of an ``IntGrid`` in evaluation. A weight's or a dynamic one needs ``x``."""
        return self._qparams(
            self.range.backend(x, ops), None if x is None else self.arrange(x.astype("float32"))
        )

    def step(self, x: Tensor | None = None) -> Tensor:
        """For each range, the unit of the grid's values in evaluation; 0 where there is none."""
        grid = self.grid
        if isinstance(grid, IntGrid):
            scale, low, _ = self.qparams(plain, x)
            return paddle.where(low == low.floor(), scale, scale / 2)
        bound = self._bound(None if x is None else self.arrange(x.astype("float32")))
        return grid.step(bound) * (bound > 0).astype("float32")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.bits} bits, {self.scheme}, {self.gradient} gradient)"


def _checked_range(grid: Any, source: Any) -> Range:
    if not isinstance(grid, (IntGrid, BoundedGrid)):
        raise TypeError(f"grid must be a grid such as IntGrid(8), got {grid!r}.")
    if isinstance(grid, BoundedGrid) and not grid.needs_range:
        return Fixed(-1, 1)
    if not isinstance(source, Range):
        raise TypeError(
            "range must be an instance of Fixed, MinMax, MovingAverage, Learned or GetBounds, "
            f"such as MinMax(), got {source!r}."
        )
    if isinstance(source, Learned) and not isinstance(grid, IntGrid):
        raise ValueError(f"Learned needs an IntGrid. With {grid}, use MovingAverage or GetBounds.")
    return source


class Binary(Quantizer):
    """One bit: ``B * sign(x)``, where the sign of 0 is +1.

    For a weight, and used alone, B is the mean magnitude (of each output channel, at a site) and
    the gradient is 1. For an activation B is learned, and values beyond it get no gradient. An
    activation that is never negative, such as a ReLU's, would be constant; it gets 0 and B.

    Examples:
        >>> Binary()(paddle.to_tensor([-1.0, 0.5, 4.5])).tolist()
        [-2.0, 2.0, 2.0]
    """

    def __init__(self) -> None:
        super().__init__(IntGrid(1), MeanMagnitude(), gradient="identity")

    def bind_site(self, site: SiteInfo) -> None:
        self.per_channel = site.role == "weight"
        if site.role != "weight":
            self.grid, self.range = SignOrStepGrid(1, symmetric=False), Learned()
            self.gradient = "clipped"
        super().bind_site(site)
