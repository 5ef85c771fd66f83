"""Turning a model into the function that is shipped: constants in place of state."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Union

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle.nn.utils.spectral_norm_hook import SpectralNorm
from paddle.nn.utils.weight_norm_hook import WeightNorm

from .._config.ops import SIGMOID_GRID
from .._kernels import backend_for, plain
from .._paddle.attributes import set_own
from .._paddle.compiling import entry_point, is_tracing
from .._paddle.layers import is_channel_last
from .._paddle.overrides import override, replace_forward
from .._paddle.programs import live_ops
from .._paddle.snapshot import set_class
from .._paddle.structure import as_array, first_argument
from .._planning.plan import FLOAT_IS_FASTER
from .._planning.scope import named_layers
from .._planning.target_checks import block_size
from .._runtime.modes import sites_of
from .._runtime.ports import ports_of
from .._runtime.site import Site
from ..preprocess import PACT
from ..quantizers import Quantizer
from ..wrappers._batch_norm import Fold, FoldedOutput, QuantizedBatchNorm
from ..wrappers._embedding import QuantizedEmbedding
from ..wrappers._merged import MergedConv2D
from ..wrappers._operands import KernelMath, Weights
from ..wrappers._recurrent import CellWrapper
from ..wrappers._weighted import WeightedWrapper
from .capture import MARKER_ATTRIBUTE, Captured, Marker
from .chains import Chains
from .emitters import AffineParams, PlainEmitter
from .gains import Gains, along
from .integers import ExportedWeight, IntegerWeight, ship, ship_weight

Probe = tuple[Union[Site, str], int]
"""A site or an op that chooses, and how often it had run before."""


@dataclass
class Lowered:
    chains: Chains
    gains: Gains
    float_sites: dict[str, str] = field(default_factory=dict)
    """Why each site that does not ship as integers does not."""
    probes: dict[Probe, tuple[str, Any]] = field(default_factory=dict)
    """The marker and the traced value of each result of an activation site."""
    unfolded: dict[str, Site] = field(default_factory=dict)
    """The marker of each weight as it is without its folds."""
    offsets: dict[nn.Layer, tuple[int, np.ndarray]] = field(default_factory=dict)
    """The channel axis and the offsets of each quantizer whose site has any."""

    def note_float_copies(self, captured: Captured) -> None:
        for op in live_ops(captured.program, captured.outputs):
            site = op.has_attr(MARKER_ATTRIBUTE) and self.unfolded.get(
                op.str_attr(MARKER_ATTRIBUTE)
            )
            if site:
                self.float_sites[str(site.info)] = (
                    "the layer's result is also read before what is folded into it, so a float "
                    "copy of the weight ships too"
                )

    def unfolded_weight(self, site: Site, values: Callable[[], Tensor]) -> Callable[[], Tensor]:
        marker = Marker()
        self.unfolded[marker.key] = site
        return lambda: marker(values())


def lower(model: nn.Layer, emitter: PlainEmitter) -> Lowered:
    """Use inside ``temporary_eval``, after an eager pass, which computes reparametrized weights."""
    layers = named_layers(model)
    lowered = Lowered(Chains(layers), Gains(sites_of(model)))
    for name, layer in layers.items():
        if isinstance(layer, WeightedWrapper):
            _lower_wrapper(name, layer, emitter, lowered)
    for site in (site for site in sites_of(model) if site.repairs.is_float):
        harm = "calibrate left it float, since it did outsize harm"
        lowered.float_sites[str(site.info)] = (
            FLOAT_IS_FASTER if site.repairs.float_is_faster else harm
        )
    in_kernels = {
        site
        for layer in layers.values()
        if isinstance(layer, WeightedWrapper) and layer.weight_site and layer.weight_site.is_on
        for site in layer.children()
        if isinstance(site, Site) and site.info.role == "input" and _is_for_blocks(site, emitter)
    }
    for site in (site for site in in_kernels if site.is_on):
        _lower_block_input(site, emitter, lowered)
    done = {
        plugin
        for site in sites_of(model)
        if site.info.role == "weight" or site.repairs.is_float or site in in_kernels
        for plugin in site.sublayers(include_self=True)
    }
    for layer in (x for x in model.sublayers(include_self=True) if x not in done):
        if isinstance(layer, PACT):
            override(layer, "transform", _constant_clip(layer))
        elif isinstance(layer, Quantizer) and layer._prepared:
            _lower_quantizer(layer, emitter, lowered)
        elif isinstance(layer, Site):
            _lower_site(layer, emitter, lowered)
    return lowered


class _LocalBatchNorm(nn.SyncBatchNorm):
    @entry_point
    def forward(self, x: Tensor) -> Tensor:
        statistics = self._mean, self._variance, self.weight, self.bias
        layout = "NHWC" if is_channel_last(self) else "NCHW"
        return nn.functional.batch_norm(x, *statistics, epsilon=self._epsilon, data_format=layout)


def use_plain_batch_norm(model: nn.Layer) -> None:
    """SyncBatchNorm has no CPU kernel, and in evaluation nothing to synchronise."""
    for norm in model.sublayers(include_self=True):
        if isinstance(norm, nn.SyncBatchNorm) and isinstance(norm, QuantizedBatchNorm):
            QuantizedBatchNorm._adopt(norm, _LocalBatchNorm)
        elif isinstance(norm, nn.SyncBatchNorm):
            set_class(norm, _LocalBatchNorm)


def _constant_clip(pact: PACT) -> Callable[[Tensor], Tensor]:
    bound = pact.bound(plain).item()
    if math.isinf(bound):
        return lambda x: x if pact.two_sided else nn.functional.relu(x)
    return lambda x: paddle.clip(x, -bound if pact.two_sided else 0.0, bound)


def _lower_quantizer(quantizer: Quantizer, emitter: PlainEmitter, lowered: Lowered) -> None:
    name = str(quantizer.site or "a quantizer")
    if quantizer.range.dynamic or quantizer.per_channel or not quantizer.is_affine:
        lowered.float_sites[name] = f"it is {quantizer.scheme}, so it ships as plain ops"
        return
    state = [*quantizer.buffers(), paddle.zeros([1])][0]
    scale, low, high = (part.item() for part in quantizer.qparams(backend_for(state)))
    if scale == 0:
        lowered.float_sites[name] = "it has seen only zeros, so it passes values on unchanged"
        override(quantizer, "transform", lambda x: x)
    elif low % 1:  # Two levels, -B and +B.
        signs = emitter.activation(AffineParams(scale / 2, -1, 1))
        override(
            quantizer, "transform", lambda x: signs((x >= 0).astype("float32") * scale - scale / 2)
        )
    else:
        half_up = quantizer.grid.rounding == "half_up"
        grid = AffineParams(scale, int(low), int(high), half_up)
        offsets = lowered.offsets.get(quantizer)
        rounded = _with_offsets(grid, *offsets, emitter) if offsets else emitter.activation(grid)
        override(quantizer, "transform", rounded)


def _with_offsets(
    grid: AffineParams, axis: int, offsets: np.ndarray, emitter: PlainEmitter
) -> Callable[[Tensor], Tensor]:
    """Each channel's few levels are a part of one wider grid, which still fits a byte."""
    lows, highs = offsets + grid.low, offsets + grid.high
    rounded = emitter.activation(
        replace(grid, low=int(lows.min(initial=0)), high=int(highs.max(initial=0)))
    )

    def clipped(x: Tensor) -> Tensor:
        low, high = (along(end * np.float32(grid.scale), x, axis) for end in (lows, highs))
        # The first rounding changes nothing, but lets the layer in front run on integers.
        return rounded(paddle.minimum(paddle.maximum(rounded(x), low), high))

    return clipped


