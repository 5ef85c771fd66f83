"""``calibrate(adapt_weights=True)``: weights and biases that suit their grid and the data."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import paddle
from numpy import ndarray
from paddle import Tensor, nn
from tqdm.auto import tqdm

from .._checks import shown
from .._kernels import host, plain
from .._planning.scope import named_layers
from .._ranks import replica_groups
from .._snapshot import borrowed, eager
from ..quantizers import IntGrid, Learned, MinMax, MovingAverage, Quantizer
from ..wrappers._embedding import QuantizedEmbedding
from ..wrappers._site import Site
from ..wrappers._weighted import WeightedWrapper
from .batches import Arguments, run_batch
from .moments import Moments, as_matrices, as_weight
from .rounding import Levels, nearest, round_with_feedback

MEMORY_BUDGET = 1 << 30
"""Bytes of moments held at once. A model that needs more takes more passes over the batches."""


def adaptable_layers(model: nn.Layer) -> list[WeightedWrapper]:
    """The layers whose weights can be adapted. One warning names the others."""
    layers = named_layers(model)
    owners = Counter(id(p) for layer in layers.values() for p in layer._parameters.values())
    found, refused = [], []
    for name, layer in layers.items():
        if any(isinstance(s, Site) and s.info.role == "weight" for s in layer._sub_layers.values()):
            obstacle = _obstacle(layer, owners)
            if obstacle is None:
                found.append(layer)
            else:
                refused.append(f"{shown(name)} ({obstacle})")
    if refused:
        more = f" and {len(refused) - 5} more" if len(refused) > 5 else ""
        warnings.warn(
            f"adapt_weights leaves these to plain rounding: {', '.join(refused[:5])}{more}.",
            stacklevel=3,
        )
    return found


def _obstacle(layer: nn.Layer, owners: Counter[int]) -> str | None:
    if not isinstance(layer, WeightedWrapper) or layer.weight_site is None:
        return "it is recurrent"
    quantizer, weight = layer.weight_site.quantizer, layer._parameters.get("weight")
    if not layer._is_stock():
        return "it has a forward of its own"
    if layer.weight_site.info.shards is not None:
        return "its weight is split over ranks"
    if weight is None or owners[id(weight)] > 1:
        return "its weight is computed or tied"
    if layer.weight_site.preprocess is not None:
        return "its weight is preprocessed"
    is_integer = isinstance(quantizer, Quantizer) and isinstance(quantizer.grid, IntGrid)
    if not is_integer or quantizer.mode != "fake_quant":
        return "its quantizer is not a Quantizer on an IntGrid"
    if isinstance(quantizer.range, MinMax) and quantizer.range.clipping_coeff != 1:
        return "its range would shrink again"
    return None


def adapt(
    model: nn.Layer, layers: list[WeightedWrapper], calls: Callable[[], Iterable[Arguments]]
) -> None:
    for share in _within_budget(layers):
        moments = {layer: Moments(layer) for layer in share}
        with borrowed(model), eager(), paddle.no_grad():
            for layer in layers:
                assert layer.weight_site is not None
                layer.weight_site.enabled = False
            for layer, gathered in moments.items():
                _watch(layer, gathered)
            for index, call in enumerate(calls()):
                run_batch(model, index, call)
        for layer in tqdm(share, "adapt weights", leave=False, delay=5):
            gathered = moments.pop(layer)
            if groups := replica_groups():
                gathered.merge(groups)
            if gathered.count:
                with paddle.no_grad():
                    _adapt_layer(layer, gathered)


def _within_budget(layers: list[WeightedWrapper]) -> Iterator[list[WeightedWrapper]]:
    share: list[WeightedWrapper] = []
    used = 0
    for layer in layers:
        if share and used + Moments.bytes_for(layer) > MEMORY_BUDGET:
            yield share
            share, used = [], 0
        share.append(layer)
        used += Moments.bytes_for(layer)
    if share:
        yield share


def _watch(layer: WeightedWrapper, moments: Moments) -> None:
    """Show ``moments`` the layer's input as it is after its quantizer."""
    name = "_attend" if isinstance(layer, QuantizedEmbedding) else "_compute"
    compute = getattr(layer, name)

    def watched(args: Any, kwargs: Any) -> Any:
        moments.add(args[0] if args else next(iter(kwargs.values())))
        return compute(args, kwargs)

    layer.__dict__[name] = watched


