"""The weight and bias that a layer's integer kernel gets, with all that is folded into them."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import paddle
from paddle import Tensor, nn

from .._kernels import Array, Backend, QParams, backend_for, plain
from .._paddle.precision import exact
from .._plugin import Plugin
from .._runtime.affine import round_bias
from .._runtime.site import Site, folded
from ..quantizers import Quantizer


def _is_integer(quantizer: nn.Layer) -> bool:
    return (
        isinstance(quantizer, Quantizer) and quantizer.is_affine and not quantizer.grid.half_steps
    )


class Weights(NamedTuple):
    prepared: Tensor
    """After the preprocess."""
    quantized: Tensor
    factor: Tensor | None
    """What the weight was multiplied by between the two, if anything."""

    @property
    def unrounded(self) -> Tensor:
        return folded(self.prepared, self.factor)

    @property
    def unfolded(self) -> Tensor:
        """What the layer computes with, so that its BatchNorm completes the fold."""
        if self.factor is None:
            return self.quantized
        # Where gamma is 0 the output is beta whatever the weight, but gamma needs a gradient.
        is_zero = self.factor == 0
        divided = self.quantized / plain.where(is_zero, 1.0, self.factor)
        whole = divided + folded(self.prepared, is_zero.astype(self.factor.dtype))
        return whole.astype(self.prepared.dtype)


class Operands(NamedTuple):
    """All that a call works out before it reads its input."""

    weights: Weights
    substitutes: dict[str, Tensor]
    """The weight to compute with and, if it is not the layer's own, the bias."""
    input_shift: Tensor | None
    """The padding is a level of the input's grid, which misses zero by this much."""
    input_grid: QParams | None
    """What the input is clipped to, once it is without that shift."""
    bias_rounding: Tensor | None
    """What rounding adds to the folded bias."""
    chain_bias: tuple[Tensor, Tensor, int] | None
    """For the chain behind the layer, which rounds the bias itself."""


