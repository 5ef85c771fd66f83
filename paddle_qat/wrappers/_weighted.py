"""Wrappers for the layers that have a weight."""

from __future__ import annotations

import copy
from typing import Any, ClassVar

import paddle
from paddle import Tensor, nn

from .._checks import check_keywords
from .._kernels import backend_for, plain
from .._plugin import Role, SiteInfo
from .._recipes import paddle_recipe
from .._settings import SETTING_NAMES, LayerSpec, Settings
from ..quantizers import Quantizer
from ._base import Wrapper, has_own_forward
from ._batch_norm import Fold
from ._ports import Ports
from ._site import Site, SiteBuilder

# Beyond this many steps, float32 cannot tell a rounded bias from the bias.
_LARGEST_ROUNDED_BIAS = 2.0**23


def is_integer(quantizer: nn.Layer) -> bool:
    return isinstance(quantizer, Quantizer) and not quantizer.grid.half_steps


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
            self._ports.current.inputs[0,] = self._ports.current.source = self.input_site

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

    @paddle.jit.not_to_static
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        ports = self._ports
        args, kwargs = ports.enter(self, args, kwargs)
        return ports.leave(self, args, self._compute(args, kwargs))

    def _compute(self, args: Any, kwargs: Any) -> Any:
        site, fold = self.weight_site, self._fold
        if site is None or not site.enabled:
            return self._float_forward({}, args, kwargs)
        if fold is None or fold.commutes:
            seen, weight = site.prepare_and_quantize(self.weight)
            return self._float_forward({"weight": weight} | self._bias(seen), args, kwargs)

        factor = self._spread(fold.factor()).astype(self.weight.dtype)
        prepared, folded = site.prepare_and_quantize(self.weight, factor)
        # Where gamma is 0 the output is beta whatever the weight, but gamma needs its gradient.
        is_zero = factor == 0
        weight = folded / plain.where(is_zero, 1.0, factor) + prepared * is_zero.astype(
            factor.dtype
        )
        y = self._float_forward({"weight": weight} | self._bias(prepared * factor), args, kwargs)
        if fold.norm._takes_float_statistics():
            fold.handed_over = y, self._float_forward({"weight": prepared}, args, kwargs)
        return y

    def _spread(self, per_channel: Tensor) -> Tensor:
        """One value for each output channel, shaped to multiply the weight."""
        return plain.along(per_channel, self.weight, self._weight_axis)

    def _bias_source(self) -> Site | None:
        """The site that sets the input's scale, if the bias is to be an int32 multiple of it."""
        source, site = self._ports.current.source, self.weight_site
        if not (self._rounds_bias and self._is_stock()) or source is None or site is None:
            return None
        quantizer = source.quantizer
        if not (is_integer(quantizer) and is_integer(site.quantizer)) or quantizer.collector:
            return None
        if quantizer.per_channel or quantizer.range.dynamic:
            return None
        return source if site.quantizer.range.axis in (None, self._weight_axis) else None

    def _bias(self, seen: Tensor) -> dict[str, Tensor]:
        """In evaluation, a bias that gives what the shipped int32 one does.

        ``seen`` is the weight as its quantizer got it.
        """
        fold, bias = self._fold, self.bias
        if self.training or (bias is None and fold is None):
            return {}
        source = self._bias_source()
        if source is None or self.weight_site is None:
            return {}
        ops = backend_for(seen)
        step = self.weight_site.quantizer.lattice(ops, seen).scale
        step = paddle.assign(step * source.quantizer.lattice(ops).scale)
        if self._stock is nn.Conv2DTranspose and step.shape[0] > 1:
            step = step.tile([self._groups])
        if fold is None:
            factor, exact = None, bias.astype("float32")
        else:
            factor = fold.factor()
            exact = fold.bias(bias, factor)
            step = step * factor.abs() if fold.commutes else step
        steps = exact / step
        change = plain.where(steps.abs() < _LARGEST_ROUNDED_BIAS, steps.round() * step - exact, 0.0)
        if factor is not None:
            change = plain.where(factor == 0, 0.0, change / factor)
        change = change.detach().astype(self.weight.dtype)
        return {"bias": change if bias is None else bias + change}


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
