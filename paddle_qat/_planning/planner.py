"""Deciding what to quantize."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from paddle import nn

from .._checks import first_few, shown
from .._config.rules import Rule
from .._config.settings import Settings
from .._config.targets import Target
from .._paddle.attributes import has_own
from .._paddle.layers import is_batch_norm
from .._paddle.structure import Path, as_arguments, map_leaves
from .._plugin import Role
from .._recipes import Recipe
from ..wrappers._attention import Operand
from ..wrappers._base import Wrapper
from ..wrappers._catalog import STOCK_LAYERS, is_in_dataflow, wrapper_for
from ..wrappers._functional import functional_op
from ..wrappers._recurrent import cells_of, fused_cells
from .adapters import adapters_in
from .dataflow import describe_dataflow
from .folding import find_folds
from .graph import Trace
from .placement import Placer
from .plan import (
    ALREADY_QUANTIZED,
    FUSED_STATES,
    MERGED,
    NOT_REACHED,
    Plan,
    PlannedSite,
    Port,
    Skip,
)
from .scope import Scope, children
from .target_placement import TargetPlacer
from .trace import trace


@dataclass(frozen=True)
class Request:
    """All that an entry point can ask of the engine."""

    recipe: Recipe
    settings: Settings
    rules: tuple[Rule, ...] = ()
    layer_types: tuple[type, ...] = field(default=STOCK_LAYERS)
    quant_delay: int = 0
    freeze_bn_delay: int | None = None
    folds_without_examples: bool = False
    target: Target | None = None
    observed: tuple[str, ...] = ()
    """Without example inputs, layers without a wrapper whose first argument gets a site."""


def make_plan(
    scope: Scope, request: Request, example_inputs: Any, flow: Trace | None = None
) -> Plan:
    """``flow`` is the trace of the example inputs, if it has been made."""
    plan = Plan()
    unsupported = _choose_layers(plan, scope, request, flow or Trace([], {}))
    functional = [
        name
        for name, layer in scope.layers.items()
        if functional_op(layer) and not has_own(layer, "_ports") and not scope.skip_reason(name)
    ]
    functional += [name for name in scope.layers if _is_chosen_operand(scope, name)]
    observed = [
        name
        for name in request.observed
        if not (
            name in functional or has_own(scope.layers[name], "_ports") or scope.skip_reason(name)
        )
    ]
    _check_something_to_do(plan, scope, unsupported, bool(functional or observed))

    if example_inputs is None:
        names = [
            *plan.weighted,
            *functional,
            *request.observed,
            *(skip.layer for skip in plan.skipped),
        ]
        for rule in scope.rules_that_miss(name for name in names if name in scope.layers):
            warnings.warn(
                f"{rule} has no effect: without example_inputs only convolutions, Linear and "
                "functional layers get quantizers, and it matches none.",
                stacklevel=4,
            )
    elif plan.weighted or functional:
        flow = flow or trace(scope.layers, *as_arguments(scope.layers[""], example_inputs))
        _place_heads(plan, request.recipe, flow)
        _place_by_dataflow(plan, scope, request, flow)

    inside_fused_ops = {id(cell) for layer in scope.layers.values() for cell in fused_cells(layer)}
    for name in (*plan.weighted, *functional):
        layer = scope.layers[name]
        if name not in plan.calls and id(layer) not in inside_fused_ops:
            _place_on_layer(plan, scope, name, request.recipe)
            if plan.calls and (is_in_dataflow(layer) or functional_op(layer)):
                plan.skipped.append(Skip(name, NOT_REACHED))
    for name in observed:
        plan.add(_own_site(scope, name, "input", (0,), "layer input"))
    if unsupported:
        listed = first_few((f"{shown(skip.layer)}: {skip.reason}" for skip in unsupported), "; ")
        warnings.warn(
            f"Some weights stay float. {listed}. paddle_qat.summary(model) lists them; "
            "Rule(..., skip=True) says that this is intended.",
            stacklevel=4,
        )
    return plan


def _is_chosen_operand(scope: Scope, name: str) -> bool:
    """Attention's operands stay float unless a rule has a setting for them."""
    layer = scope.layers[name]
    if not isinstance(layer, Operand) or has_own(layer, "_ports") or scope.skip_reason(name):
        return False
    return scope.deciding_rule("output", name) is not None


