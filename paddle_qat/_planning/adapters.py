"""Finding Linears with low-rank adapters, by what they hold and what they compute."""

from __future__ import annotations

import paddle
from paddle import nn

from .._paddle.attributes import get_own, has_own, pop_own, set_own
from .._paddle.layers import has_own_forward
from .._paddle.snapshot import Snapshot, eager, set_class, temporary_eval
from ..wrappers._adapters import AdaptedBlock, Adapter
from ..wrappers._base import Wrapper
from .scope import named_layers


def wrap_adapted_blocks(model: nn.Layer) -> None:
    taken: set[nn.Layer] = set()
    for block in reversed(named_layers(model).values()):  # The innermost first.
        base = _base_of(block)
        if base is None or base in taken or has_own(block, "forward"):
            continue
        adapter = Adapter(block, base)
        if _is_linear(adapter):
            taken.add(base)
            set_own(base, _adapter=adapter)
            set_own(block, _adapter=adapter)
            if block is not base:
                AdaptedBlock._wrap(block)


def _base_of(block: nn.Layer) -> nn.Linear | None:
    """The one full matrix of a layer whose other matrices all have a smaller rank."""
    layers = block.sublayers(include_self=True)
    if len(layers) > 12 or any(isinstance(x, Wrapper) or has_own(x, "_ports") for x in layers):
        return None
    matrices = sorted((p for p in block.parameters() if p.ndim > 1), key=lambda p: -min(p.shape))
    if len(matrices) < 3 or any(p.ndim != 2 for p in matrices):
        return None
    linears = (x for x in layers if isinstance(x, nn.Linear))
    base = next((x for x in linears if x._parameters.get("weight") is matrices[0]), None)
    if base is None or (base is not block and has_own_forward(base, nn.Linear)):
        return None
    return base if min(matrices[1].shape) < min(matrices[0].shape) else None


def _is_linear(adapter: Adapter) -> bool:
    """Adapters start at zero, which would hide an activation between them. So they get noise."""
    block, weight = adapter.block, adapter.base.weight
    others = [p for p in block.parameters() if p.ndim > 1 and p is not weight]
    earlier = Snapshot([], others)
    try:
        with temporary_eval(block), eager():
            for parameter in others:
                parameter.set_value(paddle.randn(parameter.shape).astype(parameter.dtype) * 0.1)
            return adapter.holds()
    except Exception:  # Its forward takes other arguments, so it is some other kind of block.
        return False
    finally:
        earlier.restore()


def adapters_in(layers: dict[str, nn.Layer]) -> dict[str, Adapter]:
    """By the name of the Linear."""
    found = {name: get_own(layer, "_adapter") for name, layer in layers.items()}
    return {name: each for name, each in found.items() if each and each.base is layers[name]}


def keep_used_adapters(model: nn.Layer) -> None:
    """A block whose Linear stayed float is the user's own again."""
    for adapter in adapters_in(named_layers(model)).values():
        if not isinstance(adapter.base, Wrapper):
            for layer in {adapter.base, adapter.block}:
                pop_own(layer, "_adapter")
            if isinstance(adapter.block, AdaptedBlock):
                set_class(adapter.block, adapter.block._float_class)
