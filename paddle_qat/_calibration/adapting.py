"""Which weights can be adapted to their grid and the data, and adapting each on its own."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

import paddle
from paddle import nn
from tqdm.auto import tqdm

from .._checks import first_few, shown
from .._paddle.attributes import has_own
from .._paddle.overrides import observe
from .._paddle.ranks import replica_groups
from .._paddle.snapshot import eager, temporary_eval
from .._paddle.structure import first_argument
from .._planning.scope import named_layers
from .._runtime.originals import written_over
from .._runtime.site import Site
from ..quantizers import IntGrid, MinMax, Quantizer
from ..wrappers._embedding import QuantizedEmbedding
from ..wrappers._operands import KernelMath
from ..wrappers._weighted import WeightedWrapper
from .batches import Arguments, run_batch
from .layer_rounding import adapt_layer
from .moments import Moments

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
        warnings.warn(
            f"adapt_weights leaves these to plain rounding: {first_few(refused)}.",
            stacklevel=3,
        )
    return found


def compensated_layers(model: nn.Layer) -> list[WeightedWrapper]:
    """Those that can be adapted and keep their float weights, unless training has fitted them."""
    return [
        layer
        for layer in named_layers(model).values()
        if isinstance(layer, WeightedWrapper) and (site := layer.weight_site) is not None
        if site.can_repair("compensation") and _obstacle(layer, Counter()) is None
        if not _is_trained(site)
    ]


def _is_trained(site: Site) -> bool:
    return any(parameter.numpy().any() for parameter in site.parameters())


def drifted_layers(model: nn.Layer) -> list[WeightedWrapper]:
    """Those whose weights have been trained with a constant bias correction."""
    found = [
        layer
        for layer in named_layers(model).values()
        if isinstance(layer, WeightedWrapper) and (site := layer.weight_site) is not None
        if site.repairs.bias_shift is not None and _is_trained(site)
        if not has_own(layer, "_adapter")
    ]
    return [] if found and written_over(model) else found


def settle(model: nn.Layer, layers: list[WeightedWrapper]) -> None:
    """Take out of the float weights what training added without changing a level.

    The loss never saw that part, and it can ruin the float model that a calibration aims at.
    """
    with temporary_eval(model), eager(), paddle.no_grad():
        found = {x: KernelMath(x).weights(x._sub_layers["weight_site"]) for x in layers}
        settled = {x: x.weight + own.unfolded - own.prepared for x, own in found.items()}
    for layer, weight in settled.items():
        layer.weight.set_value(weight)


def _obstacle(layer: nn.Layer, owners: Counter[int]) -> str | None:
    if not isinstance(layer, WeightedWrapper) or layer.weight_site is None:
        return "it is recurrent"
    quantizer, weight = layer.weight_site.quantizer, layer._parameters.get("weight")
    if not layer._is_stock():
        return "it has a forward of its own"
    if layer.weight_site.info.shards is not None:
        return "its weight is split over ranks"
    is_own = weight is not None and owners[id(weight)] <= 1 and not has_own(layer, "_adapter")
    if not (is_own or layer.weight_site.can_repair("compensation")):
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
    """Each layer on its own, from the inputs that float weights give it."""
    for share in _within_budget(layers):
        moments = {layer: Moments(layer) for layer in share}
        with temporary_eval(model), eager(), paddle.no_grad():
            for layer in layers:
                assert layer.weight_site is not None
                layer.weight_site.enabled = False
            for layer, gathered in moments.items():
                watch_input(layer, gathered.add)
            for index, call in enumerate(calls()):
                run_batch(model, index, call)
        for layer in tqdm(share, "adapt weights", leave=False, delay=5):
            gathered = moments.pop(layer)
            if groups := replica_groups():
                gathered.merge(groups)
            if gathered.count:
                with paddle.no_grad():
                    adapt_layer(layer, gathered)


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


def watch_input(layer: WeightedWrapper, add: Callable[[paddle.Tensor], None]) -> None:
    """Inside ``temporary_eval``, show ``add`` the layer's input as it is after its quantizer."""
    name = "_attend" if isinstance(layer, QuantizedEmbedding) else "_compute"
    observe(layer, name, lambda args, kwargs: add(first_argument(args, kwargs)))
