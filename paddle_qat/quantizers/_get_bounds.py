"""AQT's GetBounds: a bound from running statistics, recomputed on a schedule."""

from __future__ import annotations

from collections.abc import Sequence

import paddle
from paddle import Tensor

from .._checks import check_flag, check_integer, check_number
from .._kernels import Array, Backend, plain
from .._paddle.ranks import gather
from .._plugin import is_set, without_unstarted
from ._grids import Grid
from ._ranges import UpdatedRange

_COEFFICIENTS = (
    *("stddev_coeff", "absdev_coeff", "mix_coeff", "fixed_bound"),
    *("mean_of_max_coeff", "cams_coeff", "cams_stddev_coeff"),
)
_FLAGS = ("reset_stats", "use_cams", "exclude_zeros", "use_mean_of_max", "use_old_code")


class GetBounds(UpdatedRange):
    """The range ``[-B, B]``, with B computed from statistics of the training batches.

    It keeps averages of the batches' mean (mu), mean magnitude (a), mean square (v), minimum and
    maximum. With ``sigma = sqrt(v - mu**2)`` and P the larger magnitude of the last two, the first
    line that applies gives B:

    | not use_old_code | fixed_bound + mean_of_max_coeff * P + stddev_coeff * sqrt(v)        |
    |                  | + absdev_coeff * a + cams_coeff * (|mu| + cams_stddev_coeff * sigma) |
    | use_cams         | |mu| + stddev_coeff * sigma                                          |
    | use_mean_of_max  | P                                                                    |
    | otherwise        | mix_coeff * stddev_coeff * sqrt(v) + (1 - mix_coeff) * absdev_coeff * a |

    Args:
        initial_bound: B until the first update. -1 passes values unchanged.
        ema_coeff: The weight of each new batch, without debiasing. ``None`` weighs all alike.
        exclude_zeros: Leave zeros out of the statistics.
        reset_stats: Start the statistics afresh after each update of B.
        update_start: The training call, counted from 0, that first updates B; -1 for none.
        update_every: The calls between updates after that; -1 for no more.

    Examples:
        >>> quantizer = Quantizer(AqtGrid(8), GetBounds(initial_bound=2.0))
        >>> _ = quantizer.eval()
        >>> round(quantizer(paddle.to_tensor([9.0])).item(), 3)
        2.0
    """

    # A summary is the sums of x, |x| and x**2, the extremes, and the number of elements.
    _SUMMED, _LEAST, _GREATEST = (0, 1, 2, 5), (3,), (4,)
    _STATE = ("bound", "statistics", "calls", "started")

    def __init__(
        self,
        *,
        initial_bound: float = -1.0,
        stddev_coeff: float = 3.0,
        absdev_coeff: float = 2.0,
        mix_coeff: float = 1.0,
        ema_coeff: float | None = None,
        reset_stats: bool = False,
        use_cams: bool = False,
        exclude_zeros: bool = False,
        use_mean_of_max: bool = False,
        use_old_code: bool = True,
        fixed_bound: float = 0.0,
        mean_of_max_coeff: float = 0.0,
        cams_coeff: float = 0.0,
        cams_stddev_coeff: float = 0.0,
        update_start: int = 0,
        update_every: int = 1,
    ) -> None:
        given = locals()
        super().__init__()
        for name in _COEFFICIENTS:
            setattr(self, name, check_number(name, given[name], "a number >= 0", 0))
        for name in _FLAGS:
            setattr(self, name, check_flag(name, given[name]))
        check_number("mix_coeff", mix_coeff, "a number from 0 to 1", 0, 1)
        if initial_bound != -1:
            check_number("initial_bound", initial_bound, "-1 or a number >= 0", 0)
        if ema_coeff is not None:
            check_number("ema_coeff", ema_coeff, "None or a number from 0 to 1", 0, 1)
        self.initial_bound, self.ema_coeff = float(initial_bound), ema_coeff
        self.update_start = check_integer("update_start", update_start, "-1 or more", -1)
        lowest = -1 if update_every == -1 else 1
        self.update_every = check_integer("update_every", update_every, "-1, or 1 or more", lowest)

    def default_axis(self, rank: int) -> int:
        return 1 if rank == 4 else -1

    def prepare(self, grid: Grid, axis: int | None, channels: int, of_weight: bool) -> None:
        super().prepare(grid, axis, channels, of_weight)
        self.register_buffer("bound", paddle.full([1, channels], self.initial_bound, "float32"))
        self.register_buffer("started", paddle.zeros([1, channels], "float32"))
        # The rows are mu, a, v, the minimum, the maximum and the number of batches in them.
        self.register_buffer("statistics", paddle.zeros([6, channels], "float32"))
        self.register_buffer("calls", paddle.zeros([1], "int64"))

    def is_known(self) -> bool:
        return is_set(self, "_has_started", self.started) or is_set(self, "_has_bound", self.bound)

    def has_seen_data(self) -> bool:
        return False

    def _nothing_pending(self) -> list[float]:
        return [0.0, 0.0, 0.0, plain.LARGEST, -plain.LARGEST, 0.0]

    def observe(self, ops: Backend, x: Tensor, quantizing: bool) -> None:
        summary = self.summarise(ops, x, quantizing)
        self.take_in(plain, summary)
        self._add_pending(plain, summary)

    def summarise(self, ops: Backend, x: Tensor, quantizing: bool) -> list[Array]:
        x, axis = plain.detached(x), self.axis
        counted = x.abs() < plain.LARGEST**0.5
        if self.exclude_zeros:
            counted = counted & (x != 0)
        kept = plain.where(counted, x, 0.0)
        rows = [plain.reduce(values, axis, "sum") for values in (kept, kept.abs(), kept.square())]
        rows += [plain.reduce(plain.where(counted, x, plain.LARGEST), axis, "min")]
        rows += [plain.reduce(plain.where(counted, x, -plain.LARGEST), axis, "max")]
        rows += [plain.reduce(counted.astype("float32"), axis, "sum")]
        if self.shard_group is None:
            return rows
        shards = gather(paddle.stack(rows), [paddle.distributed.get_group(self.shard_group)])
        return super()._merged(plain, shards.reshape([-1, 6, self.channels]))

    def _merged(self, ops: Backend, summaries: Array) -> list[Array]:
        """As in AQT, the extremes are averaged over the replicas that had any elements."""
        summaries = ops.as_tensor(summaries)
        rows, has_any = super()._merged(plain, summaries), summaries[:, 5] > 0
        replicas = has_any.astype("float32").sum(axis=0).clip(min=1)
        for row in (3, 4):
            rows[row] = plain.where(has_any, summaries[:, row], 0.0).sum(axis=0) / replicas
        return rows

    def add_statistics(self, summary: Sequence[Tensor]) -> None:
        old, elements = plain.read(self.statistics), summary[5]
        batches = old[5] + 1
        weight = 1 / batches if self.ema_coeff is None else self.ema_coeff
        new = [summary[row] / elements.clip(min=1) for row in range(3)] + [summary[3], summary[4]]
        rows = [
            paddle.where(elements > 0, old[row] + (value - old[row]) * weight, old[row])
            for row, value in enumerate(new)
        ]
        plain.write(self.statistics, [*rows, batches])

    def take_in(self, ops: Backend, summary: Sequence[Tensor]) -> None:
        self.add_statistics(summary)
        since = self.calls - self.update_start
        if self.update_start >= 0:
            repeats = self.update_every > 0
            self._update((since >= 0) & (since % self.update_every == 0) if repeats else since == 0)
        paddle.assign(self.calls + 1, self.calls)

    def update_bounds(self) -> None:
        """Recompute B from the statistics now, whatever the mode and the schedule."""
        self._update(paddle.full([1], True))

    def _update(self, is_due: Tensor) -> None:
        statistics = plain.read(self.statistics)
        bound = self._bound_from(statistics)
        # Statistics of nothing, or of zeros, leave the bound that there is.
        is_new = is_due & (bound > 0)
        plain.write(self.bound, [paddle.where(is_new, bound, plain.read(self.bound)[0])])
        plain.write(self.started, [plain.where(is_new, 1.0, plain.read(self.started)[0])])
        if self.reset_stats:
            plain.write(self.statistics, [statistics * (~is_due).astype("float32")])

    def _bound_from(self, statistics: Tensor) -> Tensor:
        mean, magnitude, square = statistics[0].abs(), statistics[1], statistics[2]
        peak = paddle.maximum(statistics[3].abs(), statistics[4].abs())
        deviation = (square - mean.square()).clip(min=0).sqrt()
        spread, absolute = square.sqrt() * self.stddev_coeff, magnitude * self.absdev_coeff
        if not self.use_old_code:
            centred = (mean + deviation * self.cams_stddev_coeff) * self.cams_coeff
            return peak * self.mean_of_max_coeff + spread + absolute + centred + self.fixed_bound
        if self.use_cams:
            return mean + deviation * self.stddev_coeff
        if self.use_mean_of_max:
            return peak
        return spread * self.mix_coeff + absolute * (1 - self.mix_coeff)

    def ends(self, ops: Backend, x: Tensor | None) -> tuple[Array, Array]:
        bound, share = ops.read(self.bound)[0], ops.read(self.started)[0]
        bound = ops.at_least(without_unstarted(ops, bound, share, self.initial_bound), 0)
        return -bound, bound
