"""What all wrappers of layers with a weight do."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import paddle
from paddle import Tensor, nn

from .._checks import check_keywords
from .._compiling import entry_point
from .._kernels import Array, Backend, backend_for, plain, release
from .._plugin import Plugin, Role, SiteInfo
from .._recipes import paddle_recipe
from .._recompute import is_recomputing
from .._settings import SETTING_NAMES, LayerSpec, Settings
from .._structure import Path
from ..quantizers import Quantizer
from ._base import Wrapper, has_own_forward
from ._batch_norm import Fold, Handover
from ._ports import Ports
from ._site import Site, SiteBuilder, site_key

# Beyond this many steps, float32 cannot tell a rounded bias from the bias.
_LARGEST_ROUNDED_BIAS = 2.0**23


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

    _in_dataflow: ClassVar[bool] = True
    """Whether it is one product, whose input and output a trace can place and fold."""
    _shares_scales = False
    """Whether an index of the weight's channel axis serves several output channels."""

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
            is_own = isinstance(value, (dict, set)) and name != "_parameters"
            self.__dict__[name] = copy.copy(value) if is_own else value
        cls._adopt(self, type(layer))

        name, builder = layer.full_name(), SiteBuilder(recipe.weight, recipe.activation)
        self._ports, self.weight_site = Ports(self, name), None
        like = next(iter(layer.parameters()))

        def add_site(key: str, role: Role, bits: int, path: Path) -> Site:
            site = builder.build(
                cls._site_info(layer, name, role, bits, path), chosen, like, layer.training
            )
            setattr(self, key, site)
            return site

        if chosen.weight_bits is not None:
            for weight in cls._weight_names(layer):
                add_site(f"{weight}_site", "weight", chosen.weight_bits, (weight,))
        if chosen.activation_bits is not None:
            for path in cls._input_paths(layer):
                self._bind_input(
                    path, add_site(site_key("input", path), "input", chosen.activation_bits, path)
                )

    @classmethod
    def _weight_names(cls, layer: nn.Layer) -> tuple[str, ...]:
        return ("weight",)

    @classmethod
    def _input_paths(cls, layer: nn.Layer) -> tuple[Path, ...]:
        """Where, in the arguments of ``forward``, the tensors are that the weights multiply."""
        return ((0,),)

    @classmethod
    def _channels(cls, layer: nn.Layer, role: Role, path: Path) -> tuple[int, int]:
        """The channel axis of an input or of the output, and its size."""
        return -1, layer.weight.shape[role == "output"]

    @classmethod
    def _site_info(cls, layer: nn.Layer, name: str, role: Role, bits: int, path: Path) -> SiteInfo:
        weights = [str(path[0])] if role == "weight" else cls._weight_names(layer)
        shape = tuple(getattr(layer, weights[0]).shape) if weights else None
        if role == "weight" and shape is not None:
            axis, channels = cls._weight_axis, shape[cls._weight_axis]
        else:
            axis, channels = cls._channels(layer, role, path)
        return SiteInfo(
            layer=name,
            role=role,
            bits=bits,
            weight_shape=shape,
            channel_axis=axis,
            channels=channels,
            of_table=isinstance(layer, nn.Embedding),
        )

    def _bind_input(self, path: Path, site: Site) -> None:
        call = self._ports.current
        call.inputs.append((path, site))
        call.source = call.source or site

    def _is_stock(self) -> bool:
        return not has_own_forward(self, self._stock)

    def _commutes_with_fold(self) -> bool:
        """Whether the weight is quantized before the fold, as it can be if Q(c*W) is c*Q(W)."""
        quantizer = self.weight_site.quantizer if self.weight_site else None
        if getattr(quantizer, "ignores_magnitude", False) or self._is_aqt_mode():
            return True
        if not (isinstance(quantizer, Quantizer) and quantizer.is_affine) or self._shares_scales:
            return False
        first, last = quantizer.grid.signed_limits
        is_mirrored = quantizer.grid.symmetric and first == -last
        return is_mirrored and quantizer.range.axis == self._weight_axis

    @entry_point
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        ports = self._ports
        args, kwargs = ports.quantize_inputs(args, kwargs)
        return ports.quantize_outputs(self._compute(args, kwargs))

    def _compute(self, args: Any, kwargs: Any) -> Any:
        site, fold = self._sub_layers.get("weight_site"), self._fold
        if site is None or not site.enabled:
            return self._float_forward({}, args, kwargs)
        if self.training and (fold is None or fold.commutes) and not self._is_aqt_mode():
            weight = site.in_one_pass(self.weight)
            if weight is not None:
                return self._compute_and_release(weight, args, kwargs)
        weights, weight, change = self._remembered(site, self._operands)
        operands = {"weight": weight}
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

    def _compute_and_release(self, weight: Tensor, args: Any, kwargs: Any) -> Any:
        self._ports.current.remembered = None
        y = self._float_forward({"weight": weight}, args, kwargs)
        if release.is_allowed(weight) and self._is_one_op() and not is_recomputing():
            release.until_backward(weight, y)
        return y

    def _is_one_op(self) -> bool:
        """Whether backward reaches the weight through the output alone."""
        return self._is_stock() and self._stock in (nn.Linear, nn.Conv2D, nn.Conv2DTranspose)

    def _operands(self, site: Site) -> tuple[Weights, Tensor, Tensor | None]:
        """The weights, the one to compute with, and what rounding adds to the folded bias."""
        weights = self._weights(site)
        rounded = None if self.training else self._rounded_bias(weights)
        change = None if rounded is None else plain.detached(rounded - self._folded_bias())
        return weights, weights.unfolded, change

    def _remembered(self, site: Site, work_out: Callable[[Site], Any]) -> Any:
        """In inference on the fused kernel, ``work_out(site)`` is kept until its inputs change."""
        call = self._ports.current
        fingerprint = None if self.training or paddle.is_grad_enabled() else self._fingerprint(site)
        if fingerprint is None:
            call.remembered = None
            return work_out(site)
        if call.remembered is None or call.remembered[0] != fingerprint:
            call.remembered = fingerprint, work_out(site)
        return call.remembered[1]

    def _fingerprint(self, site: Site) -> list[Any] | None:
        weight, source = self.weight, self._ports.current.source
        ops = backend_for(weight)
        if ops is plain or site.training or not site.is_ours_alone():
            return None
        holders = [site.quantizer, *site.quantizer._sub_layers.values(), site.preprocess]
        if source is not None and (self._rounds_bias or self._is_aqt_mode()):
            holders += [source.quantizer, *source.quantizer._sub_layers.values()]
        holders += [] if self._fold is None else [self._fold.norm]
        tensors = [weight, getattr(self, "bias", None)]
        for holder in filter(None, holders):
            if vars(holder).get("collector") or (holder.training and isinstance(holder, Plugin)):
                return None
            tensors += [*holder._parameters.values(), *holder._buffers.values()]
        return [self._fold, *holders, *(ops.fingerprint(x) for x in tensors if x is not None)]

    def _weights(self, site: Site) -> Weights:
        factor = self._weight_factor()
        return Weights(*site.prepare_and_quantize(self.weight, factor), factor)

    def _is_aqt_mode(self) -> bool:
        site = self._sub_layers.get("weight_site")
        quantizer = site and site._sub_layers.get("quantizer")
        return isinstance(quantizer, Quantizer) and quantizer.mode == "aqt"

    def _weight_factor(self) -> Tensor | None:
        """What the weight is multiplied by before it is quantized."""
        if self._fold is not None and not self._fold.commutes:
            return self._spread(self._fold.factor()).astype(self.weight.dtype)
        return None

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
        if not (self._rounds_bias and self._is_stock() and self.weight_site) or self._is_aqt_mode():
            return None
        quantizer, fold = self.weight_site.quantizer, self._fold
        if not _is_integer(quantizer) or quantizer.range.axis not in (None, self._weight_axis):
            return None
        ops = backend_for(weights.prepared)
        exact, input_scale = self._folded_bias(), self._input_scale(ops)
        if exact is None or input_scale is None:
            return None
        step = ops.as_tensor(quantizer.lattice(ops, weights.unrounded).scale * input_scale)
        if self._shares_scales and step.shape[0] > 1:
            step = step.tile([self._groups])
        if fold is not None and fold.commutes:
            step = step * fold.factor().abs()
        steps = exact / step
        return paddle.where(steps.abs() < _LARGEST_ROUNDED_BIAS, steps.round() * step, exact)