class KernelMath:
    """For the current call of a ``WeightedWrapper``."""

    def __init__(self, layer: Any) -> None:
        self._layer = layer

    @exact
    def operands(self, site: Site) -> Operands:
        layer = self._layer
        weights, affines = self.weights(site), layer._affines
        weight, additions = weights.unfolded, []
        shift = grid = bias_rounding = chain_bias = None
        bias = self.folded_bias(weights) if layer._rounds_bias and not layer.training else None
        step = None if bias is None else self.bias_step(weights)
        if step is not None and affines.after is not None:
            chain_bias = bias, step, layer._channels(layer, "output", ())[0]
        elif step is not None:
            bias_rounding = plain.detached(round_bias(bias, step) - bias)
            additions += [bias_rounding] if layer._fold is None else []
        if affines.moves_zero_point:
            shift, grid = self.shift_in_bias(), self.moved_grid()
            additions.append(self.response(weight, shift))
        if self.corrects_bias():
            additions.append(self.bias_correction(weights))
        substitutes = {"weight": weight}
        for addition in additions:
            bias, addition = substitutes.get("bias", layer.bias), addition.astype(weight.dtype)
            substitutes["bias"] = addition if bias is None else bias + addition
        return Operands(weights, substitutes, shift, grid, bias_rounding, chain_bias)

    def weights(self, site: Site) -> Weights:
        layer = self._layer
        factor = self.weight_factor()
        return Weights(*site.prepare_and_quantize(layer.weight, factor), factor)

    def fused_weight(self, site: Site, source: Site | None) -> Tensor | None:
        """``weights(site).unfolded`` in a few loops, where only gains are folded into it."""
        layer, call = self._layer, self._layer._ports.current
        weight, gains = layer.weight, source and source.repairs.on_host
        if not gains:
            return site.fused_weight(weight, None, None)
        quantizer = site._sub_layers["quantizer"]
        is_per_output = (
            isinstance(quantizer, Quantizer) and quantizer.range.axis == layer._weight_axis
        )
        if not is_per_output or math.prod(weight.shape[1:]) == 1:
            return None
        if call.factors is None or call.factors[0] is not gains:
            groups = weight.shape[0] if layer._weight_axis else layer._groups
            inverses = gains.gains.reshape(groups, -1).repeat(math.prod(weight.shape[2:]), axis=1)
            call.factors = gains, 1 / inverses, inverses
        return site.fused_weight(weight, *call.factors[1:])

    def weight_factor(self) -> Tensor | None:
        """What the weight is multiplied by before it is quantized."""
        layer, factor = self._layer, None
        if isinstance(layer, nn.Linear) and layer._is_aqt_mode():
            return self._input_steps()
        if layer._fold is not None and not layer._fold.commutes:
            factor = layer._spread(layer._fold.factor())
        if (gain := self.input_gains()) is not None:
            gain = layer._spread_over_inputs(gain)
            factor = gain if factor is None else factor * gain
        if factor is None:
            return None
        # A custom quantizer may have parameters in the weight's dtype.
        is_ours = layer.weight_site is not None and isinstance(layer.weight_site.quantizer, Plugin)
        is_half = layer.weight.dtype in (paddle.float16, paddle.bfloat16)
        return factor if is_ours and is_half else factor.astype(layer.weight.dtype)

    def equalised_source(self) -> Site | None:
        layer = self._layer
        source = layer._ports.current.source
        if source is None or source.repairs.gains is None or source.repairs.is_float:
            return None
        return source

    def input_gains(self) -> Tensor | None:
        """What each channel of the kernel's integers is multiplied by on its way to the layer."""
        layer = self._layer
        before, source = layer._affines.before, self.equalised_source()
        gain = before.affine().gain if before is not None and before.scales_channels else None
        return gain if source is None else (1 if gain is None else gain) / source.gains()

    def corrects_bias(self) -> bool:
        layer = self._layer
        mean = layer._sub_layers.get("input_mean_site")
        return mean is not None and mean.is_known()

    @exact
    def bias_correction(self, weights: Weights) -> Tensor:
        layer = self._layer
        site, weight = layer._sub_layers["weight_site"], weights.prepared
        if (held := site.held_correction()) is not None:
            return held
        weight = layer.weight if site.repairs.is_compensated else weight
        return layer.input_mean_site.correction(weight, weights.unfolded)

    @exact
    def response(self, weight: Tensor, level: Tensor) -> Tensor:
        """What each output gets from an input that is ``level`` everywhere."""
        layer = self._layer
        level = level if level.shape[0] == 1 else layer._spread_over_inputs(level)
        axes = [axis for axis in range(weight.ndim) if axis != layer._weight_axis]
        return (weight.astype("float32") * level).sum(axes)

    def zero_point_move(self) -> Tensor | None:
        """The whole steps of the input's grid that come nearest to the shift in front."""
        layer = self._layer
        before, source = layer._affines.before, layer._ports.current.source
        if before is None or source is None or not source.is_on or source.quantizer.collector:
            return None
        ops = backend_for(layer.weight)
        scale, low, high = map(ops.as_tensor, source.quantizer.qparams(ops))
        steps = -before.root() / plain.where(scale > 0, scale, 1.0)
        if self.equalised_source() is not None:
            return (steps * source.gains()).round()
        return paddle.minimum(paddle.maximum(steps.round(), -high), -low)

    @exact
    def shift_in_bias(self) -> Tensor:
        """The part of the shift in front that the kernel has in its bias."""
        layer = self._layer
        affines, source = layer._affines, layer._ports.current.source
        assert affines.before is not None
        gain, shift = affines.before.affine()
        if not affines.moves_zero_point:
            return shift
        steps = self.zero_point_move()
        is_active = source is not None and steps is not None and source.is_past_delay()
        if is_active is False:
            return paddle.zeros_like(shift)
        ops = backend_for(layer.weight)
        scale = ops.as_tensor(self.input_scale(ops))
        moved = gain * scale * steps
        moved = moved if self.equalised_source() is None else moved / source.gains()
        residue = (shift - moved) * (scale > 0).astype("float32")
        return residue if is_active is True else residue * is_active.astype("float32")

    @exact
    def moved_grid(self) -> QParams | None:
        """With gains, each channel moves by its own number of steps, within the same limits."""
        layer, source = self._layer, self.equalised_source()
        if source is None or not source.is_on or source.quantizer.collector:
            return None
        ops, gain = backend_for(layer.weight), layer._affines.before.affine().gain
        scale, low, high = map(ops.as_tensor, source.quantizer.qparams(ops))
        is_active, ones = source.is_past_delay(), paddle.ones_like(source.gains())
        is_active = float(is_active) if isinstance(is_active, bool) else is_active.astype("float32")
        grid = [
            scale * gain.abs() * is_active / source.gains(),
            paddle.where(gain > 0, low, -high) * ones,
            paddle.where(gain > 0, high, -low) * ones,
        ]
        return QParams(*(ops.read(plain.detached(part)) for part in grid))

    def scalar_gain(self) -> Tensor | None:
        """A scale in front that the weights are not multiplied by until they are shipped."""
        layer = self._layer
        before = layer._affines.before
        return None if before is None or before.scales_channels else before.affine().gain

    def folded_bias(self, weights: Weights) -> Tensor | None:
        """The kernel's bias, but for a chain behind the layer."""
        layer = self._layer
        bias, affines = None if layer.bias is None else layer.bias.astype("float32"), layer._affines
        if affines.before is not None:
            response = self.response(weights.unfolded, self.shift_in_bias())
            bias = response if bias is None else bias + response
        if self.corrects_bias():
            correction = self.bias_correction(weights)
            bias = correction if bias is None else bias + correction
        if layer._fold is not None:
            return layer._fold.bias(bias)
        if bias is None and affines.after is not None:
            return paddle.zeros([layer._channels(layer, "output", ())[1]], "float32")
        return bias

    def input_scale(self, ops: Backend) -> Array | None:
        """The step of the input, if it is one constant."""
        layer = self._layer
        source = layer._ports.current.source
        quantizer = None if source is None or source.repairs.is_float else source.quantizer
        if quantizer is None or not _is_integer(quantizer) or quantizer.collector:
            return None
        is_constant = not (quantizer.per_channel or quantizer.range.dynamic)
        return quantizer.qparams(ops).scale if is_constant else None

    def bias_step(self, weights: Weights) -> Tensor | None:
        """An integer kernel's bias is a multiple of this: the product of the two scales."""
        layer = self._layer
        if (
            not (layer._rounds_bias and layer._is_stock() and layer.weight_site)
            or layer._is_aqt_mode()
        ):
            return None
        quantizer, fold = layer.weight_site.quantizer, layer._fold
        if not _is_integer(quantizer) or quantizer.range.axis not in (None, layer._weight_axis):
            return None
        ops = backend_for(weights.prepared)
        input_scale = self.input_scale(ops)
        if input_scale is None:
            return None
        step = ops.as_tensor(quantizer.qparams(ops, weights.unrounded).scale * input_scale)
        if layer._shares_scales and step.shape[0] > 1:
            step = step.tile([layer._groups])
        if fold is not None and fold.commutes:
            step = step * fold.factor().abs()
        gain = self.scalar_gain()
        return step if gain is None else step * gain.abs()

    def commutes_with_fold(self) -> bool:
        """Whether the weight is quantized before the fold, as it can be if Q(c*W) is c*Q(W)."""
        layer = self._layer
        quantizer = layer.weight_site.quantizer if layer.weight_site else None
        if getattr(quantizer, "ignores_magnitude", False) or layer._is_aqt_mode():
            return True
        if not (isinstance(quantizer, Quantizer) and quantizer.is_affine) or layer._shares_scales:
            return False
        first, last = quantizer.grid.signed_limits
        is_mirrored = quantizer.grid.symmetric and first == -last
        return is_mirrored and quantizer.range.axis == layer._weight_axis

    def _input_steps(self) -> Tensor | None:
        """AQT's mode folds the scales of the input's channels into the weight."""
        layer = self._layer
        source = layer._ports.current.source
        quantizer = source and source.quantizer
        # A scale for the tensor, or for each example, comes out of the product as it is.
        if not isinstance(quantizer, Quantizer) or not quantizer.per_channel:
            return None
        if quantizer.range.dynamic or quantizer.range.channels != layer.weight.shape[0]:
            return None
        return quantizer.step().reshape([-1, 1]).astype(layer.weight.dtype)
