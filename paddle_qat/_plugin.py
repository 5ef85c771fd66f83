"""What the package's own plug-ins share, and what any plug-in is told about its site."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import paddle
from paddle import Tensor, nn

from ._checks import shown
from ._kernels import Array, Backend
from ._kernels.spec import LARGEST
from ._paddle import autograd, places
from ._paddle.attributes import get_own, pop_own, set_own
from ._paddle.compiling import entry_point, is_tracing
from ._paddle.precision import without_auto_cast
from ._paddle.recompute import is_recomputing
from ._paddle.state import ExactState

Role = Literal["weight", "input", "output", "gate"]


class Shards(NamedTuple):
    """A tensor is split along ``axis`` over the ranks of a communication group."""

    group_id: int
    axis: int


@dataclass(frozen=True)
class SiteInfo:
    """The argument of a plug-in's optional ``bind_site`` method."""

    layer: str
    role: Role
    bits: int
    weight_shape: tuple[int, ...] | None = None
    channel_axis: int | None = None
    channels: int | None = None
    preprocessed: bool = False
    shards: Shards | None = None
    of_table: bool = False
    """Whether the layer is an Embedding."""
    has_heads: bool = False
    """Whether the tensor is an attention operand: ``[batch, heads, length, width]``."""
    bounds: tuple[float, float] | None = None
    """The ends that the tensor is known to lie between, as probabilities do."""
    may_saturate: bool = False
    """Whether the target adds this weight's products in pairs, in too few bits."""
    pairs_channels: bool = False
    """Whether both products of such a pair are of one position of the kernel."""
    may_widen: bool = False
    """Whether the target takes this weight's scales as they are, so that they can be tuned."""
    may_be_halved: bool = False
    """Whether the target drops this weight's lowest bit on some processors."""
    block: int | None = None
    """For the input of a layer whose weight has groups, their size."""
    symmetric: bool = False
    """Whether the target has no zero point for this tensor."""

    def __str__(self) -> str:
        return f"the {self.role} of {shown(self.layer)}"


class DataInitialized:
    """State that starts from the first batch, which several ranks must then agree on.

    That batch may be no real one, such as zeros to check a shape. So the state starts again if
    the next few are of quite another size.
    """

    _SAMPLE_SIZE = 1 << 16
    _BATCHES_TO_RESTART_IN = 8
    _FEWEST_TO_JUDGE = 16
    _samples: list[np.ndarray] | None = None
    _batches_to_judge = 0
    _was_too_wide = False

    @property
    def may_restart(self) -> bool:
        if self._batches_to_judge <= 0:
            return False
        # A step must not wait for a device, so there only passes without backward are in doubt.
        own = get_own(self, "_parameters").values()
        return all(places.is_on_cpu(parameter) or parameter.grad is None for parameter in own)

    def allow_restart(self) -> None:
        set_own(self, _batches_to_judge=self._BATCHES_TO_RESTART_IN, _was_too_wide=False)

    def needs_restart(self, values: np.ndarray, reach: float) -> bool:
        """``reach`` is the start's largest magnitude. Asking again gives the same failure."""
        magnitudes, is_too_wide = np.abs(values[(np.abs(values) < LARGEST) & (values != 0)]), False
        if magnitudes.size >= self._FEWEST_TO_JUDGE:
            # A quiet batch may be the odd one itself, so it takes two in a row.
            is_too_wide = bool(reach > 8 * magnitudes.max())
            typical = np.sqrt(np.square(magnitudes, dtype=np.float64).mean())
            if (is_too_wide and self._was_too_wide) or typical > 1.5 * reach:
                return True
        set_own(self, _batches_to_judge=self._batches_to_judge - 1, _was_too_wide=is_too_wide)
        return False

    def has_started(self) -> bool:
        raise NotImplementedError

    def start_from(self, rows: np.ndarray) -> None:
        """Start anew from values with a row for each channel."""
        raise NotImplementedError

    def keep_samples(self) -> None:
        set_own(self, _samples=[])

    def take_samples(self) -> list[np.ndarray]:
        return pop_own(self, "_samples") or []

    def note_sample(self, rows: np.ndarray) -> None:
        if self._samples is None:
            return
        if rows.size > self._SAMPLE_SIZE:
            finite = np.where(np.isfinite(rows), rows, 0)
            chosen = np.random.default_rng(0).choice(
                rows.shape[1], self._SAMPLE_SIZE // len(rows) + 1
            )
            rows = np.column_stack([rows[:, chosen], finite.min(axis=1), finite.max(axis=1)])
        self._samples.append(rows)


