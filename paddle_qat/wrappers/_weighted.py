"""Wrappers for the layers that have a weight."""

from __future__ import annotations

import copy
from typing import Any, ClassVar, NamedTuple

import paddle
from paddle import Tensor, nn

from .._checks import check_keywords
from .._compiling import entry_point
from .._kernels import Array, Backend, backend_for, plain
from .._plugin import Role, SiteInfo
from .._recipes import paddle_recipe
from .._settings import SETTING_NAMES, LayerSpec, Settings
from ..quantizers import Quantizer
from ._base import Wrapper, has_own_forward
from ._batch_norm import Fold, Handover
from ._ports import Ports
from ._site import Site, SiteBuilder

# Beyond this many steps, float32 cannot tell a rounded bias from the bias.
_LARGEST_ROUNDED_BIAS = 2.0**23


def _is_integer(quantizer: nn.Layer) -> bool:
    return isinstance(quantizer, Quantizer) and not quantizer.grid.half_steps


class Weights(NamedTuple):
    prepared: Tensor
    """After the preprocess."""
    quantized: Tensor
    factor: Tensor | None
    """The fold's, if the weight was multiplied by it between the two."""

    @property
    def unrounded(self) -> Tensor:
        return self.prepared if self.factor is None else self.prepared * self.factor

    @property
    def unfolded(self) -> Tensor:
        """What the layer computes with, so that its BatchNorm completes the fold."""
        if self.factor is None:
            return self.quantized
        # Where gamma is 0 the output is beta whatever the weight, but gamma needs a gradient.
        is_zero = self.factor == 0
        divided = self.quantized / plain.where(is_zero, 1.0, self.factor)
        return divided + self.prepared * is_zero.astype(self.factor.dtype)


