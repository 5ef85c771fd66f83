"""Adapting one layer's range, weight and bias to the moments of its input."""

from __future__ import annotations

import numpy as np
import paddle
from numpy import ndarray
from paddle import Tensor

from .._kernels import host, plain
from .._paddle.layers import moving_statistics
from .._paddle.structure import as_array
from ..quantizers import Learned, MinMax, MovingAverage, Quantizer
from ..quantizers._histogram import by_channel, least_error_range
from ..quantizers._layouts import Groups
from ..quantizers._ranges import PairedMinMax, TunedMinMax
from ..wrappers._operands import KernelMath
from ..wrappers._weighted import WeightedWrapper
from .moments import Moments, as_matrices, as_weight
from .rounding import GPTQSolver, Levels, nearest

_FEWEST_WIDTHS, _MOST_WIDTHS, _WEIGHTS_TO_TRY = 4, 32, 1 << 19


def adapt_layer(
    layer: WeightedWrapper,
    moments: Moments,
    change: ndarray | None = None,
    float_mean: ndarray | None = None,
) -> None:
    """Round the weight plus ``change``, and keep the mean output that ``float_mean`` gives."""
    site = layer.weight_site
    assert site is not None
    quantizer, original = site.quantizer, as_array(layer.weight)
    if isinstance(quantizer.range, TunedMinMax):  # This rounding does better than any widening.
        quantizer.range.widening.zero_()
    factor = KernelMath(layer).weight_factor()
    seen = original if change is None else original + as_weight(layer, change)
    seen = paddle.to_tensor(
        seen if factor is None else seen * as_array(factor), place=layer.weight.place
    )
    seconds = [moments.second(index, keeps_mean(layer)) for index in range(len(moments.blocks))]
    seconds = before_channel_scales(layer, seconds, moments.blocks)
    is_learned = isinstance(quantizer.range, Learned)
    if is_learned:
        _choose_range(layer, quantizer, seen, seconds)
    scale, low, high = (part.numpy() for part in quantizer.qparams(plain, seen))
    pruned = original == 0
    pinned = _range_setters(quantizer, seen) | pruned
    levels = _levels(layer, quantizer, seen, (scale, low, high), pinned)
    solvers = [(GPTQSolver(second), block) for second, block in zip(seconds, moments.blocks)]
    widths = _widths(seen.size) if is_learned else (1.0,)
    rounded, width = _round_best(
        layer, quantizer, as_matrices(layer, seen.numpy()), levels, solvers, widths
    )

    adapted = as_weight(layer, rounded)
    latent = np.where(pruned, 0, _keeping_range(quantizer, seen, adapted, pinned))
    if is_learned:  # Its ends are relative to the weight's magnitude, which has changed.
        each = as_weight(layer, np.broadcast_to(width[:, :, None], rounded.shape))
        scale = scale * _by_range(quantizer, each)[:, 0]
        new_weight = quantizer.arrange(paddle.to_tensor(latent, place=seen.place))
        quantizer.range.set_ends(new_weight, scale * low, scale * high, 1)
    if factor is not None:
        divisor = np.broadcast_to(as_array(factor), original.shape)
        adapted, latent = (
            np.divide(part, divisor, out=original.copy(), where=divisor != 0)
            for part in (adapted, latent)
        )
    mean = moments.mean()
    float_mean = mean if float_mean is None else float_mean
    corrects = "input_mean_site" in layer._sub_layers
    if corrects:
        layer.input_mean_site.store(mean, float_mean)
    if site.can_repair("compensation"):
        site.repair("compensation", latent - original)
        return
    layer.weight.set_value(paddle.to_tensor(latent).astype(layer.weight.dtype))
    wanted, given = (
        np.einsum("goi,gi->go", as_matrices(layer, weight), inputs)
        for weight, inputs in (
            (original, float_mean),
            (latent, float_mean) if corrects else (adapted, mean),
        )
    )
    _move_offset(layer, wanted - given)


