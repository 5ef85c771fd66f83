"""Finding quantized weights that the model also reads without their quantizer."""

from __future__ import annotations

from typing import Any

import paddle
from paddle import Tensor, nn

from .._calibration.batches import Arguments
from .._paddle.overrides import overriding
from .._runtime.site import Site
from .inventory import weights_of
from .probing import Prober


def read_in_float(prober: Prober, layers: dict[str, nn.Layer], call: Arguments) -> set[Site]:
    """Cut the gradient at each weight site, and see which weights the output still depends on."""
    weights = {
        weight.site: weight.parameter
        for layer in layers.values()
        for weight in weights_of(layer)
        if weight.site is not None and weight.parameter is not None
    }
    frozen = [parameter for parameter in weights.values() if parameter.stop_gradient]
    try:
        for parameter in frozen:
            parameter.stop_gradient = False
        with paddle.enable_grad(), overriding("prepare_and_quantize", dict.fromkeys(weights, _cut)):
            leaves = {site: p.clone().grad_fn.next_functions[0] for site, p in weights.items()}
            reached = _graph_of(list(prober.run(0, call, weights).values()))
    finally:
        for parameter in frozen:
            parameter.stop_gradient = True
    return {site for site, leaf in leaves.items() if leaf.node_ptr() in reached}


def _cut(x: Tensor, factor: Any = None) -> tuple[Tensor, Tensor]:
    return x.detach(), x.detach() if factor is None else x.detach() * factor


def _graph_of(outputs: list[Tensor]) -> dict[int, Any]:
    """The autograd nodes by address. They are kept, or an address would be used again."""
    nodes: dict[int, Any] = {}
    pending = [y.grad_fn for y in outputs]
    while pending:
        node = pending.pop()
        if node is not None and node.node_ptr() not in nodes:
            nodes[node.node_ptr()] = node
            pending += [] if node.name() == "GradNodeAccumulation" else node.next_functions
    return nodes
