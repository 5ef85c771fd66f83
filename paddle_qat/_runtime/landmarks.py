"""A little of a model's state from when its training began. Taking it waits for no device."""

from __future__ import annotations

from collections import defaultdict

from paddle import Tensor, nn

from .._paddle.structure import has_data
from ..quantizers import Quantizer
from .modes import sites_of
from .site import Site

_WEIGHTS_PER_LAYER = 2048


def sample_of(weight: Tensor) -> slice:
    """Of the flattened weight. An odd stride visits all positions of a kernel."""
    return slice(None, None, int(weight.size) // _WEIGHTS_PER_LAYER | 1)


class Landmarks:
    def __init__(self) -> None:
        self.weights: dict[nn.Layer, Tensor] = {}
        self.ranges: dict[Site, list[dict[str, Tensor]]] = defaultdict(list)
        """Before the first pass and after it, which may be the one that sets the range."""

    def note(self, model: nn.Layer) -> None:
        for site in sites_of(model):
            if site.info.role != "weight" and isinstance(site.quantizer, Quantizer):
                state = site.quantizer.range._buffers | site.quantizer.range._parameters
                self.ranges[site].append({key: x.detach().clone() for key, x in state.items()})
        for layer in model.sublayers(include_self=True):
            if "weight_site" in layer._sub_layers and layer not in self.weights:
                self.note_weight(layer)

    def note_weight(self, layer: nn.Layer) -> None:
        weight = layer._parameters.get("weight")
        if weight is not None and has_data(weight):
            self.weights[layer] = _sampled(weight)

    def have_moved(self) -> bool:
        return any(
            _sampled(layer.weight).numpy().tobytes() != before.numpy().tobytes()
            for layer, before in self.weights.items()
        )


def _sampled(weight: Tensor) -> Tensor:
    return weight.detach().flatten()[sample_of(weight)].clone()
