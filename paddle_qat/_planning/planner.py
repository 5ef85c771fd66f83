"""Deciding what to quantize."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from paddle import nn

from .._checks import shown
from .._plugin import Role
from .._recipes import Recipe
from .._rules import Rule
from .._settings import Settings
from .._structure import Path, as_arguments, map_leaves
from ..wrappers._base import Wrapper
from ..wrappers._batch_norm import is_batch_norm
from ..wrappers._functional import functional_op
from ..wrappers._weighted import WEIGHTED_WRAPPERS, wrapper_for
from .folding import find_folds
from .placement import Placer
from .plan import ALREADY_QUANTIZED, NOT_REACHED, Plan, PlannedSite, Port, Skip
from .scope import Scope
from .trace import trace

STOCK_LAYERS = tuple(wrapper._stock for wrapper in WEIGHTED_WRAPPERS)


@dataclass(frozen=True, kw_only=True)
class Request:
    """All that an entry point can ask of the engine."""

    recipe: Recipe
    settings: Settings
    rules: tuple[Rule, ...] = ()
    layer_types: tuple[type, ...] = field(default=STOCK_LAYERS)
    quant_delay: int = 0
    freeze_bn_delay: int | None = None
    folds_without_examples: bool = False


def make_plan(scope: Scope, request: Request, example_inputs: Any) -> Plan:
    plan = Plan()
    unsupported = _choose_layers(plan, scope, request)
    functional = [
        name
        for name, layer in scope.layers.items()
        if functional_op(layer) and "_ports" not in vars(layer) and not scope.skip_reason(name)
    ]
    _check_something_to_do(plan, scope, unsupported, bool(functional))

    if example_inputs is None:
        names = [*plan.weighted, *functional, *(skip.layer for skip in plan.skipped)]
        for rule in scope.rules_that_miss(name for name in names if name in scope.layers):
            warnings.warn(
                f"{rule} has no effect: without example_inputs only convolutions, Linear and "
                "functional layers get quantizers, and it matches none.",
                stacklevel=4,
            )
    elif plan.weighted or functional:
        _place_by_dataflow(plan, scope, request, example_inputs)

    for name in (*plan.weighted, *functional):
        if name not in plan.calls:
            _place_on_layer(plan, scope, name, request.recipe)
            if example_inputs is not None:
                plan.skipped.append(Skip(name, NOT_REACHED))
    if unsupported:
        listed = "; ".join(f"{shown(skip.layer)}: {skip.reason}" for skip in unsupported[:5])
        more = f"; and {len(unsupported) - 5} more" if len(unsupported) > 5 else ""
        warnings.warn(
            f"Some weights stay float. {listed}{more}. paddle_qat.summary(model) lists them; "
            "Rule(..., skip=True) says that this is intended.",
            stacklevel=4,
        )
    return plan


def _choose_layers(plan: Plan, scope: Scope, request: Request) -> list[Skip]:
    """Add the weighted layers to the plan. Returns those left float without being asked to."""
    unsupported: list[Skip] = []
    registered = {id(layer) for layer in scope.layers.values()}
    for name, layer in scope.layers.items():
        asked = scope.skip_reason(name)
        unsupported += [] if asked else _unregistered_layers(name, layer, registered)
        if wrapper_for(layer) is None:
            if any(p is not None and p.ndim > 1 for p in layer._parameters.values()):
                reason = asked or f"there is no quantized {type(layer).__name__}"
                (plan.skipped if asked else unsupported).append(Skip(name, reason))
            continue
        settings = scope.settings(name)
        if isinstance(layer, Wrapper):
            asked = ALREADY_QUANTIZED
        elif not isinstance(layer, request.layer_types):
            asked = asked or "not in quantizable_layer_type"
        elif settings.weight_bits is None and settings.activation_bits is None:
            asked = asked or "weight_bits and activation_bits are None"
        if asked:
            plan.skipped.append(Skip(name, asked))
        elif "forward" in vars(layer):
            unsupported.append(Skip(name, "its forward was replaced on the instance; subclass it"))
        else:
            plan.weighted.append(name)
            if settings.weight_bits is not None:
                plan.add(_own_site(scope, name, "weight", (), "weight"))
    plan.skipped += unsupported
    return unsupported


def _unregistered_layers(name: str, owner: nn.Layer, registered: set[int]) -> Iterator[Skip]:
    for key, value in vars(owner).items():
        found: list[Any] = []
        if isinstance(value, list | tuple | dict) and key != "_sub_layers":
            map_leaves(value, lambda _, item, found=found: found.append(item) or item)  # type: ignore
        layers = [item for item in found if isinstance(item, nn.Layer)]
        parts = (part for layer in layers for part in layer.sublayers(include_self=True))
        if any(wrapper_for(part) and id(part) not in registered for part in parts):
            reason = f"it is a plain {type(value).__name__}; use nn.LayerList or nn.LayerDict"
            yield Skip(f"{name}.{key}" if name else key, reason)


def _check_something_to_do(
    plan: Plan, scope: Scope, unsupported: list[Skip], has_functional: bool
) -> None:
    model = type(scope.layers[""]).__name__
    done = sum(skip.reason == ALREADY_QUANTIZED for skip in plan.skipped)
    if plan.weighted or has_functional:
        return
    if done:
        warnings.warn(
            f"This {model} is already quantized, and stays as it is: the settings of this call "
            "were not applied. To change them, quantize a float copy of the model.",
            stacklevel=5,
        )
    elif len(plan.skipped) > len(unsupported):
        reasons = "; ".join(dict.fromkeys(skip.reason for skip in plan.skipped))
        warnings.warn(f"Every layer of this {model} stays float: {reasons}.", stacklevel=5)
    else:
        found = "".join(f" {shown(skip.layer)}: {skip.reason}." for skip in unsupported[:5])
        raise ValueError(
            f"This {model} has nothing to quantize: no Conv2D, Conv2DTranspose or Linear is among "
            f"its sublayers.{found} Pass the model that holds such layers as attributes, or in "
            "nn.Sequential, nn.LayerList or nn.LayerDict."
        )


def _own_site(scope: Scope, name: str, role: Role, path: Path, reason: str) -> PlannedSite:
    rule = scope.deciding_rule(role, name)
    return PlannedSite(role, [Port(name, 0, path)], scope.settings(name), rule, reason)


def _place_on_layer(plan: Plan, scope: Scope, name: str, recipe: Recipe) -> None:
    """Placement that knows nothing of a layer's neighbours."""
    if scope.settings(name).activation_bits is None:
        return
    op = functional_op(scope.layers[name])
    if op is None:
        plan.sources[name, 0] = plan.add(_own_site(scope, name, "input", (0,), "layer input"))
        return
    result = _own_site(scope, name, "output", (), f"result of the {op}")
    if recipe.functional_result and isinstance(scope.layers[name], nn.quant.FloatFunctionalLayer):
        result.recipe_decides = result.rule is None
        plan.sites += [] if op == "concat" else [result]
        return
    if op in ("add", "multiply", "matmul"):
        for operand in range(2):
            plan.add(_own_site(scope, name, "input", (operand,), f"operand of the {op}"))
    if op != "matmul":
        plan.add(result)


def _place_by_dataflow(plan: Plan, scope: Scope, request: Request, example_inputs: Any) -> None:
    flow = trace(scope.layers, *as_arguments(scope.layers[""], example_inputs))
    plan.calls = flow.calls
    plan.folds, unfolded = find_folds(flow, scope.layers, *fold_candidates(plan, scope))
    plan.skipped += unfolded
    Placer(flow, scope, plan, request.recipe.quantizes_output).place()


def fold_candidates(plan: Plan, scope: Scope) -> tuple[set[str], set[str]]:
    """The names of the layers with a quantized weight, and of the BatchNorms in scope."""
    weights = {site.ports[0].layer for site in plan.sites if site.role == "weight"}
    norms = {
        name
        for name, layer in scope.layers.items()
        if is_batch_norm(layer)
        and not (scope.skip_reason(name) or getattr(layer, "_fold", None) is not None)
    }
    return weights, norms