class Plugin(ExactState):
    """One of the package's own plug-ins. It computes in float32 and returns the input's dtype."""

    frozen = False
    is_synced = False
    site: SiteInfo | None = None
    padding: Callable[[Tensor], Tensor | None] | None = None
    """While a padding mask is set: which elements of a tensor are real, if any are not."""

    def __init__(self) -> None:
        super().__init__()
        if not is_tracing():  # Better now than first inside a block that is recomputed.
            autograd.is_as_assumed()

    def is_updating(self) -> bool:
        return self.training and not self.frozen and not is_recomputing()

    def unpadded(self, x: Tensor) -> Tensor:
        """``x`` for statistics, which all leave out NaN."""
        keep = None if self.padding is None else self.padding(x)
        if keep is None:
            return x
        return paddle.where(keep.expand_as(x), x, paddle.full_like(x, float("nan")))

    def bind_site(self, site: SiteInfo) -> None:
        self.site = site

    def freeze(self) -> None:
        self.frozen = True
        for parameter in self.parameters():
            # Without this, momentum and weight decay would keep moving it.
            parameter.stop_gradient = True

    @entry_point
    def forward(self, x: Tensor) -> Tensor:
        holders = (self, *self._sub_layers.values())
        own = (x for each in holders for x in (*each._parameters.values(), *each._buffers.values()))
        return without_auto_cast(self._in_float32, places.beside(x, next(own, None)))

    def _in_float32(self, x: Tensor) -> Tensor:
        if x.dtype == paddle.float32:
            return x if 0 in x.shape else self.transform(x)
        if not paddle.is_floating_point(x):
            raise TypeError(
                f"{type(self).__name__} needs a floating-point tensor, got {x.dtype}"
                f"{f' at {self.site}' if self.site else ''}. Cast it with .astype('float32')."
            )
        return x if 0 in x.shape else self.transform(x.astype("float32")).astype(x.dtype)

    def transform(self, x: Tensor) -> Tensor:
        """The plug-in's function, on a float32 tensor that is not empty."""
        raise NotImplementedError


def is_set(owner: ExactState, name: str, flag: Tensor, row: int = 0) -> bool:
    """Whether a row of ``flag`` has become positive. Off the CPU it is read only until it has."""
    known = {} if places.is_on_cpu(flag) else owner.host_copies
    if not known.get(name):
        known[name] = bool(flag.numpy()[row].max() > 0)
    return known[name]


def without_unstarted(ops: Backend, value: Array, share: Array, unstarted: float) -> Array:
    """What ``value`` is once it has started, in an average where only ``share`` of it had.

    A share of 0 leaves it as it is: it has not started, or its checkpoint has no share.
    """
    share = ops.where(share > 0, share, 1.0)
    return (value - (1 - share) * unstarted) / share


def warn_if_unstarted(owner: nn.Layer, buffer: str, row: int = 0) -> None:
    """A traced program cannot search for a start. The buffer's eager values say if one is due."""
    if not owner._buffers[buffer].numpy()[row].max() > 0:
        warnings.warn(
            "Under to_static(full_graph=True), a learned range cannot search for its start: "
            "Learned takes the first batch's extremes, and DSQ stays float. Call "
            "paddle_qat.calibrate(model, batches) before to_static.",
            stacklevel=2,
        )