def _choose_layers(plan: Plan, scope: Scope, request: Request, flow: Trace) -> list[Skip]:
    """Add the weighted layers to the plan. Returns those left float without being asked to."""
    handled, merged = flow.parameters, _merged_layers(scope, flow)
    handled |= {id(scope.layers[name].weight) for name in flow.heads.values()}
    names = {layer: name for name, layer in scope.layers.items()}
    for name, adapter in adapters_in(scope.layers).items():
        if scope.skip_reason(name):
            continue
        handled |= set(map(id, adapter.block.parameters()))
        parts = (x for x in adapter.block.sublayers() if wrapper_for(x) and x is not adapter.base)
        merged |= {names[part]: f"{MERGED} {name!r}" for part in parts}
    unsupported: list[Skip] = []
    registered = {id(layer) for layer in scope.layers.values()}
    fused_in = {id(cell): layer for layer in scope.layers.values() for cell in cells_of(layer)}
    for name, layer in scope.layers.items():
        asked, wrapper = scope.skip_reason(name), wrapper_for(layer)
        owner = fused_in.get(id(layer), layer)
        asked = asked or (
            "skip_quant is True" if getattr(owner, "skip_quant", None) is True else None
        )
        unsupported += [] if asked else _unregistered_layers(name, layer, registered)
        if wrapper is None:
            own = (p for p in layer._parameters.values() if p is not None and id(p) not in handled)
            has_weights = any(p.ndim > 1 for p in own)
            if has_weights and not cells_of(layer):
                reason = asked or f"there is no quantized {type(layer).__name__}"
                (plan.skipped if asked else unsupported).append(Skip(name, reason))
            continue
        settings = scope.settings(name)
        if isinstance(layer, Wrapper):
            asked = ALREADY_QUANTIZED
        elif name in merged:
            asked = asked or merged[name]
        elif not any(isinstance(each, request.layer_types) for each in (layer, owner)):
            asked = asked or "not in quantizable_layer_type"
        elif settings.weight_bits is None and settings.activation_bits is None:
            asked = asked or "weight_bits and activation_bits are None"
        if asked:
            plan.skipped.append(Skip(name, asked))
        elif has_own(layer, "forward"):
            unsupported.append(Skip(name, "its forward was replaced on the instance; subclass it"))
        else:
            plan.weighted.append(name)
            for weight in wrapper._weight_names(layer) if settings.weight_bits else ():
                site = _own_site(scope, name, "weight", (weight,), weight)
                # As a head, a table decides every logit, and fewer bits cost more than they save.
                if request.recipe.in_blocks and name in flow.tied_tables and site.rule is None:
                    site.settings = dataclasses.replace(settings, weight_bits=max(site.bits, 8))
                plan.add(site)
            if fused_cells(layer) and settings.activation_bits:
                plan.skipped.append(Skip(name, FUSED_STATES))
    plan.skipped += unsupported
    return unsupported


def _merged_layers(scope: Scope, flow: Trace) -> dict[str, str]:
    """The convolutions that a re-parameterised block's one kernel stands for, with the reason."""
    reasons: dict[str, str] = {}
    for name, branches in flow.merged.items():
        reasons |= dict.fromkeys(branches, f"{MERGED} {name!r}")
        host = name.rpartition(".")[0]
        for key, layer in children(scope.layers[host]):
            spare = f"{host}.{key}" if host else key
            if spare not in flow.calls and scope.layers[name].could_merge_into(layer):
                reasons[spare] = f"{MERGED} {name!r}, if the model's own merge fills it"
    return reasons


def _unregistered_layers(name: str, owner: nn.Layer, registered: set[int]) -> Iterator[Skip]:
    for key, value in vars(owner).items():
        found: list[Any] = []
        if isinstance(value, (list, tuple, dict)) and key != "_sub_layers":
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
            f"This {model} has nothing to quantize: no Conv2D, Linear, Embedding or their kin "
            f"is among its sublayers.{found} Pass the model that holds such layers as attributes, "
            "or in nn.Sequential, nn.LayerList or nn.LayerDict."
        )


