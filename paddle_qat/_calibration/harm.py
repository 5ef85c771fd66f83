"""The harm of each site as it rounds now: what it adds to the squared distance from float."""

from __future__ import annotations

import functools
from typing import Any

import paddle
from paddle import Tensor, nn

from .._kernels import plain
from .._paddle.overrides import original, override
from .._paddle.ranks import replica_groups
from .._paddle.snapshot import eager, temporary_eval
from .._planning.scope import named_layers
from .._runtime.modes import sites_of, without_range_warnings
from .._runtime.ports import ports_of
from .._runtime.site import Site, folded
from ..wrappers._operands import KernelMath
from ..wrappers._weighted import WeightedWrapper
from .distance import FloatDistance
from .pieces import Piece
from .sample import Sample
from .sensitivity import EqualSay, Gradients


def harm_by_site(
    model: nn.Layer, pieces: list[Piece], distance: FloatDistance
) -> dict[Site, float]:
    """Each site finds its errors and passes on the float values, so one pass serves for all."""
    sites, gradients = sites_of(model), Gradients(model, distance)
    found = {site: EqualSay() for site in sites}

    def watched(site: Site, exact: Tensor, rounded: Tensor) -> Tensor:
        error = rounded.detach().astype("float32") - exact.detach().astype("float32")

        def note(gradient: Tensor) -> None:
            effects = plain.finite_part(gradient.astype("float32") * error)
            found[site].share_of(effects.square().sum().numpy())

        return gradients.watch(exact, note)

    def at_site(site: Site, x: Tensor, factor: Any = None) -> tuple[Tensor, Tensor]:
        with paddle.no_grad():
            rounded = original(site, "prepare_and_quantize")(x, factor)[1]
        return x, watched(site, folded(x, factor), rounded)

    def at_output(layer: WeightedWrapper, args: Any, kwargs: Any) -> Tensor:
        """A corrected bias and error compensation both cancel much of the weight's own error."""
        site = layer._sub_layers["weight_site"]
        with paddle.no_grad():
            rounded = original(layer, "_compute")(args, kwargs)
        return watched(site, layer._float_forward({}, args, kwargs), rounded)

    with temporary_eval(model), eager(), paddle.no_grad():
        without_range_warnings(model)
        layers = [x for x in model.sublayers(True) if isinstance(x, WeightedWrapper)]
        corrected = {x.weight_site: x for x in layers if KernelMath(x).corrects_bias()}
        for site in (site for site in sites if site.is_on):
            if site in corrected:
                override(corrected[site], "_compute", functools.partial(at_output, corrected[site]))
            else:
                override(site, "prepare_and_quantize", functools.partial(at_site, site))
        count = max(gradients.run(pieces), 1)
    for each in found.values():
        each.merge(replica_groups())
    return {site: each.unit * len(each.sizes) / count for site, each in found.items()}


def layers_by_harm(model: nn.Layer, batches: Any) -> list[str]:
    """The quantized layers, the worst first, each with its own sites and that of its input."""
    sample = Sample(model, batches)
    harms = harm_by_site(model, sample.pieces, FloatDistance(model, sample.held_out))
    totals = {
        name: sum(harms[site] for site in harms.keys() & _sites_for(layer))
        for name, layer in named_layers(model).items()
        if isinstance(layer, WeightedWrapper)
    }
    return sorted(totals, key=totals.__getitem__, reverse=True)


def _sites_for(layer: WeightedWrapper) -> set[Any]:
    return {*layer.children(), *(call.source for call in ports_of(layer).calls)}