def _lower_site(site: Site, emitter: PlainEmitter, lowered: Lowered) -> None:
    quantizer = site.quantizer
    if not isinstance(quantizer, Quantizer):
        grid = _declared_grid(site)
        if grid is None:
            reason = f"{type(quantizer).__name__} gives no integer_grid, so it ships as its own ops"
            lowered.float_sites[str(site.info)] = reason
        else:
            replace_forward(quantizer, emitter.activation(grid))

    lowered.gains.lower(site)
    if site.info.role == "gate":
        override(site, "on_table_grid", emitter.activation(AffineParams(*SIGMOID_GRID)))
    if site.repairs.offsets is not None:
        override(site, "channel_shift", lambda x: None)
        lowered.offsets[quantizer] = site.gain_axis, as_array(site.repairs.offsets)
    probe = _prober(site, lowered)
    site.register_forward_post_hook(lambda site, args, y: probe(y))


def _lower_block_input(site: Site, emitter: Any, lowered: Lowered) -> None:
    """The file has the values only as they are before rounding, so those are probed."""
    probe, mark = _prober(site, lowered), emitter.block_input()
    override(site.quantizer, "transform", lambda x: mark(probe(x)))
    if isinstance(site.preprocess, PACT):
        override(site.preprocess, "transform", _constant_clip(site.preprocess))


