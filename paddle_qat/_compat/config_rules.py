"""From a ``QuantConfig`` and a model to a request to the engine."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections import defaultdict
from typing import Any

from paddle import nn
from paddle.quantization import QuantConfig

from .._checks import first_few, shown
from .._config.rules import Rule
from .._config.settings import Settings
from .._config.targets import Target
from .._paddle.quanters import Stock, stock_settings, stub_observer
from .._planning.planner import Request
from .._planning.scope import children, named_layers
from .._plugin import SiteInfo
from .._recipes import RECIPES, Recipe, paddle_recipe
from ..quantizers import IntGrid, MovingAverage, Quantizer
from ..quantizers._running import RunningExtremes
from ..wrappers._attention import Operand
from ..wrappers._catalog import is_in_dataflow, wrapper_for
from .quant_config import Choice, choices, is_mapped, observed_layers

_FLOAT = Choice(None, None)
_NEVER_CALLED = (nn.LayerList, nn.LayerDict, nn.ParameterList)
_DEFAULT_RATE = 0.9


class _Layers:
    """A rule's predicate: some layers, and those that planning adds to them for their ops."""

    def __init__(self, names: list[str], known: frozenset[str]) -> None:
        self._names, self._known = dict.fromkeys(names), known

    def __call__(self, name: str, layer: nn.Layer) -> bool:
        if name in self._known or isinstance(layer, Operand):
            return name in self._names
        return name.rpartition(".")[0] in self._names

    def __repr__(self) -> str:
        return "<QuantConfig>"


