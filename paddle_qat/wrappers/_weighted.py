"""What all wrappers of layers with a weight do."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import paddle
from paddle import Tensor, nn

from .._checks import check_keywords
from .._config.recipes import paddle_recipe
from .._config.settings import SETTING_NAMES, LayerSpec, Settings
from .._kernels import Array, Backend, backend_for, fused_kernel_for, plain
from .._paddle import release
from .._paddle.compiling import entry_point
from .._paddle.layers import has_own_forward
from .._paddle.precision import exact
from .._paddle.recompute import is_recomputing
from .._paddle.structure import Path, first_argument, made_by
from .._paddle.threads import lock_of
from .._plugin import Plugin, Role, SiteInfo
from .._runtime.affine import Affines, round_bias
from .._runtime.optimizer_watch import OptimizerWatch
from .._runtime.ports import Ports
from .._runtime.site import Site, SiteBuilder, folded, site_key
from ..quantizers import Quantizer
from ._base import Wrapper
from ._batch_norm import Fold, Handover
from ._fingerprint import Fingerprint
from ._merged import MergedConv2D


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
    shadows: dict[str, Tensor]
    """The weight to compute with and, if it is not the layer's own, the bias."""
    input_shift: Tensor | None
    """The padding is a level of the input's grid, which misses zero by this much."""
    bias_rounding: Tensor | None
    """What rounding adds to the folded bias."""
    chain_bias: tuple[Tensor, Tensor, int] | None
    """For the chain behind the layer, which rounds the bias itself."""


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
    _optimizer_watch: OptimizerWatch | None = None
    _rounds_bias = False
    _keeps_operands = True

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

    @property
    def _fold(self) -> Fold | None:
        fold = vars(self).get("_fold")
        return None if fold is None or fold.is_undone else fold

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

    @classmethod
    def _computes_as_stock(cls, layer: nn.Layer) -> bool:
        return not has_own_forward(layer, cls._stock)

    def named_parameters(self, *args: Any, **kwargs: Any) -> Any:
        # DataParallel asks here before it asks the sites which of their parameters train.
        for key, site in self._sub_layers.items():
            weight = self._parameters.get(key.removesuffix("_site"))
            if isinstance(site, Site) and isinstance(weight, Tensor):
                site.follow(weight)
        return super(WeightedWrapper, self).named_parameters(*args, **kwargs)  # noqa: UP008

    def _is_stock(self) -> bool:
        return self._computes_as_stock(self)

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
        if self._optimizer_watch is not None and self.training:
            self._optimizer_watch.look()
        with lock_of(self):
            return made_by(self._ports.name, self._run(args, kwargs))

    def _run(self, args: Any, kwargs: Any) -> Any:
        ports = self._ports
        if not isinstance(self, MergedConv2D):
            return ports.quantize_outputs(self._compute(*ports.quantize_inputs(args, kwargs)))
        y = self.with_the_branches(args[0], lambda: self._compute(*ports.quantize_inputs(args, {})))
        return y if y is self._pass._sum else ports.quantize_outputs(y)

    def _compute(self, args: Any, kwargs: Any) -> Any:
        site, fold = self._sub_layers.get("weight_site"), self._fold
        if site is None or not site.is_on:
            return self._float_forward({}, args, kwargs)
        if (link := vars(self).get("_fold")) is not None:
            link.expect()
        affines = self._ports.current.affines
        is_plain = (affines is None or not affines.changes_training) and not self._corrects_bias()
        is_plain = is_plain and self._equalised_source() is None
        if self.training and is_plain and (fold is None or fold.commutes):
            weight = None if self._is_aqt_mode() else site.try_fused(self.weight)
            if weight is not None:
                return self._compute_and_release(weight, args, kwargs)
        weights, shadows, shift, bias_rounding, chain_bias = self._cached(site, self._operands)
        inputs = args, kwargs
        if shift is not None:
            x = first_argument(args, kwargs)
            inputs = (x - shift.astype(x.dtype),), {}
        if affines is not None and affines.after is not None:
            affines.after.bias = chain_bias
        y, float_y = self._float_forward(shadows, *inputs), None
        if fold is None:
            return y
        if not fold.commutes and fold.norm._takes_float_statistics():
            float_y = self._float_forward({"weight": weights.prepared}, args, kwargs)
        if float_y is not None or bias_rounding is not None:
            fold.handover = Handover(y, float_y, bias_rounding)
        return y

    def _corrects_bias(self) -> bool:
        mean = self._sub_layers.get("input_mean_site")
        return mean is not None and mean.is_known()

    @exact
    def _bias_correction(self, weights: Weights) -> Tensor:
        site, weight = self._sub_layers["weight_site"], weights.prepared
        weight = self.weight if site.repairs.is_compensated else weight
        return self.input_mean_site.correction(weight, weights.unfolded)

    def _compute_and_release(self, weight: Tensor, args: Any, kwargs: Any) -> Any:
        self._ports.current.cached = None
        y = self._float_forward({"weight": weight}, args, kwargs)
        if release.is_allowed(weight) and self._is_one_op() and not is_recomputing():
            release.until_backward(weight, y)
        return y

    def _is_one_op(self) -> bool:
        """Whether backward reaches the weight through the output alone."""
        return self._is_stock() and self._stock in (nn.Linear, nn.Conv2D, nn.Conv2DTranspose)

    @exact
    def _operands(self, site: Site) -> Operands:
        weights, affines = self._weights(site), self._affines
        weight, additions = weights.unfolded, []
        shift = bias_rounding = chain_bias = None
        bias = self._folded_bias(weights) if self._rounds_bias and not self.training else None
        step = None if bias is None else self._bias_step(weights)
        if step is not None and affines.after is not None:
            chain_bias = bias, step, self._output_axis()
        elif step is not None:
            bias_rounding = plain.detached(round_bias(bias, step) - bias)
            additions += [bias_rounding] if self._fold is None else []
        if affines.moves_zero_point:
            shift = self._shift_in_bias()
            additions.append(self._response(weight, shift))
        if self._corrects_bias():
            additions.append(self._bias_correction(weights))
        shadows = {"weight": weight}
        for addition in additions:
            bias, addition = shadows.get("bias", self.bias), addition.astype(weight.dtype)
            shadows["bias"] = addition if bias is None else bias + addition
        return Operands(weights, shadows, shift, bias_rounding, chain_bias)

    @property
    def _affines(self) -> Affines:
        return self._ports.current.affines or Affines()

    def _output_axis(self) -> int:
        return self._channels(self, "output", ())[0]

    def _cached(self, site: Site, compute: Callable[[Site], Any]) -> Any:
        """In inference on the fused kernel, ``compute(site)`` is kept until its inputs change."""
        call = self._ports.current
        keeps = self._keeps_operands and not (self.training or paddle.is_grad_enabled())
        fingerprint = self._fingerprint(site) if keeps else None
        if fingerprint is None:
            call.cached = None
            return compute(site)
        if call.cached is None or not fingerprint.matches(call.cached[0]):
            call.cached = fingerprint, compute(site)
        return call.cached[1]

    def _fingerprint(self, site: Site) -> Fingerprint | None:
        weight, call, fold = self.weight, self._ports.current, self._fold
        kernel = fused_kernel_for(weight)
        if kernel is None or site.training or not site.has_only_builtin_plugins():
            return None
        found, source, affines = Fingerprint(kernel), call.source, call.affines
        found.add_values(weight, getattr(self, "bias", None), fold)
        for plugin in site._sub_layers.values():
            found.add_plugin(plugin)
        found.add_objects(site.repairs, source and source.repairs)
        if source is not None and (self._rounds_bias or affines or self._is_aqt_mode()):
            found.add_values(source.enabled)
            found.add_plugin(source._sub_layers["quantizer"])
        for layer in (fold and fold.norm, self._sub_layers.get("input_mean_site")):
            if layer is not None:
                found.add_layer(layer)
        for term in affines.before.terms if affines and affines.before else ():
            found.add_values(term.constant, term.bias, term.fits)
        return found if found.is_steady else None

    def _weights(self, site: Site) -> Weights:
        factor = self._weight_factor()
        return Weights(*site.prepare_and_quantize(self.weight, factor), factor)

    def _is_aqt_mode(self) -> bool:
        site = self._sub_layers.get("weight_site")
        quantizer = site and site._sub_layers.get("quantizer")
        return isinstance(quantizer, Quantizer) and quantizer.mode == "aqt"

    def _weight_factor(self) -> Tensor | None:
        """What the weight is multiplied by before it is quantized."""
        factor = None
        if self._fold is not None and not self._fold.commutes:
            factor = self._spread(self._fold.factor())
        if (gain := self._input_gains()) is not None:
            gain = self._spread_over_inputs(gain)
            factor = gain if factor is None else factor * gain
        if factor is None:
            return None
        # A custom quantizer may have parameters in the weight's dtype.
        is_ours = self.weight_site is not None and isinstance(self.weight_site.quantizer, Plugin)
        is_half = self.weight.dtype in (paddle.float16, paddle.bfloat16)
        return factor if is_ours and is_half else factor.astype(self.weight.dtype)

    def _equalised_source(self) -> Site | None:
        source = self._ports.current.source
        if source is None or source.repairs.gains is None or source.repairs.is_float:
            return None
        return source

    def _input_gains(self) -> Tensor | None:
        """What each channel of the kernel's integers is multiplied by on its way to the layer."""
        before, source = self._affines.before, self._equalised_source()
        if source is not None:
            return 1 / source.gains()
        return before.affine().gain if before is not None and before.scales_channels else None

    def _spread(self, per_channel: Tensor) -> Tensor:
        """One value for each output channel, shaped to multiply the weight."""
        return plain.along(per_channel, self.weight, self._weight_axis)

    def _spread_over_inputs(self, per_channel: Tensor) -> Tensor:
        """One value for each input channel, shaped to multiply the weight."""
        return plain.along(per_channel, self.weight, 1 - self._weight_axis)

    @exact
    def _response(self, weight: Tensor, level: Tensor) -> Tensor:
        """What each output gets from an input that is ``level`` everywhere."""
        level = level if level.shape[0] == 1 else self._spread_over_inputs(level)
        axes = [axis for axis in range(weight.ndim) if axis != self._weight_axis]
        return (weight.astype("float32") * level).sum(axes)

    def _zero_point_move(self) -> Tensor | None:
        """The whole steps of the input's grid that come nearest to the shift in front."""
        before, source = self._affines.before, self._ports.current.source
        if before is None or source is None or not source.is_on or source.quantizer.collector:
            return None
        ops = backend_for(self.weight)
        scale, low, high = map(ops.as_tensor, source.quantizer.lattice(ops))
        steps = -before.root() / plain.where(scale > 0, scale, 1.0)
        return paddle.minimum(paddle.maximum(steps.round(), -high), -low)

    @exact
    def _shift_in_bias(self) -> Tensor:
        """The part of the shift in front that the kernel has in its bias."""
        affines, source = self._affines, self._ports.current.source
        assert affines.before is not None
        gain, shift = affines.before.affine()
        if not affines.moves_zero_point:
            return shift
        steps = self._zero_point_move()
        is_active = source is not None and steps is not None and source.is_past_delay()
        if is_active is False:
            return paddle.zeros_like(shift)
        ops = backend_for(self.weight)
        scale = ops.as_tensor(self._input_scale(ops))
        residue = plain.where(scale > 0, shift - gain * scale * steps, 0.0)
        return residue if is_active is True else residue * is_active.astype("float32")

    def _scalar_gain(self) -> Tensor | None:
        """A scale in front that the weights are not multiplied by until they are shipped."""
        before = self._affines.before
        return None if before is None or before.scales_channels else before.affine().gain

    def _folded_bias(self, weights: Weights) -> Tensor | None:
        """The kernel's bias, but for a chain behind the layer."""
        bias, affines = None if self.bias is None else self.bias.astype("float32"), self._affines
        if affines.before is not None:
            response = self._response(weights.unfolded, self._shift_in_bias())
            bias = response if bias is None else bias + response
        if self._corrects_bias():
            correction = self._bias_correction(weights)
            bias = correction if bias is None else bias + correction
        if self._fold is not None:
            return self._fold.bias(bias)
        if bias is None and affines.after is not None:
            return paddle.zeros([self._channels(self, "output", ())[1]], "float32")
        return bias

    def _input_scale(self, ops: Backend) -> Array | None:
        """The step of the input, if it is one constant."""
        source = self._ports.current.source
        quantizer = None if source is None or source.repairs.is_float else source.quantizer
        if quantizer is None or not _is_integer(quantizer) or quantizer.collector:
            return None
        is_constant = not (quantizer.per_channel or quantizer.range.dynamic)
        return quantizer.lattice(ops).scale if is_constant else None

    def _bias_step(self, weights: Weights) -> Tensor | None:
        """An integer kernel's bias is a multiple of this: the product of the two scales."""
        if not (self._rounds_bias and self._is_stock() and self.weight_site) or self._is_aqt_mode():
            return None
        quantizer, fold = self.weight_site.quantizer, self._fold
        if not _is_integer(quantizer) or quantizer.range.axis not in (None, self._weight_axis):
            return None
        ops = backend_for(weights.prepared)
        input_scale = self._input_scale(ops)
        if input_scale is None:
            return None
        step = ops.as_tensor(quantizer.lattice(ops, weights.unrounded).scale * input_scale)
        if self._shares_scales and step.shape[0] > 1:
            step = step.tile([self._groups])
        if fold is not None and fold.commutes:
            step = step * fold.factor().abs()
        gain = self._scalar_gain()
        return step if gain is None else step * gain.abs()
