"""Finding a model's sites and weights, whatever kind of layer holds them."""

from __future__ import annotations

import glob
import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Union

from paddle import Tensor, nn

from .._config.rules import Rule
from .._paddle.attributes import has_own
from .._runtime.op_specs import OpQuantSpec
from .._runtime.ports import has_ports, ports_of
from .._runtime.site import Site
from ..quantizers import IntGrid, Quantizer
from ..wrappers._precision import Precision
from ..wrappers._proxies import FunctionalProxy
from ..wrappers._recurrent import cells_of

FLOAT_BITS = 16
"""What the cost model charges for an operand that is not quantized."""


Switch = Union[Site, Precision]
"""Whatever makes a model differ from float while it is ``enabled``."""


class Weight(NamedTuple):
    name: str
    parameter: Tensor | None
    """``None`` for a weight that is computed, as under ``weight_norm``."""
    site: Site | None
    size: int

    @property
    def identity(self) -> int:
        """The same for tied weights."""
        return id(self.site if self.parameter is None else self.parameter)


def weight_sites(layer: nn.Layer) -> list[Site]:
    return [
        s for s in layer._sub_layers.values() if isinstance(s, Site) and s.info.role == "weight"
    ]


def activation_sites(layer: nn.Layer) -> list[Site]:
    return ports_of(layer).sites() if has_ports(layer) else []


def steps_of(layer: nn.Layer) -> list[OpQuantSpec]:
    """The layer's functional ops, but for products that a layer stands in for."""
    steps = ports_of(layer).steps() if has_ports(layer) else []
    return [step for step in steps if step.layer is None]


def op_name(layer: str, op: str | None) -> str:
    return ".".join(part for part in (layer, op) if part)


def precisions(layer: nn.Layer) -> list[Precision]:
    return [layer._precision] if has_own(layer, "_precision") else []


def named_sites(layers: dict[str, nn.Layer]) -> Iterator[tuple[str, Site]]:
    """Each site once, with the name of the layer whose tensor it quantizes."""
    # A site on a container's port is stored in a layer inside it, but belongs to the container.
    on_ports = {site for layer in layers.values() for site in activation_sites(layer)}
    seen = set()
    for name, layer in layers.items():
        inner = [s for s in layer._sub_layers.values() if isinstance(s, Site) and s not in on_ports]
        for site in (*inner, *activation_sites(layer)):
            if site not in seen:
                seen.add(site)
                yield name, site


def weights_of(layer: nn.Layer) -> list[Weight]:
    """The layer's own matrices and kernels."""
    if cells_of(layer):  # An LSTM and its kin list their cells' weights a second time.
        return []
    if has_own(layer, "_is_merged") or has_own(
        layer, "_merged_from"
    ):  # Their block's kernel counts.
        return []
    unmatched = {k: p for k, p in layer._parameters.items() if p is not None and p.ndim > 1}
    borrowed = {
        id(proxy.weight)
        for proxy in layer._sub_layers.values()
        if isinstance(proxy, FunctionalProxy)
    }
    unmatched = {k: p for k, p in unmatched.items() if id(p) not in borrowed}
    unmatched |= (
        {"weight": layer.weight}
        if isinstance(layer, FunctionalProxy) and has_own(layer, "_owner")
        else {}
    )
    weights = []
    for key, site in layer._sub_layers.items():
        if site in weight_sites(layer):
            name, size = key.removesuffix("_site"), math.prod(site.info.weight_shape)
            weights.append(Weight(name, unmatched.pop(name, None), site, size))
    return weights + [Weight(k, p, None, math.prod(p.shape)) for k, p in unmatched.items()]


def bits_of(site: Site | None) -> int:
    if site is None or site.repairs.is_float:
        return FLOAT_BITS
    bits = getattr(site.quantizer, "bits", None)
    return bits if isinstance(bits, int) else site.info.bits


def has_int_grid(quantizer: nn.Layer) -> bool:
    return isinstance(quantizer, Quantizer) and isinstance(quantizer.grid, IntGrid)


def granularity_of(quantizer: nn.Layer) -> str | None:
    if not isinstance(quantizer, Quantizer):
        return None
    if quantizer.layout is not None:
        return "group" if quantizer.group_size else "token"
    return "channel" if quantizer.per_channel else "tensor"


def rule_for(name: str, **settings: Any) -> Rule:
    return Rule(glob.escape(name), **settings)
