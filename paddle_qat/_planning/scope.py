"""The layers of a model by name, and what the settings and rules say about each."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

from paddle import nn

from .._checks import suggestion
from .._config.rules import Rule
from .._config.settings import Settings
from .._runtime.input_mean import InputMean
from .._runtime.passes import StepCounter
from .._runtime.site import Site, SiteAlias
from .plan import Port


def walk(layer: nn.Layer, name: str = "") -> Iterator[tuple[str, nn.Layer]]:
    """Each of the user's layers under each of its names, parents first."""
    yield name, layer
    for key, child in children(layer):
        yield from walk(child, f"{name}.{key}" if name else key)


def children(layer: nn.Layer) -> list[tuple[str, nn.Layer]]:
    return [
        (key, child)
        for key, child in layer._sub_layers.items()
        if child is not None and not isinstance(child, (Site, SiteAlias, InputMean, StepCounter))
    ]


def named_layers(model: nn.Layer) -> dict[str, nn.Layer]:
    """Each of the user's layers under its first name."""
    first: dict[int, tuple[str, nn.Layer]] = {}
    for name, layer in walk(model):
        first.setdefault(id(layer), (name, layer))
    return dict(first.values())


class Scope:
    def __init__(
        self, model: nn.Layer, settings: Settings, rules: Sequence[Rule], ops: Iterable[Port] = ()
    ) -> None:
        self.layers = named_layers(model)
        self.rules = rules
        self._base = settings
        self._matches: dict[int, set[int]] = {id(layer): set() for layer in self.layers.values()}
        inherited: dict[str, set[int]] = {}
        for name, layer in walk(model):
            own = {index for index, rule in enumerate(rules) if rule._selects(name, layer)}
            outer = inherited.get(name.rpartition(".")[0], set())
            inherited[name] = outer | {index for index in own if not rules[index]._arguments}
            self._matches[id(layer)] |= own | outer
        self._hosts = {op.name: op.layer for op in ops if op.name not in self.layers}
        """The layer of each functional op, which takes that layer's rules and globs on its name."""
        globs = [index for index, rule in enumerate(rules) if isinstance(rule._match, str)]
        self._op_matches = {
            name: {index for index in globs if rules[index]._selects(name, None)}
            for name in self._hosts
        }
        for rule in self.rules_that_miss([*self.layers, *self._hosts]):
            known = [*inherited, *self._hosts]
            hint = suggestion(rule._match, known) if isinstance(rule._match, str) else ""
            names = [name for name in inherited if name]
            listed = ", ".join(names[:12]) + (", ..." if len(names) > 12 else "")
            raise ValueError(f"{rule} matches no layer.{hint} The model's layers are: {listed}.")

    def pass_rules_on(self, name: str, parts: Iterable[str]) -> None:
        for part in parts:
            self._matches[id(self.layers[name])] |= self._matches[id(self.layers[part])]

    def _layer_of(self, name: str) -> nn.Layer:
        return self.layers[self._hosts.get(name, name)]

    def is_singled_out(self, op: str) -> bool:
        """Whether a rule gives settings to an op and not to the layer that it is in."""
        own = self._op_matches.get(op, set()) - self._matches[id(self._layer_of(op))]
        return any(self.rules[index]._settings for index in own)

    def _matching(self, names: Iterable[str]) -> list[Rule]:
        indices: set[int] = set()
        for name in names:
            indices.update(self._matches[id(self._layer_of(name))], self._op_matches.get(name, ()))
        return [self.rules[index] for index in sorted(indices)]

    def rules_that_miss(self, names: Iterable[str]) -> list[Rule]:
        matching = self._matching(names)
        return [rule for rule in self.rules if rule not in matching]

    def settings(self, *names: str) -> Settings:
        """The settings after every rule that matches any of the layers."""
        changes = {k: v for rule in self._matching(names) for k, v in rule._settings.items()}
        return dataclasses.replace(self._base, **changes) if changes else self._base

    def deciding_rule(self, role: str, *names: str) -> str | None:
        """The last rule that has a say in a site of these layers."""
        for rule in reversed(self._matching(names)):
            if any(key.startswith("weight") == (role == "weight") for key in rule._settings):
                return repr(rule)
        return None

    def skip_reason(self, name: str) -> str | None:
        if getattr(self._layer_of(name), "skip_quant", False) is True:
            return "skip_quant is True"
        last = next((r for r in reversed(self._matching([name])) if r._skip is not None), None)
        return f"skipped by {last}" if last is not None and last._skip else None