class WeightedWrapper(Wrapper):
    """Quantizes the input and the weight, and runs the layer's own ``forward`` on them."""

    _stock: ClassVar[Any]
    _weight_axis: ClassVar[int]
    """The axis of the weight that runs over the output channels (of one group)."""

    weight_site: Site | None
    _ports: Ports
    _fold: Fold | None = None
    _rounds_bias = False

    def __init__(
        self,
        layer: nn.Layer,
        weight_bits: int | None = 8,
        activation_bits: int | None = 8,
        moving_rate: float = 0.9,
        weight_quantize_type: str = "abs_max",
        activation_quantize_type: str = "abs_max",
        weight_pre_layer: LayerSpec = None,
        act_pre_layer: LayerSpec = None,
        weight_quant_layer: LayerSpec = None,
        act_quant_layer: LayerSpec = None,
        **settings: LayerSpec,
    ) -> None:
        """A quantized twin of ``layer``, which shares its parameters and stays float itself.

        The arguments are those of Paddle's wrapper of the same name. The four layer settings may
        also be spelled as in ``paddle_qat.quantize``.
        """
        cls = type(self)
        if not isinstance(layer, cls._stock) or isinstance(layer, Wrapper):
            raise TypeError(
                f"{cls.__name__} wraps a float paddle.nn.{cls._stock.__name__}, "
                f"got {type(layer).__name__}."
            )
        check_keywords(cls.__name__, settings, SETTING_NAMES)
        recipe = paddle_recipe(weight_quantize_type, activation_quantize_type, moving_rate)
        layers: dict[str, Any] = {
            "weight_preprocess_layer": weight_pre_layer,
            "act_preprocess_layer": act_pre_layer,
            "weight_quantize_layer": weight_quant_layer,
            "act_quantize_layer": act_quant_layer,
        }
        chosen = Settings(
            weight_bits=weight_bits, activation_bits=activation_bits, **(layers | settings)
        )
        for name, value in vars(layer).items():
            is_own = isinstance(value, dict | set) and name != "_parameters"
            self.__dict__[name] = copy.copy(value) if is_own else value
        cls._adopt(self, type(layer))

        name, builder = layer.full_name(), SiteBuilder(recipe.weight, recipe.activation)
        self._ports, self.weight_site = Ports(self, name), None
        if chosen.weight_bits is not None:
            info = cls._site_info(layer, name, "weight", chosen.weight_bits)
            self.weight_site = builder.build(info, chosen, layer.weight, layer.training)
        if chosen.activation_bits is not None:
            info = cls._site_info(layer, name, "input", chosen.activation_bits)
            self.input_site = builder.build(info, chosen, layer.weight, layer.training)
            self._ports.current.inputs.append(((0,), self.input_site))
            self._ports.current.source = self.input_site

    @classmethod
    def _site_info(cls, layer: nn.Layer, name: str, role: Role, bits: int) -> SiteInfo:
        shape = tuple(layer.weight.shape)
        if role == "weight":
            axis, channels = cls._weight_axis, shape[cls._weight_axis]
        elif cls._stock is nn.Linear:
            axis, channels = -1, shape[role == "output"]
        else:
            axis = layer._channel_dim
            channels = layer._in_channels if role == "input" else layer._out_channels
        return SiteInfo(
            layer=name,
            role=role,
            bits=bits,
            weight_shape=shape,
            channel_axis=axis,
            channels=channels,
        )

    def _is_stock(self) -> bool:
        return not has_own_forward(self, self._stock)

    def _commutes_with_fold(self) -> bool:
        """Whether ``Q(c * W) == c * Q(W)`` for any factor ``c`` of each output channel."""
        quantizer = self.weight_site.quantizer if self.weight_site else None
        shares_scales = self._stock is nn.Conv2DTranspose and self._groups > 1
        if not isinstance(quantizer, Quantizer) or shares_scales:
            return False
        first, last = quantizer.grid.signed_limits
        is_mirrored = quantizer.grid.symmetric and first == -last
        return is_mirrored and quantizer.range.axis == self._weight_axis

    @entry_point
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        ports = self._ports
        args, kwargs = ports.enter(self, args, kwargs)
        return ports.leave(self, args, self._compute(args, kwargs))

    def _compute(self, args: Any, kwargs: Any) -> Any:
        site, fold = self.weight_site, self._fold
        if site is None or not site.enabled:
            return self._float_forward({}, args, kwargs)
        weights = self._weights(site)
        operands = {"weight": weights.unfolded}
        rounded = None if self.training else self._rounded_bias(weights)
        change = None if rounded is None else (rounded - self._folded_bias()).detach()
        if fold is None:
            if change is not None:
                operands["bias"] = self.bias + change.astype(self.bias.dtype)
            return self._float_forward(operands, args, kwargs)
        y, float_y = self._float_forward(operands, args, kwargs), None
        if not fold.commutes and fold.norm._takes_float_statistics():
            float_y = self._float_forward({"weight": weights.prepared}, args, kwargs)
        if float_y is not None or change is not None:
            fold.handover = Handover(y, float_y, change)
        return y

    def _weights(self, site: Site) -> Weights:
        fold, factor = self._fold, None
        if fold is not None and not fold.commutes:
            factor = self._spread(fold.factor()).astype(self.weight.dtype)
        return Weights(*site.prepare_and_quantize(self.weight, factor), factor)

    def _spread(self, per_channel: Tensor) -> Tensor:
        """One value for each output channel, shaped to multiply the weight."""
        return plain.along(per_channel, self.weight, self._weight_axis)

    def _folded_bias(self) -> Tensor | None:
        if self._fold is not None:
            return self._fold.bias(self.bias)
        return None if self.bias is None else self.bias.astype("float32")

    def _input_scale(self, ops: Backend) -> Array | None:
        """The step of the input, if it is one constant."""
        source = self._ports.current.source
        quantizer = None if source is None else source.quantizer
        if quantizer is None or not _is_integer(quantizer) or quantizer.collector:
            return None
        is_constant = not (quantizer.per_channel or quantizer.range.dynamic)
        return quantizer.lattice(ops).scale if is_constant else None

    def _rounded_bias(self, weights: Weights) -> Tensor | None:
        """The folded bias as an integer kernel has it: a multiple of the two scales' product."""
        if not (self._rounds_bias and self._is_stock() and self.weight_site):
            return None
        quantizer, fold = self.weight_site.quantizer, self._fold
        if not _is_integer(quantizer) or quantizer.range.axis not in (None, self._weight_axis):
            return None
        ops = backend_for(weights.prepared)
        exact, input_scale = self._folded_bias(), self._input_scale(ops)
        if exact is None or input_scale is None:
            return None
        step = ops.as_tensor(quantizer.lattice(ops, weights.unrounded).scale * input_scale)
        if self._stock is nn.Conv2DTranspose and step.shape[0] > 1:
            step = step.tile([self._groups])
        if fold is not None and fold.commutes:
            step = step * fold.factor().abs()
        steps = exact / step
        return paddle.where(steps.abs() < _LARGEST_ROUNDED_BIAS, steps.round() * step, exact)


class QuantizedLinear(WeightedWrapper, nn.Linear):
    """``nn.Linear`` on a quantized input and weight."""

    _stock = _float_class = nn.Linear
    _weight_axis = 1


class QuantizedConv2D(WeightedWrapper, nn.Conv2D):
    """``nn.Conv2D`` on a quantized input and weight."""

    _stock = _float_class = nn.Conv2D
    _weight_axis = 0


class QuantizedConv2DTranspose(WeightedWrapper, nn.Conv2DTranspose):
    """``nn.Conv2DTranspose`` on a quantized input and weight."""

    _stock = _float_class = nn.Conv2DTranspose
    _weight_axis = 1

    def _spread(self, per_channel: Tensor) -> Tensor:
        if self._groups == 1:
            return super()._spread(per_channel)
        # The weight is [in_channels, out_channels / groups, ...], its rows ordered by group.
        rows = per_channel.reshape([self._groups, 1, -1])
        rows = rows.tile([1, self._in_channels // self._groups, 1])
        return rows.reshape([self._in_channels, -1, 1, 1])


WEIGHTED_WRAPPERS: tuple[type[WeightedWrapper], ...] = (
    QuantizedConv2D,
    QuantizedConv2DTranspose,
    QuantizedLinear,
)


def wrapper_for(layer: nn.Layer) -> type[WeightedWrapper] | None:
    return next((cls for cls in WEIGHTED_WRAPPERS if isinstance(layer, cls._stock)), None)