def _own_site(scope: Scope, name: str, role: Role, path: Path, reason: str) -> PlannedSite:
    rule = scope.deciding_rule(role, name)
    return PlannedSite(role, [Port(name, 0, path)], scope.settings(name), rule, reason)


def _place_on_layer(plan: Plan, scope: Scope, name: str, recipe: Recipe) -> None:
    """Placement that knows nothing of a layer's neighbours."""
    if scope.settings(name).activation_bits is None:
        return
    layer = scope.layers[name]
    if recipe.in_blocks and not _has_block_kernel(layer, scope.settings(name)):
        if wrapper_for(layer) and scope.settings(name).weight_bits is not None:
            plan.note(Skip(name, "the target has no kernel for it: only its weight is quantized"))
        return
    has_float_query = isinstance(layer, nn.Embedding) and not recipe.quantizes_query
    if has_float_query and scope.deciding_rule("input", name) is None:
        return
    if wrapper := wrapper_for(layer):
        for path in wrapper._input_paths(layer):
            plan.add(_own_site(scope, name, "input", path, "layer input"))
        return
    if isinstance(layer, Operand):
        plan.add(_own_site(scope, name, "output", (), "operand of attention"))
        return
    op = functional_op(layer)
    result = _own_site(scope, name, "output", (), f"result of the {op}")
    if recipe.functional_result and isinstance(layer, nn.quant.FloatFunctionalLayer):
        result.recipe_decides = result.rule is None
        plan.sites += [] if op == "concat" else [result]
        return
    if op in ("add", "multiply", "matmul"):
        for operand in range(2):
            plan.add(_own_site(scope, name, "input", (operand,), f"operand of the {op}"))
    if op != "matmul":
        plan.add(result)


def _has_block_kernel(layer: nn.Layer, settings: Settings) -> bool:
    wrapper = wrapper_for(layer)
    is_matrix = isinstance(layer, (nn.Linear, nn.Embedding)) and settings.weight_bits is not None
    return is_matrix and wrapper is not None and wrapper._computes_as_stock(layer)


def _place_heads(plan: Plan, recipe: Recipe, flow: Trace) -> None:
    """One range for all of a query would be set by its few huge features, so that stays float."""
    tables = {site.ports[0].layer for site in plan.sites if site.role == "weight"}
    plan.heads = {
        port: table
        for port, table in flow.heads.items()
        if table in tables and (recipe.follows_dataflow or flow.calls[port.layer] == 1)
    }
    plan.rounds_queries = recipe.in_blocks
    plan.traced_ops = {key: flow.traced_ops[key] for key in (port[:2] for port in plan.heads)}


def _place_by_dataflow(plan: Plan, scope: Scope, request: Request, flow: Trace) -> None:
    plan.folds, unfolded = find_folds(flow, scope.layers, *fold_candidates(plan, scope))
    plan.skipped += unfolded
    if request.recipe.follows_dataflow:
        plan.places, plan.nodes = flow.places, flow.nodes
        # The others place their own sites, which all of their calls share.
        plan.calls = {
            name: count
            for name, count in flow.calls.items()
            if is_in_dataflow(scope.layers[name]) or not wrapper_for(scope.layers[name])
        }
        target, quantizes_output = request.target, request.recipe.quantizes_output
        if target is None:
            Placer(flow, scope, plan, quantizes_output).place()
        else:
            TargetPlacer(flow, scope, plan, target, quantizes_output).place(request.recipe.repairs)
        describe_dataflow(plan, flow)


def fold_candidates(plan: Plan, scope: Scope) -> tuple[set[str], set[str]]:
    """The names of the layers with a quantized weight, and of the BatchNorms in scope."""
    weights = {site.ports[0].layer for site in plan.sites if site.role == "weight"}
    weights = {name for name in weights if is_in_dataflow(scope.layers[name])}
    norms = {
        name
        for name, layer in scope.layers.items()
        if is_batch_norm(layer)
        and not (scope.skip_reason(name) or getattr(layer, "_fold", None) is not None)
    }
    return weights, norms