def _prober(site: Site, lowered: Lowered) -> Callable[[Tensor], Tensor]:
    runs = itertools.count()

    def probe(y: Tensor) -> Tensor:
        if not is_tracing():
            return y
        marker = Marker()
        key = site, next(runs)
        lowered.probes[key] = marker.key, marker(y)
        return lowered.probes[key][1]

    return probe


def _declared_grid(site: Site) -> AffineParams | None:
    quantizer = site.quantizer
    declared = quantizer.integer_grid(None) if hasattr(quantizer, "integer_grid") else None
    if declared is None:
        return None
    try:
        scale, zero_point, low, high = (np.array(part).item() for part in declared)
        is_whole = all(part == int(part) for part in (zero_point, low, high))
        is_valid = is_whole and 0 < scale < math.inf and low <= zero_point <= high < low + 2**16
    except (TypeError, ValueError, OverflowError):
        is_valid = False
    if not is_valid:
        raise ValueError(
            f"{type(quantizer).__name__}.integer_grid on {site.info} must return None or four "
            "numbers (scale, zero_point, low, high): a positive scale, and integers with "
            f"low <= zero_point <= high that span at most 16 bits. It returned {declared!r}."
        )
    return AffineParams(scale, int(low - zero_point), int(high - zero_point))


def _is_for_blocks(site: Site, emitter: PlainEmitter) -> bool:
    return emitter.has_block_kernel and block_size(site) is not None


def _weight_maker(
    name: str,
    site: Site,
    shipped: ExportedWeight,
    like: Tensor,
    emitter: PlainEmitter,
    lowered: Lowered,
) -> Callable[[], Tensor]:
    dtype, layout = like.dtype, shipped.layout
    if _is_for_blocks(site, emitter) and layout and isinstance(shipped.weight, IntegerWeight):
        blocks = emitter.block_weight(name, shipped.weight, layout)  # type: ignore[attr-defined]
        return lambda: blocks().astype(dtype)
    if isinstance(shipped.weight, IntegerWeight):
        stored = emitter.weight(name, shipped.weight)
    else:
        kind = type(getattr(site.quantizer, "grid", site.quantizer)).__name__
        lowered.float_sites[str(site.info)] = f"{kind} gives no integer_grid, so it ships as floats"
        stored = emitter.floats(shipped.weight)
    factor = None if shipped.factor is None else emitter.floats(shipped.factor.astype(np.float32))

    def make() -> Tensor:
        weight = stored() if layout is None else layout.restore(stored())
        return (weight if factor is None else weight * factor()).astype(dtype)

    return make


def _lower_own_weight(
    name: str, site: Site, weight: Tensor, emitter: PlainEmitter, lowered: Lowered
) -> Callable[[], Tensor]:
    shipped = ship_weight(site, Weights(*site.prepare_and_quantize(weight), None))
    return _weight_maker(name, site, shipped, weight, emitter, lowered)


