"""Published quantizers that are not a grid and a range: DSQ and DoReFa."""

from __future__ import annotations

import math

import numpy as np
import paddle
from paddle import Tensor

from .._checks import check_bits, check_choice, check_number
from .._kernels import host, plain
from .._paddle.compiling import is_tracing
from .._paddle.overrides import overridable
from .._plugin import DataInitialized, Plugin, is_set, warn_if_unstarted, without_unstarted
from ._grids import IntGrid
from ._histogram import by_channel, least_error_range
from ._learned import Learned
from ._quantizer import WarnOnce


class _SiteBits(Plugin):
    def __init__(self, bits: int | None) -> None:
        super().__init__()
        self._bits = None if bits is None else check_bits("bits", bits)

    @property
    def bits(self) -> int:
        return self._bits or (self.site.bits if self.site else 8)


class DSQ(_SiteBits, DataInitialized):
    """Differentiable soft quantization: it rounds, and backpropagates through a tanh staircase.

    ``x`` is clipped to learned ends ``[low, high]`` and rounded to ``2**bits`` even levels. In a
    step of width D the soft value is ``tanh(k * (x - middle)) / (1 - alpha)``, with
    ``k = ln(2 / alpha - 1) / D``. Alpha is learned too, and stays between 0 and 0.5.

    Args:
        bits: By default those of the site, or 8.
        alpha: The initial softness.
        low, high: The initial ends. By default those with the least squared error on the first
            training or calibration batch.

    Examples:
        >>> DSQ(2, low=0.0, high=3.0)(paddle.to_tensor([0.25, 0.75, 9.0])).tolist()
        [0.0, 1.0, 3.0]
    """

    def __init__(
        self,
        bits: int | None = None,
        *,
        alpha: float = 0.2,
        low: float | None = None,
        high: float | None = None,
    ) -> None:
        super().__init__(bits)
        alpha = check_number("alpha", alpha, "above 0 and below 0.5", 1e-6, 0.5 - 1e-6)
        start = [0.0, 0.0]
        if low is not None or high is not None:
            first = check_number("low", low, "a number, if high is given")
            last = check_number("high", high, f"above low={low}", math.nextafter(first, math.inf))
            start = [first, last - first]
        self._first_logit = math.log(alpha / (0.5 - alpha))
        self.notice = WarnOnce()
        self.register_buffer("start", paddle.to_tensor(start, "float32"))
        self.register_buffer("started", paddle.full([1], float(start[1] > 0), "float32"))
        # The shift of the low end in spans, and the logarithms of the span's and alpha's changes.
        # All start at zero, so weight decay pulls towards the start.
        self.change = self.new_parameter([3], 0.0)

    def has_started(self) -> bool:
        return is_set(self, "_has_started", self.start, row=1)

    def start_from(self, rows: np.ndarray) -> None:
        start = self._best_start(rows)
        self.start.set_value(start)
        self.started.set_value(np.array([start[1] > 0], np.float32))
        if self.site is None or self.site.role != "weight":
            self.allow_restart()

    def _start(self) -> Tensor:
        return without_unstarted(plain, self.start, self.started, 0.0)

    def _best_start(self, rows: np.ndarray) -> np.ndarray:
        grid = IntGrid(self.bits, symmetric=self.bits == 1 and bool((rows < 0).any()))
        scale, low, high = grid.fit(host, *least_error_range(grid, rows))
        return (np.concatenate([low, high - low]) * scale).astype(np.float32)

    @overridable
    def transform(self, x: Tensor) -> Tensor:
        start = None
        if is_tracing():
            if self.training:
                warn_if_unstarted(self, "start", row=1)
        elif not self.has_started():
            rows = by_channel(self.unpadded(x), None)
            if self.is_updating():
                self.note_sample(rows)
                self.start_from(rows)
            elif self.site is not None and self.site.role == "weight":
                start = paddle.to_tensor(self._best_start(rows), place=x.place)
            else:
                self.notice.warn_unseen(f"DSQ on {self.site}" if self.site else "This DSQ")
        elif self.may_restart and self.is_updating():
            rows, (low, span) = by_channel(self.unpadded(x), None), self._start().tolist()
            if self.needs_restart(rows, max(-low, low + span)):
                self.note_sample(rows)
                self.start_from(rows)
        start = self._start() if start is None else start
        change = (self.change * Learned.GAIN).clip(-10, 10)
        unranged = start[1] <= 0
        span = plain.where(unranged, 1.0, start[1])
        low, steps = start[0] + span * change[0], 2**self.bits - 1
        width = span * change[1].exp() / steps
        alpha = 0.5 * paddle.nn.functional.sigmoid(change[2] + self._first_logit)

        unclipped = (x.clip(-plain.LARGEST, plain.LARGEST) - low) / width
        # Whether the ends of Paddle's clip get a gradient depends on its version.
        inside = (unclipped >= 0) & (unclipped <= steps)
        position = paddle.where(inside, unclipped, unclipped.clip(0, steps))
        index = plain.detached(position).floor().clip(max=steps - 1)
        offset = position - index - 0.5
        soft = (offset * (2 / alpha - 1).log()).tanh() / (1 - alpha)
        hard = (plain.detached(offset) >= 0).astype("float32")
        y = low + width * (index + hard + (soft - plain.detached(soft)) / 2)
        if self.site is not None and self.site.preprocessed:  # PACT needs the gradient.
            beyond = (unclipped <= 0) | (unclipped >= steps)
            y = y + plain.straight_through(paddle.zeros_like(y), x, beyond)
        return paddle.where(unranged.expand_as(x), x, y)


