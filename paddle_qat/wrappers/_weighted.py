"""What all wrappers of layers with a weight do."""

from __future__ import annotations

import copy
from typing import Any, ClassVar

from paddle import Tensor, nn

from .._checks import check_keywords
from .._config.settings import SETTING_NAMES, LayerSpec, Settings
from .._kernels import QParams, backend_for, plain
from .._kernels.spec import STRAIGHT_THROUGH
from .._paddle import release
from .._paddle.attributes import get_own
from .._paddle.compiling import entry_point
from .._paddle.layers import has_own_forward
from .._paddle.overrides import overridable
from .._paddle.recompute import is_recomputing
from .._paddle.structure import Path, first_argument, made_by
from .._paddle.threads import lock_of
from .._plugin import Role, SiteInfo
from .._recipes import paddle_recipe
from .._runtime.affine import Affines
from .._runtime.optimizer_watch import OptimizerWatch
from .._runtime.ports import Ports
from .._runtime.site import Site, SiteBuilder, site_key
from ..quantizers import Quantizer
from ._base import Wrapper
from ._batch_norm import Fold, FoldedOutput
from ._fingerprint import cached
from ._merged import MergedConv2D
from ._operands import KernelMath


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
            site = builder.build(cls._site_info(layer, name, role, bits, path), chosen, like, layer)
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
        fold = get_own(self, "_fold")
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

    @overridable
    def _compute(self, args: Any, kwargs: Any) -> Any:
        site, fold = self._sub_layers.get("weight_site"), self._fold
        if site is None or not site.is_on:
            return self._float_forward({}, args, kwargs)
        if (link := get_own(self, "_fold")) is not None:
            link.expect()
        affines, math = self._ports.current.affines, KernelMath(self)
        is_plain = (affines is None or not affines.changes_training) and not self._is_aqt_mode()
        if self.training and is_plain and (fold is None or fold.commutes):
            source, is_corrected = math.equalised_source(), math.corrects_bias()
            if source is None and not is_corrected:
                return self._compute_and_release(site.quantize(self.weight), args, kwargs)
            if (weight := math.fused_weight(site, source)) is not None:
                return self._compute_calibrated(weight, is_corrected, args, kwargs)
        weights, substitutes, shift, grid, bias_rounding, chain_bias = cached(
            self, site, math.operands
        )
        inputs = args, kwargs
        if shift is not None:
            inputs = (self._without_shift(first_argument(args, kwargs), shift, grid),), {}
        if affines is not None and affines.after is not None:
            affines.after.bias = chain_bias
        y, float_y = self._float_forward(substitutes, *inputs), None
        if fold is None:
            return y
        if not fold.commutes and fold.norm._takes_float_statistics():
            float_y = self._float_forward({"weight": weights.prepared}, args, kwargs)
        if float_y is not None or bias_rounding is not None:
            fold.handover = FoldedOutput(y, float_y, bias_rounding)
        return y

    def _compute_calibrated(
        self, weight: Tensor, is_corrected: bool, args: Any, kwargs: Any
    ) -> Any:
        self._ports.current.cached, fold, substitutes = None, self._fold, {"weight": weight}
        if not is_corrected:
            return self._float_forward(substitutes, args, kwargs)
        shift = self._sub_layers["weight_site"].held_correction()
        if shift is None:
            shift = self._sub_layers["input_mean_site"].correction(self.weight, weight)
        if fold is None or fold.norm._is_frozen() is not True:
            substitutes["bias"] = shift if self.bias is None else self.bias + shift
            return self._float_forward(substitutes, args, kwargs)
        # Adding a bias takes a pass over the result, and the BatchNorm makes one anyway.
        y = self._float_forward(substitutes, args, kwargs)
        fold.handover = FoldedOutput(y, None, missing_bias=shift)
        return y

    def _without_shift(self, x: Tensor, shift: Tensor, grid: QParams | None) -> Tensor:
        if grid is None:
            return x - shift.astype(x.dtype)
        axis = self._channels(self, "input", ())[0]
        moved = x.astype("float32") - plain.along(shift, x, axis)
        return backend_for(moved).quantize(moved, grid, axis, STRAIGHT_THROUGH).astype(x.dtype)

    def _compute_and_release(self, weight: Tensor, args: Any, kwargs: Any) -> Any:
        self._ports.current.cached = None
        y = self._float_forward({"weight": weight}, args, kwargs)
        if release.is_allowed(weight) and self._is_one_op() and not is_recomputing():
            release.until_backward(weight, y)
        return y

    def _is_one_op(self) -> bool:
        """Whether backward reaches the weight through the output alone."""
        return self._is_stock() and self._stock in (nn.Linear, nn.Conv2D, nn.Conv2DTranspose)

    @property
    def _affines(self) -> Affines:
        return self._ports.current.affines or Affines()

    def _is_aqt_mode(self) -> bool:
        site = self._sub_layers.get("weight_site")
        quantizer = site and site._sub_layers.get("quantizer")
        return isinstance(quantizer, Quantizer) and quantizer.mode == "aqt"

    def _spread(self, per_channel: Tensor) -> Tensor:
        """One value for each output channel, shaped to multiply the weight."""
        return plain.along(per_channel, self.weight, self._weight_axis)

    def _spread_over_inputs(self, per_channel: Tensor) -> Tensor:
        """One value for each input channel, shaped to multiply the weight."""
        return plain.along(per_channel, self.weight, 1 - self._weight_axis)