def _lower_wrapper(
    name: str, layer: WeightedWrapper, emitter: PlainEmitter, lowered: Lowered
) -> None:
    if isinstance(layer, MergedConv2D):
        set_own(layer, _replaces_branches=layer._pass.holds)
    site = layer.weight_site
    if site is not None and site.repairs.is_float:
        return
    for key, hook in list(layer._forward_pre_hooks.items()):
        is_baked = isinstance(hook, (WeightNorm, SpectralNorm))
        if is_baked and f"{hook.name}_site" in layer._sub_layers:
            del layer._forward_pre_hooks[key]
    if isinstance(layer, CellWrapper):
        makers = {
            key: _lower_own_weight(name, each, getattr(layer, key), emitter, lowered)
            for key, each in layer._weight_sites().items()
        }
        override(layer, "_quantized_weights", lambda: {k: make() for k, make in makers.items()})
    elif site is not None and isinstance(layer, QuantizedEmbedding):
        override(layer, "_table", _lower_own_weight(name, site, layer.weight, emitter, lowered))
    elif site is not None:
        _lower_product(name, layer, site, emitter, lowered)


def _lower_product(
    name: str, layer: WeightedWrapper, site: Site, emitter: PlainEmitter, lowered: Lowered
) -> None:
    ports, chains, gains, kernels = ports_of(layer), lowered.chains, lowered.gains, {}
    every_call = [*ports.calls, ports.stray] if len(ports.calls) > 1 else ports.calls
    is_alike, behind = not any(call.affines for call in ports.calls), gains.taken_in_by(layer)
    taken_in = None if behind is None else paddle.to_tensor(behind, place=layer.weight.place)
    for calls in [every_call] if is_alike else [[call] for call in every_call]:
        ports.current = calls[0]
        operands = KernelMath(layer).operands(site)
        kernel_input = chains.kernel_input(layer, emitter, gains)
        unfolded = {}
        if layer._fold is not None or layer._affines.after is not None:
            unfolded = {key: emitter.floats(as_array(x)) for key, x in operands.substitutes.items()}
            unfolded["weight"] = lowered.unfolded_weight(site, unfolded["weight"])
        shipped = ship(layer, site, operands.weights, calls, taken_in)
        weight = _weight_maker(name, site, shipped, layer.weight, emitter, lowered)
        integers: Any = shipped.weight
        for call, bias in zip(calls, shipped.biases):
            folded = {"weight": weight}
            if bias is not None:
                is_direct = shipped.is_direct
                folded["bias"] = (
                    emitter.bias(bias, integers) if is_direct else emitter.floats(bias.values)
                )
            kernels[id(call)] = _Kernel(kernel_input, folded, unfolded)
    dtype, fold = layer.weight.dtype, layer._fold
    if fold is not None:
        _lower_folded_norm(fold, chains)

    def run(args: Any, kwargs: Any, operands: _Operands) -> Any:
        values = {key: make().astype(dtype) for key, make in operands.items()}
        return layer._float_forward(values, args, kwargs)

    def compute(args: Any, kwargs: Any) -> Any:
        kernel, affines, inputs = kernels[id(ports.current)], layer._affines, (args, kwargs)
        if affines.before is not None or KernelMath(layer).equalised_source() is not None:
            inputs = (kernel.input(first_argument(args, kwargs)),), {}
        y = run(*inputs, kernel.folded)
        y = (
            y
            if behind is None
            else gains.unscaled(behind, layer._channels(layer, "output", ())[0], y)
        )
        if not kernel.unfolded:
            return y
        # The last folded op answers with the folded result. Unless something else reads the
        # unfolded one, its ops are dead and are left out of the file.
        unfolded = run(args, kwargs, kernel.unfolded)
        if affines.after is not None:
            chains.begin(affines.after, unfolded, y)
        elif fold is not None:
            fold.handover = FoldedOutput(unfolded, y)
        return unfolded

    override(layer, "_compute", compute)


_Operands = dict[str, Callable[[], Tensor]]


class _Kernel(NamedTuple):
    """What one call of a layer traces."""

    input: Callable[[Tensor], Tensor]
    folded: _Operands
    unfolded: _Operands


def _lower_folded_norm(fold: Fold, chains: Chains) -> None:
    norm, own_forward = fold.norm, fold.norm.forward

    def forward(*args: Any, **kwargs: Any) -> Tensor:
        x = first_argument(args, kwargs)
        if handover := fold.take(x):
            return norm._activate(handover.other_output)
        y = own_forward(*args, **kwargs)
        chains.pass_through(x, y)
        return y

    replace_forward(norm, forward)