class DoReFa(_SiteBits):
    """DoReFa-Net. With ``R(r) = round(n * r) / n`` and ``n = 2**bits - 1``:

    Activations become ``R(clip(x, 0, 1))``. Weights become
    ``2 * R(tanh(w) / (2 * max|tanh(w)|) + 0.5) - 1``, or at one bit ``sign(w) * mean|w|``.
    Rounding has derivative 1. Both ranges are fixed, so it suits layers that a BatchNorm follows.

    Args:
        bits: By default those of the site, or 8.
        role: ``"weight"`` or ``"activation"``. By default that of the site, or ``"weight"``.

    Examples:
        >>> DoReFa(1, role="activation")(paddle.to_tensor([-1.0, 0.4, 0.6])).tolist()
        [0.0, 0.0, 1.0]
    """

    ignores_magnitude = True
    """Its result does not follow a factor on its input, so a BatchNorm is folded in afterwards."""

    def __init__(self, bits: int | None = None, *, role: str | None = None) -> None:
        super().__init__(bits)
        self._role = None if role is None else check_choice("role", role, ("weight", "activation"))

    def _is_for_weights(self) -> bool:
        return (self._role or (self.site.role if self.site else "weight")) == "weight"

    def _round(self, share: Tensor) -> Tensor:
        steps = 2**self.bits - 1
        return plain.straight_through(
            plain.divide((plain.detached(share) * steps).round(), steps), share
        )

    @overridable
    def transform(self, x: Tensor) -> Tensor:
        if not self._is_for_weights():
            if self.site is not None and self.site.preprocessed:  # PACT needs the gradient.
                return plain.straight_through(self._round(plain.detached(x).clip(0, 1)), x)
            clipped = plain.straight_through(plain.detached(x).clip(0, 1), x, (x >= 0) & (x <= 1))
            return self._round(clipped)
        if self.bits == 1:
            signs = (x >= 0).astype("float32") * 2 - 1
            return plain.straight_through(signs * plain.mean_magnitude(x, None).reshape([]), x)
        squashed = x.tanh()
        magnitudes = squashed.abs().flatten()
        # The gradient of Paddle's max takes quadratic time on the CPU.
        largest = paddle.gather(magnitudes, magnitudes.argmax()).clip(min=1e-30)
        return 2 * self._round(squashed / (2 * largest) + 0.5) - 1

    def integer_grid(self, x: Tensor | None) -> tuple[float, int, int, int]:
        steps = 2**self.bits - 1
        if not self._is_for_weights():
            return 1 / steps, 0, 0, steps
        scale = plain.mean_magnitude(x, None).item() if self.bits == 1 else 1 / steps
        return scale, 0, -steps, steps
