"""``search_bits``: weight bits for each layer, from measured harm."""

from __future__ import annotations

import dataclasses
import math
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import paddle
from paddle import nn

from .._calibration.sample import Sample
from .._checks import MAX_BITS, check_model, check_number, first_few, shown
from .._config.rules import Rule
from .._config.settings import Settings
from .._planning.quantize import quantize
from .._planning.scope import named_layers
from .._recipes import RECIPES
from .._runtime.modes import sites_of
from .._runtime.site import Site, SiteBuilder
from .inventory import Weight, rule_for, weight_sites, weights_of
from .knapsack import least_harm
from .probing import OutputError, Prober, check_comparable, probe_mode, progress_bar

_FEWEST_BITS = 1
_MOST_ROUNDS = 4
# Less than 4, because a finer grid spends part of its new bit on clipping less.
_NOISE_RATIO_PER_BIT = 3.6


def search_bits(
    model: nn.Layer, batches: Iterable[Any], *, average_weight_bits: float
) -> list[Rule]:
    """Rules that give each layer of a float model the weight bits that harm its output least.

    A backward pass estimates the harm of each layer, rounded as the default recipe would.
    The bits with the least summed harm within the budget are then tried together against uniform
    bits, and the better of the two is returned. The model stays as it is.

    Args:
        batches: As for ``calibrate``.
        average_weight_bits: The budget: the mean over all weights that ``quantize`` takes, from
            1 up. No layer gets more than 8 bits unless the budget is above 8.

    Examples:
        >>> model, images = paddle.vision.models.LeNet(), paddle.rand([16, 1, 28, 28])
        >>> rules = search_bits(model, [images], average_weight_bits=3)
        >>> model = paddle_qat.quantize(model, images, rules=rules)
    """
    check_model(model)
    average = check_number("average_weight_bits", average_weight_bits, "a finite number of bits")
    if average < _FEWEST_BITS:
        raise ValueError(
            f"average_weight_bits={average_weight_bits} is impossible: the smallest possible "
            f"average is {_FEWEST_BITS}, with every weight at {_FEWEST_BITS} bit."
        )
    if sites_of(model):
        raise ValueError(
            f"search_bits needs a float model, but this {type(model).__name__} is already "
            "quantized. Search first, then call paddle_qat.quantize(model, rules=rules)."
        )
    # Optimizer checkpoints are keyed by generated names, so the trial quantizers must use up none.
    with (
        probe_mode(model),
        paddle.utils.unique_name.guard("search_bits_"),
    ):
        quantize(model, activation_bits=None)
        layers = named_layers(model)
        groups = _tied_groups(layers)
        if not groups:
            raise ValueError(
                f"This {type(model).__name__} has no weight to quantize. Pass a model with "
                "convolutions or Linear layers that are not marked skip_quant."
            )
        plan = _Search(model, batches, groups, average).run()
    bits = {name: width for group, width in zip(groups, plan) for name in group.names}
    # Parents come first, because a rule also covers the layers inside the one that it names.
    return [rule_for(name, weight_bits=bits[name]) for name in layers if name in bits]


@dataclass(eq=False)
class _Group:
    """Layers that get the same bits, because they share a weight."""

    names: list[str]
    weights: list[Weight]
    harms: dict[int, float] = field(default_factory=dict)
    quantizers: dict[tuple[Site, int], nn.Layer] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return sum({weight.identity: weight.size for weight in self.weights}.values())

    def expected_harm(self, bits: int) -> float:
        nearest = min(self.harms, key=lambda measured: abs(measured - bits))
        return self.harms[nearest] * _NOISE_RATIO_PER_BIT ** (nearest - bits)

    def sites_at(self, bits: int) -> list[Site]:
        sites = []
        for _, parameter, site, _ in self.weights:
            assert site is not None
            if (site, bits) not in self.quantizers:
                recipe, info = RECIPES["default"], dataclasses.replace(site.info, bits=bits)
                builder = SiteBuilder(recipe.weight, recipe.activation)
                built = builder.build(info, Settings(), parameter, nn.Layer())
                built.eval()
                self.quantizers[site, bits] = built.quantizer
            site.quantizer = self.quantizers[site, bits]
            sites.append(site)
        return sites


