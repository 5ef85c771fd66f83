"""The end of the time in which sites only observe, as Paddle's observers do until ``convert``."""

from __future__ import annotations

import paddle
from paddle import nn

from .._paddle.attributes import pop_own
from .._runtime.modes import sites_of
from .._runtime.site import Site
from ..quantizers._paddle_quanter import PaddleQuanter
from ..wrappers._operands import KernelMath
from ..wrappers._weighted import WeightedWrapper


def let_quanters_observe(model: nn.Layer) -> None:
    """Inside ``temporary_eval``. A user's Paddle quanters take in data, even frozen ones."""
    for site in sites_of(model):
        site.observes = isinstance(site.quantizer, PaddleQuanter)


def end_observation(model: nn.Layer) -> None:
    """Every site rounds from now on, and each grid that a trace would need is known."""
    for site in sites_of(model):
        pop_own(site, "observes")
    for layer in model.sublayers(include_self=True):
        for key, site in layer._sub_layers.items():
            quanter = site.quantizer if isinstance(site, Site) else None
            if not (isinstance(quanter, PaddleQuanter) and (quanter.frozen or quanter.is_observer)):
                continue
            with paddle.no_grad():
                quanter.settle(_weight(layer, key, site) if site.info.role == "weight" else None)


def _weight(layer: WeightedWrapper, key: str, site: Site) -> paddle.Tensor:
    """As the site's quantizer gets it."""
    if key == "weight_site":
        return KernelMath(layer).weights(site).unrounded
    return site.prepare_and_quantize(getattr(layer, key.removesuffix("_site")))[0]
