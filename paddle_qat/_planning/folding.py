"""Which BatchNorms can be folded into the layer in front of them."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from paddle import nn

from .._paddle.attributes import set_own
from .._paddle.compiling import entry_point, is_tracing
from .._paddle.hooks import add_hook, with_copied_pre_hooks
from .._paddle.layers import (
    conv_settings,
    has_own_forward,
    ignores_statistics,
    is_channel_last,
    is_stock_batch_norm,
)
from .._runtime.passes import ForwardPass
from ..wrappers._batch_norm import Fold, QuantizedBatchNorm
from ..wrappers._catalog import wrapper_for
from ..wrappers._operands import KernelMath
from ..wrappers._weighted import WeightedWrapper
from .graph import PORTS, Node, Trace
from .plan import Skip
from .scope import named_layers
from .trace import trace

_NOT_YET_FOLDED = (
    "fuse_conv_bn finds its pairs in the first eager call of the whole model, and there was none "
    "yet, so nothing is folded. Call model(x) once, or pass example_inputs to quantize."
)


def find_folds(
    flow: Trace, layers: dict[str, nn.Layer], weights: Collection[str], norms: Collection[str]
) -> tuple[dict[str, str], list[Skip]]:
    """Pair the layers named in ``weights`` with those in ``norms``; say why a norm stays alone."""
    calls: dict[str, list[Node]] = {}
    for node in flow.nodes:
        if node.kind == "batch_norm" and node.layer in norms and node.inputs:
            calls.setdefault(node.layer, []).append(node)
    folds, unfolded = {}, []
    for name, nodes in calls.items():
        producers = [_sole_producer(node) for node in nodes]
        first = producers[0]
        reason = None
        if None in producers:
            reason = "its input is used elsewhere too"
        elif first is None or any(p and p.kind != "weighted" for p in producers):
            reason = "it does not directly follow a convolution or Linear"
        elif first.layer not in weights:
            reason = f"{first.layer!r} has no quantized weight"
        elif sum(bool(p and p.layer == first.layer) for p in producers) != max(
            len(nodes), flow.calls[first.layer]
        ):
            reason = f"it and {first.layer!r} are also called without each other"
        elif not (reason := _mismatch(layers[first.layer], layers[name], nodes[0])):
            folds[first.layer] = name
        if reason:
            unfolded.append(Skip(name, f"not folded: {reason}"))
    return folds, unfolded


def _sole_producer(norm: Node) -> Node | None:
    node, is_sole = norm.inputs[0], True
    while node is not None and node.kind in PORTS:
        is_sole = is_sole and len(node.consumers) == 1
        node = node.inputs[0]
    return None if node is None or (node.kind == "weighted" and not is_sole) else node


def _mismatch(layer: nn.Layer, norm: nn.Layer, node: Node) -> str | None:
    wrapper, inlet = wrapper_for(layer), node.inputs[0]
    assert wrapper is not None and inlet is not None
    if has_own_forward(layer, wrapper._stock) or not is_stock_batch_norm(norm):
        return "it or the layer in front has a forward of its own"
    if ignores_statistics(norm):
        return "it uses batch statistics in evaluation too"
    last_axis = len(inlet.shape) - 1
    layer_axis = last_axis if isinstance(layer, nn.Linear) else conv_settings(layer).channel_dim
    if layer_axis != (last_axis if is_channel_last(norm) else 1):
        return "it normalises another axis than the output channels"
    return None


def link_fold(layer: WeightedWrapper, norm: nn.Layer, norm_name: str) -> Fold:
    wrapped = QuantizedBatchNorm._wrap(norm)
    fold = wrapped._fold = Fold(wrapped, norm_name, KernelMath(layer).commutes_with_fold())
    target = layer.weight_site.target if layer.weight_site else None
    set_own(layer, _fold=fold, _rounds_bias=target is None or target.rounds_bias)
    return fold


class LateFolds:
    """Folding without example inputs: the model's first real inputs are traced instead.

    The order in which layers were declared would only be a guess at the dataflow. A fold adds no
    parameter or buffer, so it can wait until after the optimizer is made.
    """

    def __init__(self, weights: set[str], norms: set[str], forward_pass: ForwardPass) -> None:
        self._weights, self._norms, self._pass = weights, norms, forward_pass

    def attach(self, model: nn.Layer) -> None:
        if self._weights and self._norms:
            # On the model, so that it is undone with the folds when a call is rolled back.
            set_own(model, _folds_wait=True)
            add_hook(model, self._fold, pre=True, first=True)
            self._pass.needs_whole_call = _NOT_YET_FOLDED

    @entry_point
    def _fold(self, model: nn.Layer, args: Any, kwargs: Any = None) -> None:
        if not model._folds_wait or not self._pass.enabled:
            return
        if is_tracing():
            self._pass.warn_once(_NOT_YET_FOLDED)
            return
        layers = named_layers(model)
        with with_copied_pre_hooks(model):
            flow = trace(layers, args, kwargs or {})
        folds, unfolded = find_folds(flow, layers, self._weights, self._norms)
        self._pass.folds = [link_fold(layers[n], layers[norm], norm) for n, norm in folds.items()]
        set_own(model, _left_float=[*model._left_float, *unfolded])
        model._folds_wait, self._pass.needs_whole_call = False, None
