"""Fitting each layer in turn to its float outputs, from the inputs that it really gets.

So a layer also makes up for the rounding before it. The batches are joined into one, which lets a
single pass fit each layer before it computes the next one's input.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import paddle
from numpy import ndarray
from paddle import Tensor, nn
from tqdm.auto import tqdm

from .._paddle.overrides import observe, overriding
from .._paddle.ranks import gather_objects, replica_groups, total
from .._paddle.snapshot import eager, evaluating, temporary_eval
from .._paddle.structure import as_array, first_argument
from .._runtime.modes import sites_of, unrounded
from ..wrappers._embedding import QuantizedEmbedding
from ..wrappers._weighted import WeightedWrapper
from .adapting import adapt, watch_input
from .batches import Arguments, Spool, bytes_of, run_batch
from .layer_rounding import adapt_layer, keeps_mean
from .moments import Moments, as_matrices
from .pieces import Piece, joined, within

_MOST_COST = 5e8
"""Of the joined batch."""
_COST_AT_EIGHT_BITS = 1.5e8
"""Their errors are small, so more data hardly changes the fit."""
# The fewer the samples for each input, the more a weight is held to what it was.
_LEAST_RIDGE, _RIDGE = 0.01, 3.0
_ASIDE, _ROWS_PER_INPUT = 10, 16


def refit(model: nn.Layer, layers: list[WeightedWrapper], pieces: list[Piece]) -> None:
    """Layers that one joined pass cannot serve are adapted on their own."""
    layers = [layer for layer in layers if layer._sub_layers["weight_site"].is_on]
    if not layers:
        return
    is_coarse = any(site.info.bits < 8 for site in sites_of(model))
    calls = within(pieces, _cost_for_enough_rows(layers) if is_coarse else _COST_AT_EIGHT_BITS)
    whole = joined(model, pieces, _MOST_COST if is_coarse else _COST_AT_EIGHT_BITS)
    # With too few examples, the fit would be to their own rounding errors.
    if whole is not None and 4 * bytes_of(whole) < sum(map(bytes_of, calls)):
        whole = None
    wanted = {} if whole is None else _float_outputs(model, layers, whole, Spool())
    verdicts = gather_objects([layer in wanted for layer in layers], replica_groups())
    in_turn = [layer for layer, *can in zip(layers, *verdicts) if all(can)]
    adapt(model, [layer for layer in layers if layer not in in_turn], lambda: calls)
    if whole is not None and in_turn:
        _fit_in_turn(model, {layer: wanted[layer] for layer in in_turn}, whole)


def _cost_for_enough_rows(layers: list[WeightedWrapper]) -> float:
    """A layer needs rows in proportion to its inputs, and each row costs all layers' outputs."""
    inputs = max(Moments.sizes(layer)[1] for layer in layers)
    outputs = sum(int(layer.weight.size) // Moments.sizes(layer)[1] for layer in layers)
    return min(max(_ROWS_PER_INPUT * inputs * outputs, _MOST_COST), 8 * _MOST_COST)


class _Wanted(NamedTuple):
    outputs: Spool
    """What the float weight gives at the positions that are sampled."""
    input_sums: ndarray


def _float_outputs(
    model: nn.Layer, layers: list[WeightedWrapper], whole: Arguments, spool: Spool
) -> dict[WeightedWrapper, _Wanted]:
    """For each layer that runs once."""
    found: dict[WeightedWrapper, _Wanted] = {}
    calls: Counter[WeightedWrapper] = Counter()

    def record(layer: WeightedWrapper, x: Tensor) -> None:
        start, weight = len(spool), as_matrices(layer, as_array(layer.weight))
        sums = np.zeros(Moments.sizes(layer))
        for is_aside, rows in _parts(layer, x):
            spool.append(rows @ weight.swapaxes(1, 2))
            sums += 0 if is_aside else rows.sum(axis=1, dtype=np.float64)
        found[layer] = _Wanted(spool.part(range(start, len(spool))), sums)
        calls[layer] += 1

    with temporary_eval(model), unrounded(model), eager(), paddle.no_grad():
        for layer in layers:
            if not isinstance(layer, QuantizedEmbedding):
                watch_input(layer, functools.partial(record, layer))
        run_batch(model, 0, whole)
    return {layer: wanted for layer, wanted in found.items() if calls[layer] == 1}


def _fit_in_turn(model: nn.Layer, wanted: dict[WeightedWrapper, _Wanted], whole: Arguments) -> None:
    def fit(layer: WeightedWrapper, args: Any, kwargs: Any) -> None:
        _fit(layer, first_argument(args, kwargs), wanted[layer])
        progress.update()

    progress = tqdm(desc="fit layers", total=len(wanted), leave=False, delay=5)
    fits = {layer: functools.partial(fit, layer) for layer in wanted}
    with progress, evaluating(model), eager(), overriding("_compute", fits, observe):
        paddle.no_grad()(run_batch)(model, 0, whole)


def _parts(layer: WeightedWrapper, x: Tensor) -> Iterator[tuple[bool, ndarray]]:
    """Rows of the layer's input, each with whether it is kept aside to try the fit on."""
    fitting = x.shape[0] - x.shape[0] // _ASIDE if x.ndim > 1 else 0
    for is_aside, part in enumerate([x[:fitting], x[fitting:]] if x.ndim > 1 else [x]):
        if part.size:
            yield from ((bool(is_aside), rows) for rows in Moments(layer).rows_of(part))


def _fit(layer: WeightedWrapper, x: Tensor, wanted: _Wanted) -> None:
    moments, weight = Moments(layer), as_matrices(layer, as_array(layer.weight))
    products, aside, float_sums = np.zeros(weight.shape), [], wanted.input_sums
    is_aligned, seen = True, 0
    for index, (is_aside, rows) in enumerate(_parts(layer, x)):
        outputs = rows @ weight.swapaxes(1, 2)
        is_aligned &= (
            index < len(wanted.outputs) and (y := wanted.outputs[index]).shape == outputs.shape
        )
        residuals = y - outputs if is_aligned else np.zeros_like(outputs)
        if is_aside:
            aside.append((rows, residuals))
            continue
        moments.add_rows(rows)
        products, seen = products + residuals.swapaxes(1, 2) @ rows, seen + rows.shape[1]
    is_aligned &= seen == moments.count  # Rows with NaN are left out of the moments.
    if groups := replica_groups():
        moments.merge(groups)
        is_aligned = all(gather_objects(is_aligned, groups))
        products, float_sums = (
            total(paddle.to_tensor(a), groups).numpy() for a in (products, float_sums)
        )
    if not moments.count:
        return
    if not (is_aligned and np.isfinite(products).all() and np.isfinite(float_sums).all()):
        adapt_layer(layer, moments)
        return
    change, float_mean = None, float_sums / moments.count
    if len(moments.blocks) == 1:
        is_centred = keeps_mean(layer)
        mean = moments.mean() * is_centred
        lack = np.einsum("goi,gi->go", weight, float_mean - moments.mean()) * is_centred
        products = products / moments.count - lack[:, :, None] * mean[:, None]
        change = _ridge(moments.second(0, is_centred), products, moments.count) * (weight != 0)
        change *= _share_that_holds(
            change, ((a - mean[:, None], b - lack[:, None]) for a, b in aside)
        )
    adapt_layer(layer, moments, change, float_mean)


def _share_that_holds(change: ndarray, aside: Iterable[tuple[ndarray, ndarray]]) -> float:
    """With few examples, part of a change fits only their own rounding errors."""
    sums = np.zeros(2)
    for rows, residuals in aside:
        effect = rows @ change.swapaxes(1, 2)
        sums += np.nan_to_num([(effect * residuals).sum(), np.square(effect).sum()])
    agreement, size = np.sum(gather_objects(sums, replica_groups()), axis=0)
    return float(np.clip(agreement / size, 0, 1)) if size > 0 else 0.0


def _ridge(seconds: ndarray, products: ndarray, samples: int) -> ndarray:
    size = seconds.shape[1]
    diagonal = np.einsum("gkk->gk", seconds)
    typical = diagonal.mean(axis=1, keepdims=True)
    diagonal += np.where(typical > 0, typical, 1) * (_LEAST_RIDGE + _RIDGE * size / samples)
    return np.linalg.solve(seconds, products.swapaxes(1, 2)).swapaxes(1, 2)