class ConfigRules:
    def __init__(
        self, config: QuantConfig, model: nn.Layer, has_examples: bool, target: Target | None
    ) -> None:
        self._config, self._target, self._has_examples = config, target, has_examples
        self._layers, self._given = named_layers(model), choices(config, model)
        self._leaves = observed_layers(config, model)
        self._mapped = {name for name in self._layers if self._is_mapped(name)}
        reached = [self._given[""], *(self._given[name] for name in sorted(self._mapped))]
        self.base = _FLOAT
        """With example inputs, what lies between layers gets this, unless it has a config."""
        if has_examples:
            columns = zip(*filter(None, (*reached, _FLOAT)))
            self.base = Choice(*(next((x for x in c if x is not None), None) for c in columns))
        self.chosen: dict[str, Choice] = {}
        for name in self._layers:
            self.chosen[name] = self._in_dataflow(name) if has_examples else self._as_paddle(name)

    def _is_mapped(self, name: str) -> bool:
        layer = self._layers[name]
        takes_subclass = self._has_examples and isinstance(layer, (nn.Conv2D, nn.Linear))
        return self._given[name] is not None and (
            is_mapped(self._config, name, layer) or takes_subclass
        )

    def _as_paddle(self, name: str) -> Choice:
        layer, given = self._layers[name], self._given[name]
        if given is None or isinstance(layer, _NEVER_CALLED):
            return _FLOAT
        if name in self._mapped and wrapper_for(layer):
            return given
        if stub_observer(layer) is not None:
            return Choice(stub_observer(layer), None)
        has_float_input = is_in_dataflow(layer) or not wrapper_for(layer)
        is_observed = name in self._mapped or name in self._leaves or not (name or children(layer))
        return Choice(given.activation, None) if is_observed and has_float_input else _FLOAT

    def _in_dataflow(self, name: str) -> Choice:
        layer, given = self._layers[name], self._given[name]
        if wrapper_for(layer):
            return given if given is not None and name in self._mapped else _FLOAT
        # In Paddle, that only keeps a quanter from the input of a BatchNorm or an activation.
        if given == _FLOAT and name and not children(layer):
            return self.chosen.get(name.rpartition(".")[0], self.base)
        return self.base if given is None else given

    def request(self) -> Request:
        base = self._settings(self.base)
        groups: dict[Any, list[str]] = defaultdict(list)
        for name, choice in self.chosen.items():
            if choice != self.base:
                groups[tuple(map(id, choice))].append(name)
        rules, known = [], frozenset(self._layers)
        for names in groups.values():
            choice = self.chosen[names[0]]
            own = vars(self._settings(choice))
            changes = {key: value for key, value in own.items() if value != vars(base)[key]}
            if changes:
                options: dict[str, Any] = {"skip": True} if choice == _FLOAT else changes
                rules.append(Rule(_Layers(names, known), **options))
        observed = [
            name
            for name, choice in self.chosen.items()
            if not self._has_examples and choice != _FLOAT and not wrapper_for(self._layers[name])
        ]
        self._warn()
        return Request(
            self._recipe(), base, tuple(rules), target=self._target, observed=tuple(observed)
        )

    def _aimed(self, source: Any) -> Stock | None:
        """With a target, a stock quanter stands for the default recipe's, as the types do."""
        stock = self._target and stock_settings(source)
        return stock if stock and isinstance(stock.bits, int) and not stock.group_size else None

    def _usual_rate(self) -> float | None:
        """The moving rate of the recipe's activations, or ``None`` if they are observers."""
        stock = self._aimed(self.base.activation)
        return _DEFAULT_RATE if stock is None else stock.moving_rate

    def _recipe(self) -> Recipe:
        rate = self._usual_rate()
        if rate is None:
            return dataclasses.replace(RECIPES["default"], activation=_observer_for)
        recipe = paddle_recipe(moving_rate=rate)
        if self._target is not None and recipe.with_a_target is not None:
            return recipe.with_a_target
        return dataclasses.replace(recipe, functional_result=None)

    def _settings(self, choice: Choice) -> Settings:
        activation, weight = map(self._aimed, choice)
        quantizer = choice.activation
        if activation is not None and self._target is not None:
            is_symmetric = self._target.zero_points != "any"
            own = functools.partial(_aimed_activation, activation, is_symmetric)
            quantizer = None if activation.moving_rate == self._usual_rate() else own
        return Settings(
            weight_bits=_bits(choice.weight),
            activation_bits=_bits(choice.activation),
            weight_quantize_layer=None if weight else choice.weight,
            act_quantize_layer=quantizer,
        )

    def _warn(self) -> None:
        layers = self._layers.items()
        unmapped = [
            f"{shown(name)} ({type(layer).__name__})"
            for name, layer in layers
            if wrapper_for(layer) and name not in self._mapped
            if (self._given[name] or _FLOAT).weight is not None
        ]
        if unmapped:
            warnings.warn(
                f"As in Paddle, the weights of {first_few(unmapped)} stay float. To quantize "
                "them, map each class to its wrapper, as in config.add_qat_layer_mapping("
                "nn.Conv1D, paddle_qat.wrappers.QuantizedConv1D), or use paddle_qat.quantize.",
                stacklevel=4,
            )
        stubs = [name for name, layer in layers if stub_observer(layer) is not None]
        if self._has_examples:
            idle = stubs + [n for n, x in layers if type(x) in self._config.customized_leaves]
            reason = "with example_inputs, quanters go where an integer runtime has integers"
        else:
            idle = [name for name in stubs if self._given[name] is None]
            reason = "as in Paddle, a Stub needs a config, which may be the global one"
        if idle:
            warnings.warn(
                f"{first_few(map(shown, idle))} got no quanter of its own: {reason}.", stacklevel=4
            )


def _bits(source: Any) -> int | None:
    """A user's quanter says its own bits only once it is built, and those then count."""
    bits = getattr(stock_settings(source), "bits", 8)
    return None if source is None else bits if isinstance(bits, int) else 8


def _aimed_activation(stock: Stock, is_symmetric: bool) -> Quantizer:
    source = RunningExtremes() if stock.moving_rate is None else MovingAverage(stock.moving_rate)
    return Quantizer(IntGrid(stock.bits, symmetric=is_symmetric), source, gradient="rounded")


def _observer_for(site: SiteInfo) -> Quantizer:
    return _aimed_activation(Stock(site.bits, None, None), site.symmetric)
