"""The one-line entry point, and the engine behind every entry point."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, TypeVar

import paddle
from paddle import nn

from .._checks import (
    check_choice,
    check_integer,
    check_keywords,
    check_model,
    check_not_translated,
    shown,
)
from .._config.rules import Rule, check_rules
from .._config.settings import SETTING_NAMES, LayerSpec, Settings
from .._config.targets import TARGETS, Target
from .._paddle.attributes import has_own, set_own
from .._paddle.compiling import has_whole_program, uncompiled
from .._paddle.snapshot import rollback_on_error
from .._paddle.structure import as_arguments
from .._recipes import RECIPES
from .._runtime.high_level import accept_float_checkpoints
from .._runtime.seen_inputs import SeenInputs, keep_inputs, seen_inputs
from ..wrappers._attention import is_stock_attention, keep_used_operands, offer_operands
from .adapters import keep_used_adapters, wrap_adapted_blocks
from .apply import Applier
from .op_trace import trace_with_ops
from .origin import Origin, contents_of
from .planner import Request, make_plan
from .scope import Scope, named_layers
from .target_checks import check_recipe

Model = TypeVar("Model", bound=nn.Layer)

TRACE_WATCHES: list[Callable[..., AbstractContextManager[None]]] = []
"""Higher layers add contexts that surround the trace, and get the model, target and example."""

_OPTIONS = ("target", "recipe", "rules", "quant_delay", "freeze_bn_delay", *SETTING_NAMES)


def quantize(
    model: Model,
    example_inputs: Any = None,
    *,
    target: str | None = None,
    recipe: str = "default",
    rules: Iterable[Rule] = (),
    quant_delay: int = 0,
    freeze_bn_delay: int | None = None,
    weight_bits: int | None = 8,
    activation_bits: int | None = 8,
    weight_preprocess_layer: LayerSpec = None,
    act_preprocess_layer: LayerSpec = None,
    weight_quantize_layer: LayerSpec = None,
    act_quantize_layer: LayerSpec = None,
    **unknown: Any,
) -> Model:
    """Prepare ``model`` in place for quantization-aware training, and return it.

    Make the optimizer afterwards: quantizers and plug-ins may add parameters.

    Args:
        example_inputs: A tensor or array, a tuple of arguments or a dict of keyword arguments.
            With them, quantizers go where an integer runtime has integers and BatchNorms are
            folded. Without them, each layer quantizes its own input.
        target: ``"onnxruntime"``, ``"paddle"``, ``"openvino"`` or ``"tensorrt"``. It trains just
            what that runtime computes at its fastest: functional ops get quantizers too, and
            scales and shifts are folded. It needs example inputs.
        recipe: ``"default"``, ``"paddle"``, ``"tensorflow"`` or ``"transformer"``.
        rules: Other settings for part of the model.
        quant_delay: The training pass, counted from 1, from which on tensors are quantized.
        freeze_bn_delay: The training pass from which on BatchNorm statistics are frozen.
        weight_bits, activation_bits: 1 to 16, or ``None`` for float. With a target, a tensor
            that no convolution, Linear or matmul reads keeps 8 bits unless a rule says otherwise.
        weight_preprocess_layer, act_preprocess_layer: Runs in front of each quantizer.
        weight_quantize_layer, act_quantize_layer: Replaces the recipe's quantizer. Each of the
            four takes a Layer class, a callable without arguments, or an instance to copy.

    Examples:
        >>> model = paddle.vision.models.LeNet()
        >>> model = quantize(model, paddle.zeros([1, 1, 28, 28]), target="onnxruntime")
    """
    check_keywords("quantize", unknown, _OPTIONS)
    steps = "a number of steps from 0 up"
    if freeze_bn_delay is not None:
        freeze_bn_delay = check_integer("freeze_bn_delay", freeze_bn_delay, f"None or {steps}", 0)
    request = Request(
        recipe=RECIPES[check_choice("recipe", recipe, RECIPES)],
        settings=Settings(
            weight_bits=weight_bits,
            activation_bits=activation_bits,
            weight_preprocess_layer=weight_preprocess_layer,
            act_preprocess_layer=act_preprocess_layer,
            weight_quantize_layer=weight_quantize_layer,
            act_quantize_layer=act_quantize_layer,
        ),
        rules=check_rules(rules),
        quant_delay=check_integer("quant_delay", quant_delay, steps, 0),
        freeze_bn_delay=freeze_bn_delay,
        target=target_named(target),
    )
    if request.target is not None:
        check_recipe(request.target, recipe)
        if (aimed := request.recipe.with_a_target) is not None and aimed.in_blocks:
            request = dataclasses.replace(request, recipe=aimed)
    return run(model, request, example_inputs)


def target_named(name: str | None) -> Target | None:
    return None if name is None else TARGETS[check_choice("target", name, TARGETS)]


class Quantizable:
    """A mixin for a user's model class, so that ``model.quantize(...)`` works.

    Examples:
        >>> class Net(Quantizable, paddle.vision.models.LeNet): ...
        >>> model = Net().quantize(weight_bits=4)
    """

    def quantize(self: Model, example_inputs: Any = None, **options: Any) -> Model:
        """``paddle_qat.quantize(self, example_inputs, **options)``."""
        return quantize(self, example_inputs, **options)


def run(model: Model, request: Request, example_inputs: Any) -> Model:
    check_model(model)
    if not paddle.in_dynamic_mode():
        raise RuntimeError("quantize needs dynamic mode. Call paddle.disable_static() first.")
    if request.target is not None and example_inputs is None:
        raise ValueError(
            f"target={request.target.name!r} needs example_inputs, to see the ops between layers. "
            "Pass a tensor, a tuple of forward's arguments or a dict of its keywords, or leave "
            "out target."
        )
    _check_not_compiled(model)
    attentions = [layer for layer in model.sublayers(True) if is_stock_attention(layer)]
    before = contents_of(model)
    with rollback_on_error(model), uncompiled(model):
        for attention in attentions:
            offer_operands(attention)
        wrap_adapted_blocks(model)
        if request.target is None:
            scope = Scope(model, request.settings, request.rules)
            Applier(make_plan(scope, request, example_inputs), scope, request).apply()
        else:
            _run_for_target(model, request, example_inputs)
        keep_used_adapters(model)
        for attention in attentions:
            keep_used_operands(attention)
    if contents_of(model) != before:
        accept_float_checkpoints(model)
        vars(model).setdefault("_seen_inputs", SeenInputs())
        if example_inputs is not None and not seen_inputs(model).arrays:
            keep_inputs(model, as_arguments(model, example_inputs), "the example inputs")
        origin = Origin(request, example_inputs is not None, before, model)
        # A second call builds on the first, so neither can be made again alone.
        set_own(model, _origin=None if has_own(model, "_origin") else origin)
    return model


def _run_for_target(model: nn.Layer, request: Request, example_inputs: Any) -> None:
    """Rules can name ops, and products can become layers, so the trace comes first."""
    layers = named_layers(model)
    with ExitStack() as stack:
        for watch in TRACE_WATCHES:
            stack.enter_context(watch(model, request.target, example_inputs))
        flow = trace_with_ops(
            layers, *as_arguments(model, example_inputs), request.recipe.follows_dataflow
        )
    homes = {name: name.rpartition(".")[::2] for name in flow.proxies}
    for name, (host, key) in homes.items():
        if hasattr(layers[host], key):
            raise ValueError(
                f"{shown(name)} is needed as the name of an op. Rename that attribute."
            )
        layers[host].add_sublayer(key, flow.proxies[name]).training = layers[host].training
    ops = [node.port for node in flow.nodes if node.label]
    scope = Scope(model, request.settings, request.rules, ops)
    for name, branches in flow.merged.items():
        scope.pass_rules_on(name, branches)
    plan = make_plan(scope, request, example_inputs, flow)
    Applier(plan, scope, request).apply()
    for name, (host, key) in homes.items():
        if name not in plan.weighted:
            del layers[host]._sub_layers[key]


def _check_not_compiled(model: nn.Layer) -> None:
    for name, layer in named_layers(model).items():
        check_not_translated(name, layer)
        if has_whole_program(layer.forward):
            raise ValueError(
                f"to_static has already compiled {shown(name)}, and that float program would go "
                "on running. Quantize first, and call paddle.jit.to_static afterwards."
            )