def _array(x: Tensor) -> ndarray:
    return x.astype("float32").numpy()


def _adapt_layer(layer: WeightedWrapper, moments: Moments) -> None:
    assert layer.weight_site is not None
    quantizer, original = layer.weight_site.quantizer, _array(layer.weight)
    factor = layer._weight_factor()
    seen = (layer.weight if factor is None else layer.weight * factor).astype("float32")
    lattice = [part.numpy() for part in quantizer.lattice(plain, seen)]
    scale, low, high = (_for_each_weight(quantizer, part, seen) for part in lattice)
    pinned = _range_setters(quantizer, seen)
    fixed = nearest(seen.numpy(), scale, low, high) / np.where(scale > 0, scale, 1)
    fixed = np.rint(fixed * 2) / 2
    low, high = np.where(pinned, fixed, low), np.where(pinned, fixed, high)

    offset = layer._fold.norm._mean if layer._fold is not None else layer._parameters.get("bias")
    weight, *levels = (as_matrices(layer, part) for part in (seen.numpy(), scale, low, high))
    rounded = [
        round_with_feedback(
            weight[:, :, block],
            Levels(*(part[:, :, block] for part in levels)),
            moments.second(index, centred=offset is not None),
        )
        for index, block in enumerate(moments.blocks)
    ]
    adapted = as_weight(layer, np.concatenate(rounded, axis=2))
    latent = _keeping_range(quantizer, seen, adapted, pinned)
    if factor is not None:
        divisor = np.broadcast_to(_array(factor), original.shape)
        adapted, latent = (
            np.divide(part, divisor, out=original.copy(), where=divisor != 0)
            for part in (adapted, latent)
        )
    layer.weight.set_value(paddle.to_tensor(latent).astype(layer.weight.dtype))
    if isinstance(quantizer.range, Learned):  # Its ends are relative to the weight's magnitude.
        seen = layer.weight if factor is None else layer.weight * factor
        ends = lattice[0] * lattice[1], lattice[0] * lattice[2]
        quantizer.range.set_ends(quantizer.arrange(seen.astype("float32")), *ends, 1)
    if offset is not None:
        lost = np.einsum("goi,gi->go", as_matrices(layer, original - adapted), moments.mean())
        shift = paddle.to_tensor(lost.ravel(), offset.dtype, offset.place)
        offset.set_value(offset + shift if layer._fold is None else offset - shift)


def _for_each_weight(quantizer: Quantizer, per_range: ndarray, weight: Tensor) -> ndarray:
    arranged = quantizer.arrange(weight)
    values = plain.along(
        paddle.to_tensor(per_range, place=weight.place), arranged, quantizer.range.axis
    )
    return quantizer.restore(values.expand_as(arranged), weight).numpy()


def _follows_extremes(quantizer: Quantizer) -> bool:
    return isinstance(quantizer.range, MinMax | MovingAverage)


def _extremes(quantizer: Quantizer, weight: Tensor) -> list[ndarray]:
    ends = plain.extremes(quantizer.arrange(weight), quantizer.range.axis)
    covered = quantizer.grid.cover(host, *(end.numpy() for end in ends))
    return [_for_each_weight(quantizer, end, weight) for end in covered]


def _range_setters(quantizer: Quantizer, weight: Tensor) -> ndarray:
    """The weights that must stay, because the range is found from them anew."""
    if not _follows_extremes(quantizer):
        return np.zeros(weight.shape, bool)
    values = weight.numpy()
    low, high = _extremes(quantizer, weight)
    return ((values <= low) | (values >= high)) & (values != 0)


def _keeping_range(
    quantizer: Quantizer, weight: Tensor, adapted: ndarray, pinned: ndarray
) -> ndarray:
    """Float weights that the quantizer rounds to ``adapted``."""
    if not _follows_extremes(quantizer):
        return adapted
    return np.where(pinned, weight.numpy(), np.clip(adapted, *_extremes(quantizer, weight)))
