"""Giving the most harmful layers more bits, until a metric is within its budget."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from paddle import Tensor, nn

from .._calibration.batches import Arguments
from .._calibration.harm import harm_by_site
from .._calibration.layer_rounding import offset_of
from .._config.rules import Rule
from .._paddle.attributes import get_own, set_own
from .._paddle.snapshot import temporary_eval
from .._planning.origin import Origin
from .._planning.quantize import run
from .._planning.scope import named_layers
from .._report.inventory import bits_of, rule_for
from .._report.sensitivity import sites_by_layer
from .._runtime.site import Site
from ..wrappers._weighted import WeightedWrapper
from .recovery import Recovery
from .teacher import own_parameters

_MORE_BITS = 8


def origin_of(model: nn.Layer) -> Origin:
    origin = get_own(model, "_origin")
    if origin is None or origin.request is None:
        raise ValueError(
            "max_drop quantizes the model again with other rules, so the whole model must come "
            "from a single call of quantize. Build the float model, quantize it, and load the "
            "checkpoint with paddle_qat.load_state_dict."
        )
    return origin


class Promotion:
    """One round of the search.

    Layers below 8 bits go to 8 bits. Where there are none, layers go to float.
    """

    def __init__(self, recovery: Recovery) -> None:
        recovery.fit_apart()
        self._model, self._recovery = recovery.model, recovery
        layers = named_layers(self._model)
        groups = {
            name: [site for site in sites if isinstance(site, Site)]
            for name, sites in sites_by_layer(layers).items()
        }
        narrow = {k: [s for s in sites if bits_of(s) < _MORE_BITS] for k, sites in groups.items()}
        self._has_narrow = any(narrow.values())
        self._groups = {
            name: sites
            for name, sites in (narrow if self._has_narrow else groups).items()
            # An op is float as soon as the layers around it are.
            if sites and (self._has_narrow or isinstance(layers.get(name), WeightedWrapper))
        }
        floats = {id(p): value for p, value in own_parameters(self._model, recovery.original)}
        self._values = {
            name: [
                (p, p.detach().clone(), floats[id(p)]) for p in _fitted(layer) if id(p) in floats
            ]
            for name, layer in layers.items()
        }

    def rules(self, is_enough: Callable[[], bool]) -> list[Rule]:
        """For the fewest layers with which ``is_enough()``. One layer always stays quantized."""
        fewest, most = 1, len(self._groups) - (not self._has_narrow)
        if most < fewest:
            return []
        names = self._by_harm()
        while fewest < most:
            count = (fewest + most) // 2
            with self._as_float(names[:count]):
                fewest, most = (fewest, count) if is_enough() else (count + 1, most)
        return [self._rule(name) for name in self._groups if name in names[:fewest]]

    def _rule(self, name: str) -> Rule:
        if not self._has_narrow:
            return rule_for(name, skip=True)
        roles = sorted({site.info.role != "weight" for site in self._groups[name]})
        settings = (
            "activation_bits" if is_activation else "weight_bits" for is_activation in roles
        )
        return rule_for(name, **dict.fromkeys(settings, _MORE_BITS))

    def _load(self, names: Iterable[str], fitted: bool) -> None:
        for name in names:
            for parameter, fitted_value, float_value in self._values.get(name, ()):
                parameter.set_value(fitted_value if fitted else float_value)

    @contextmanager
    def _as_float(self, names: list[str]) -> Iterator[None]:
        """Float stands in for 8 bits too."""
        sites = [site for name in names for site in self._groups[name]]
        with temporary_eval(self._model):
            self._load(names, fitted=False)
            for site in sites:
                set_own(site, enabled=False)
            yield
        self._load(names, fitted=True)

    def _by_harm(self) -> list[str]:
        """The worst first, by what each does to the outputs when it alone is quantized."""
        self._load(self._values, fitted=False)
        harms = harm_by_site(self._model, self._recovery.sample.pieces, self._recovery.distance)
        self._load(self._values, fitted=True)
        return sorted(self._groups, key=lambda name: -sum(harms[x] for x in self._groups[name]))


def _fitted(layer: nn.Layer) -> list[Tensor]:
    if not isinstance(layer, WeightedWrapper):
        return []
    return [p for p in (layer._parameters.get("weight"), offset_of(layer)) if p is not None]


def requantize(model: nn.Layer, rules: list[Rule], example: Arguments) -> None:
    origin = origin_of(model)
    assert origin.request is not None
    request = dataclasses.replace(origin.request, rules=(*origin.request.rules, *rules))
    origin.undo(model)
    with warnings.catch_warnings():  # They were given the first time.
        warnings.simplefilter("ignore")
        run(model, request, (example[0] or example[1]) if origin.had_examples else None)