def _widths(size: int) -> tuple[float, ...]:
    """Making up for errors moves weights outwards, so the best range is wider than for plain
    rounding. In a small layer, some width happens to suit an output's few weights."""
    count = np.clip(_WEIGHTS_TO_TRY // int(size), _FEWEST_WIDTHS, _MOST_WIDTHS)
    return tuple(np.geomspace(1 if count < 8 else 0.9, 1.75, count).tolist())


def keeps_mean(layer: WeightedWrapper) -> bool:
    """Whether a shift of the layer's outputs can be taken back."""
    if layer._sub_layers["weight_site"].can_repair("compensation"):
        return "input_mean_site" in layer._sub_layers
    return offset_of(layer) is not None


def offset_of(layer: WeightedWrapper) -> Tensor | None:
    """What can take in a shift of the layer's outputs."""
    fold = layer._fold
    return layer._parameters.get("bias") if fold is None else moving_statistics(fold.norm)[0]


def _move_offset(layer: WeightedWrapper, lost: ndarray) -> None:
    if (offset := offset_of(layer)) is not None:
        shift = paddle.to_tensor(lost.ravel(), offset.dtype, offset.place)
        offset.set_value(offset + shift if layer._fold is None else offset - shift)


def before_channel_scales(
    layer: WeightedWrapper, seconds: list[ndarray], blocks: list[slice]
) -> list[ndarray]:
    """A scale for each input channel that is folded into the weight is not in its input."""
    if (gains := KernelMath(layer).input_gains()) is None:
        return seconds
    gain = np.broadcast_to(as_array(layer._spread_over_inputs(gains)), layer.weight.shape)
    inverse = 1 / np.where(gain == 0, np.inf, gain)
    columns = [as_matrices(layer, inverse)[:, 0, block] for block in blocks]
    return [second * each[:, :, None] * each[:, None] for second, each in zip(seconds, columns)]


def _levels(
    layer: WeightedWrapper,
    quantizer: Quantizer,
    weight: Tensor,
    qparams: tuple[ndarray, ...],
    pinned: ndarray,
) -> Levels:
    """Each weight's qparams. A pinned weight has only the level nearest to it."""
    scale, low, high = (_for_each_weight(quantizer, part, weight) for part in qparams)
    if pinned.any():
        level = nearest(weight.numpy(), scale, low, high) / np.where(scale > 0, scale, 1)
        low, high = (np.where(pinned, np.rint(level * 2) / 2, end) for end in (low, high))
    return Levels(*(as_matrices(layer, part) for part in (scale, low, high)))


def _round_best(
    layer: WeightedWrapper,
    quantizer: Quantizer,
    weight: ndarray,
    levels: Levels,
    solvers: list[tuple[GPTQSolver, slice]],
    widths: tuple[float, ...],
) -> tuple[ndarray, ndarray]:
    """The rounding with the least error among the widths of the range, and each output's width."""
    axis = quantizer.layout.axis if isinstance(quantizer.layout, Groups) else quantizer.range.axis
    outputs_are_apart = axis == layer._weight_axis and not layer._shares_scales
    refits = outputs_are_apart and len(widths) > _FEWEST_WIDTHS  # A large layer would only shrink.
    best, chosen = np.zeros_like(weight), np.ones(weight.shape[:2], np.float32)
    least = np.full(weight.shape[:2], np.inf)
    for width in widths:
        wider = levels._replace(scale=levels.scale * np.float32(width))
        parts = [
            solver(weight[:, :, at], Levels(*(a[:, :, at] for a in wider)), refits)
            for solver, at in solvers
        ]
        loss, cross, power = np.sum([sums for _, sums in parts], axis=0)
        # The integers stay, and the scale that suits them best takes a part of the error away.
        stretch = np.divide(cross, power, out=np.zeros_like(cross), where=power > 0)
        stretch = stretch.clip(-0.5, 0.5)
        loss = (
            loss - stretch * (2 * cross - stretch * power)
            if outputs_are_apart
            else np.full_like(loss, loss.sum())
        )
        is_better = ~(loss >= least)
        rounded = np.concatenate([each for each, _ in parts], axis=2) * (1 + stretch[:, :, None])
        best[is_better], least[is_better] = rounded[is_better], loss[is_better]
        chosen[is_better] = (width * (1 + stretch))[is_better]
    return best, chosen


def _choose_range(
    layer: WeightedWrapper, quantizer: Quantizer, weight: Tensor, seconds: list[ndarray]
) -> None:
    """An error counts as much as the input that it multiplies varies.

    Trained networks have large weights on nearly dead inputs, which must not set the range.
    """
    energy = np.concatenate([np.einsum("gkk->gk", second) for second in seconds], axis=1)
    typical = energy.mean(axis=1, keepdims=True)
    energy = np.maximum(energy / np.where(typical > 0, typical, 1), 1e-6)
    shape = as_matrices(layer, np.broadcast_to(False, weight.shape)).shape
    importance = as_weight(layer, np.broadcast_to(energy[:, None], shape))
    rows = (_by_range(quantizer, values) for values in (weight.numpy(), importance))
    quantizer.range.set_ends(
        quantizer.arrange(weight), *least_error_range(quantizer.grid, *rows), 1
    )


def _by_range(quantizer: Quantizer, values: ndarray) -> ndarray:
    return by_channel(quantizer.arrange(paddle.to_tensor(values)), quantizer.range.axis)


def _for_each_weight(quantizer: Quantizer, per_range: ndarray, weight: Tensor) -> ndarray:
    arranged = quantizer.arrange(weight)
    values = plain.along(
        paddle.to_tensor(per_range, place=weight.place), arranged, quantizer.range.axis
    )
    return quantizer.restore(values.expand_as(arranged), weight).numpy()


def _follows_extremes(quantizer: Quantizer) -> bool:
    return isinstance(quantizer.range, (MinMax, MovingAverage))


def _extremes(quantizer: Quantizer, weight: Tensor) -> list[ndarray]:
    source, values = quantizer.range, quantizer.arrange(weight)
    is_paired = isinstance(source, PairedMinMax)
    ends = source.ends(plain, values) if is_paired else plain.extremes(values, source.axis)
    covered = quantizer.grid.cover(host, *(end.numpy() for end in ends))
    return [_for_each_weight(quantizer, end, weight) for end in covered]


def _range_setters(quantizer: Quantizer, weight: Tensor) -> ndarray:
    """The weights that must stay, because the range is found from them anew."""
    if not _follows_extremes(quantizer):
        return np.zeros(weight.shape, bool)
    values = weight.numpy()
    low, high = _extremes(quantizer, weight)
    reach = np.abs(_pair_sums(quantizer, values)) >= high
    return ((values <= low) | (values >= high) | reach) & (values != 0)


def _pair_sums(quantizer: Quantizer, values: ndarray) -> ndarray:
    """For each weight, its sum with its neighbour, where such sums set the range. Otherwise 0."""
    sums = np.zeros(values.size, values.dtype)
    if isinstance(quantizer.range, PairedMinMax):
        first, second = quantizer.range.pairs(np.arange(values.size).reshape(values.shape))
        sums[first] = sums[second] = values.ravel()[first] + values.ravel()[second]
    return sums.reshape(values.shape)


def _keeping_range(
    quantizer: Quantizer, weight: Tensor, adapted: ndarray, pinned: ndarray
) -> ndarray:
    """Float weights that the quantizer rounds to ``adapted``."""
    if not _follows_extremes(quantizer):
        return adapted
    low, high = _extremes(quantizer, weight)
    latent = np.where(pinned, weight.numpy(), np.clip(adapted, low, high))
    sums = np.abs(_pair_sums(quantizer, latent))
    return latent * np.divide(high, sums, out=np.ones_like(latent), where=sums > high)
