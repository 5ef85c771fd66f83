"""Fitting each layer in turn to its float outputs, from the inputs that it really gets.

So a layer also makes up for the rounding before it. The batches are joined into one, which lets a
single pass fit each layer before it computes the next one's input.
"""

from __future__ import annotations

import functools
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import paddle
from numpy import ndarray
from paddle import Tensor, nn
from tqdm.auto import tqdm

from .._paddle.ranks import gather_objects, replica_groups, total
from .._paddle.snapshot import borrowed, eager, evaluating
from .._paddle.structure import as_array, map_leaves, tensors_in
from .._runtime.modes import disabled
from ..wrappers._embedding import QuantizedEmbedding
from ..wrappers._weighted import WeightedWrapper
from .adapting import adapt, watch_input
from .batches import Arguments, Spool, calls_from, run_batch
from .layer_rounding import adapt_layer, move_offset, offset_of
from .moments import Moments, as_matrices, as_weight

_MOST_EXAMPLES = 256
_LARGEST_TENSOR = 3 << 26
"""Elements of a layer's input or output in the joined batch."""
# The fewer the samples for each input, the more a weight is held to what it was.
_LEAST_RIDGE, _RIDGE = 0.01, 3.0
_ASIDE = 10


def refit(model: nn.Layer, layers: list[WeightedWrapper], batches: Spool) -> None:
    """Layers that one joined pass cannot serve are adapted on their own."""
    with tempfile.TemporaryFile() as file:
        spool = Spool(file)
        try:
            joined = _joined(model, layers, batches)
            wanted = {} if joined is None else _float_outputs(model, layers, joined, spool)
        except Exception:  # The first axis is not the batch's, or the model has one fixed size.
            joined, wanted = None, {}
        verdicts = gather_objects([layer in wanted for layer in layers], replica_groups())
        in_turn = [layer for layer, *can in zip(layers, *verdicts) if all(can)]
        rest = [layer for layer in layers if layer not in in_turn]
        adapt(model, rest, functools.partial(calls_from, model, batches))
        if joined is not None and in_turn:
            _fit_in_turn(model, {layer: wanted[layer] for layer in in_turn}, joined)


def _form(call: Arguments) -> str:
    return repr(map_leaves(call, lambda _, x: (x.shape[1:], x.dtype) if paddle.is_tensor(x) else x))


def _joined(model: nn.Layer, layers: list[WeightedWrapper], batches: Spool) -> Arguments | None:
    """The batches of the most common shape as one, unless they are a small part of all."""
    indices: dict[str, list[int]] = defaultdict(list)
    for index in range(min(len(batches), _MOST_EXAMPLES)):
        indices[_form(batches[index])].append(index)
    common = max(indices.values(), key=len)
    if 2 * len(common) < sum(map(len, indices.values())):
        return None
    first, sizes = batches[common[0]], [1]

    def note_sizes(layer: nn.Layer, args: Any, y: Any) -> None:
        sizes.extend(int(x.size) for x in tensors_in((args, y)).values())

    with borrowed(model), disabled(model), eager(), paddle.no_grad():
        for layer in layers:
            layer.register_forward_post_hook(note_sizes)
        run_batch(model, 0, batches[common[0]])
    examples = next(iter(tensors_in(first).values())).shape[0]
    count = max(min(_MOST_EXAMPLES // examples, _LARGEST_TENSOR // max(sizes)), 1)
    parts = [tensors_in(batches[index]) for index in common[:count]]

    def join(path: Any, x: Any) -> Any:
        return paddle.concat([part[path] for part in parts]) if paddle.is_tensor(x) else x

    return map_leaves(first, join)


def _float_outputs(
    model: nn.Layer, layers: list[WeightedWrapper], joined: Arguments, spool: Spool
) -> dict[WeightedWrapper, Spool]:
    """For each layer that runs once, what its weight gives at the positions that are sampled."""
    spans: dict[WeightedWrapper, range] = {}
    calls: Counter[WeightedWrapper] = Counter()

    def record(layer: WeightedWrapper, x: Tensor) -> None:
        start, weight = len(spool), as_matrices(layer, as_array(layer.weight))
        for _, rows in _parts(layer, x):
            spool.append(rows @ weight.swapaxes(1, 2))
        spans[layer], calls[layer] = range(start, len(spool)), calls[layer] + 1

    with borrowed(model), disabled(model), eager(), paddle.no_grad():
        for layer in layers:
            if not isinstance(layer, QuantizedEmbedding):
                watch_input(layer, functools.partial(record, layer))
        run_batch(
            model, 0, map_leaves(joined, lambda _, x: x.clone() if paddle.is_tensor(x) else x)
        )
    return {layer: spool.part(span) for layer, span in spans.items() if calls[layer] == 1}


def _fit_in_turn(model: nn.Layer, wanted: dict[WeightedWrapper, Spool], joined: Arguments) -> None:
    def fit(layer: WeightedWrapper, x: Tensor) -> None:
        _fit(layer, x, wanted[layer])
        progress.update()

    progress = tqdm(desc="fit layers", total=len(wanted), leave=False, delay=5)
    with progress, evaluating(model), eager(), paddle.no_grad():
        for layer in wanted:
            watch_input(layer, functools.partial(fit, layer))
        try:
            run_batch(model, 0, joined)
        finally:
            for layer in wanted:
                del layer.__dict__["_compute"]


def _parts(layer: WeightedWrapper, x: Tensor) -> Iterator[tuple[bool, ndarray]]:
    """Rows of the layer's input, each with whether it is kept aside to try the fit on."""
    fitting = x.shape[0] - x.shape[0] // _ASIDE if x.ndim > 1 else 0
    for is_aside, part in enumerate([x[:fitting], x[fitting:]] if x.ndim > 1 else [x]):
        if part.size:
            yield from ((bool(is_aside), rows) for rows in Moments(layer).rows_of(part))


def _fit(layer: WeightedWrapper, x: Tensor, wanted: Spool) -> None:
    moments, weight = Moments(layer), as_matrices(layer, as_array(layer.weight))
    products, lack, aside = np.zeros(weight.shape), np.zeros(weight.shape[:2]), []
    for index, (is_aside, rows) in enumerate(_parts(layer, x)):
        outputs = rows @ weight.swapaxes(1, 2)
        is_aligned = index < len(wanted) and (y := wanted[index]).shape == outputs.shape
        residuals = y - outputs if is_aligned else np.zeros_like(outputs)
        if is_aside:
            aside.append((rows, residuals))
            continue
        moments.add_rows(rows)
        products += residuals.swapaxes(1, 2) @ rows
        lack += residuals.sum(axis=1, dtype=np.float64)
    if groups := replica_groups():
        moments.merge(groups)
        products, lack = (total(paddle.to_tensor(a), groups).numpy() for a in (products, lack))
    if not moments.count:
        return
    if len(moments.blocks) == 1 and np.isfinite(products).all():
        has_offset = offset_of(layer) is not None
        mean, lack = moments.mean() * has_offset, lack / moments.count * has_offset
        products = products / moments.count - lack[:, :, None] * mean[:, None]
        change = _ridge(moments.second(0, has_offset), products, moments.count) * (weight != 0)
        change *= _share_that_holds(
            change, ((a - mean[:, None], b - lack[:, None]) for a, b in aside)
        )
        layer.weight.set_value(
            paddle.to_tensor(as_weight(layer, weight + change)).astype(layer.weight.dtype)
        )
        move_offset(layer, lack - np.einsum("goi,gi->go", change, mean))
    adapt_layer(layer, moments)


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