_Trial = list[tuple[_Group, int]]


def _tied_groups(layers: dict[str, nn.Layer]) -> list[_Group]:
    groups: list[_Group] = []
    for name, layer in layers.items():
        if not weight_sites(layer):
            continue
        group = _Group([name], [weight for weight in weights_of(layer) if weight.site is not None])
        own = {weight.identity for weight in group.weights}
        for other in [g for g in groups if any(w.identity in own for w in g.weights)]:
            groups.remove(other)
            group = _Group(other.names + group.names, other.weights + group.weights)
        groups.append(group)
    return groups


class _Search:
    """Finds the harm of only the widths that a best plan uses, and predicts the rest from them."""

    def __init__(self, model: nn.Layer, batches: Any, groups: list[_Group], average: float) -> None:
        self._prober, self._groups = Prober(model), groups
        self._sample = Sample(model, batches, keeps_odd=True)
        self._batches = self._sample.batches
        for index, call in enumerate(self._batches):
            check_comparable(self._prober.outputs(index, call, ()), index)
        self._uniform = min(math.floor(average), MAX_BITS)
        self._widths = range(_FEWEST_BITS, (8 if average <= 8 else MAX_BITS) + 1)
        self._budget = math.floor(min(average, MAX_BITS) * sum(group.size for group in groups))

    def run(self) -> list[int]:
        plan = uniform = [self._uniform] * len(self._groups)
        for _ in range(_MOST_ROUNDS):
            unmeasured = [(g, bits) for g, bits in self._trial(plan) if bits not in g.harms]
            if not unmeasured:
                break
            sites = {group: group.sites_at(bits) for group, bits in unmeasured}
            harms = self._prober.harms(self._sample, [x for own in sites.values() for x in own])
            for group, bits in unmeasured:
                group.harms[bits] = sum(harms[site] for site in sites[group])
            plan = self._best_plan()
        self._warn_of_silent_layers()
        if plan == uniform:
            return plan
        # Harms add up only roughly.
        searched_harm, uniform_harm = self._measure([self._trial(plan), self._trial(uniform)])
        return plan if searched_harm <= uniform_harm else uniform

    def _trial(self, plan: list[int]) -> _Trial:
        return list(zip(self._groups, plan))

    def _is_silent(self, group: _Group) -> bool:
        return group.harms[self._uniform] == 0

    def _best_plan(self) -> list[int]:
        widths = [[self._uniform] if self._is_silent(g) else self._widths for g in self._groups]
        options = [
            [(group.size * bits, group.expected_harm(bits)) for bits in allowed]
            for group, allowed in zip(self._groups, widths)
        ]
        choices = least_harm(options, self._budget)
        return [allowed[choice] for allowed, choice in zip(widths, choices)]

    def _measure(self, trials: list[_Trial]) -> list[float]:
        prober, errors = self._prober, [OutputError() for _ in trials]
        with progress_bar("search_bits", self._batches, len(trials)) as progress:
            for index, call in enumerate(self._batches):
                reference = prober.outputs(index, call, ())
                for trial, error in zip(trials, errors):
                    sites = [site for group, bits in trial for site in group.sites_at(bits)]
                    error.add(prober.outputs(index, call, sites), reference)
                    progress.update()
        return [error.value for error in errors]

    def _warn_of_silent_layers(self) -> None:
        names = [shown(name) for g in self._groups if self._is_silent(g) for name in g.names]
        if names:
            warnings.warn(
                f"Quantizing {first_few(names)} did not change the output on these "
                f"batches in eval mode, so there is nothing to choose by: they get {self._uniform} "
                "bits. Search a trained model, on batches that reach every layer.",
                stacklevel=4,
            )
