"""Paddle 3's ``QAT`` and ``PTQ``, on this package's engine."""

from __future__ import annotations

import copy
import warnings
from collections import Counter
from typing import Any

import paddle
from paddle import nn
from paddle.quantization import QuantConfig

from .._calibration.observing import end_observation
from .._checks import check_flag, check_model, first_few
from .._paddle.compiling import forget_programs
from .._paddle.quanters import is_observer
from .._paddle.snapshot import rollback_on_error
from .._planning.quantize import Model, run, target_named
from .._planning.scope import named_layers
from .._runtime.modes import require_quantized, sites_of
from .._runtime.site import Site
from ..quantizers import Fixed
from ..quantizers._paddle_quanter import PaddleQuanter
from ..quantizers._running import RunningExtremes
from ..wrappers._operands import KernelMath
from ..wrappers._weighted import WeightedWrapper
from .config_rules import ConfigRules


class Quantization:
    def __init__(self, config: QuantConfig) -> None:
        if not isinstance(config, QuantConfig):
            raise TypeError(
                f"config must be a QuantConfig, got {config!r}. For PaddleSlim's dict of "
                f"settings, use paddle_qat.slim.{type(self).__name__}."
            )
        self._config = copy.deepcopy(config)

    def quantize(
        self,
        model: Model,
        inplace: bool = False,
        *,
        example_inputs: Any = None,
        target: str | None = None,
    ) -> Model:
        """Return a quantized copy of ``model``, or with ``inplace`` the model itself.

        Without ``example_inputs``, quanters go where Paddle puts them. With them, and with a
        ``target``, they go where ``paddle_qat.quantize`` does. With a target, Paddle's stock
        quanters also get the grids of the default recipe. Make the optimizer afterwards.
        """
        check_model(model)
        model = model if check_flag("inplace", inplace) else copy.deepcopy(model)
        rules = ConfigRules(self._config, model, example_inputs is not None, target_named(target))
        earlier = set(sites_of(model))
        run(model, rules.request(), example_inputs)
        sites = [site for site in sites_of(model) if site not in earlier]
        if target is not None and not sites_of(model):
            warnings.warn(
                f"target={target!r} has integer kernels only for layers with a quantized weight, "
                "so the model stays float. Give the config a weight quanter.",
                stacklevel=2,
            )
        for site in sites:
            site.observes = _only_observes(site, rules)
        self._set_modes(model, sites)
        return model

    def _set_modes(self, model: nn.Layer, sites: list[Site]) -> None:
        pass

    def convert(self, model: Model, inplace: bool = False, remain_weight: bool = False) -> Model:
        """Fix every range, and have observers round. Returns a copy, or with ``inplace`` the model.

        ``paddle.jit.save`` takes the result, and ``paddle_qat.export`` writes its integers.

        Args:
            remain_weight: Keep the float weights. Otherwise each is replaced by its rounded
                values, where that changes no result.
        """
        require_quantized(model, "convert")
        keeps_weights = check_flag("remain_weight", remain_weight)
        model = model if check_flag("inplace", inplace) else copy.deepcopy(model)
        with rollback_on_error(model):
            fix_ranges(model)
        _warn_of_missing_ranges(model)
        if not keeps_weights:
            _round_weights(model)
        return model

    def __repr__(self) -> str:
        return str(self._config)


class QAT(Quantization):
    """Paddle 3's class of this name: quantization-aware training from a ``QuantConfig``.

    Examples:
        >>> from paddle.quantization.quanters import FakeQuanterWithAbsMaxObserver
        >>> quanter = FakeQuanterWithAbsMaxObserver(moving_rate=0.9)
        >>> qat = paddle_qat.QAT(QuantConfig(activation=quanter, weight=quanter))
        >>> model = qat.quantize(paddle.vision.models.LeNet())
        >>> model(paddle.rand([8, 1, 28, 28])).sum().backward()
        >>> converted = qat.convert(model)
    """


class PTQ(Quantization):
    """Paddle 3's class of this name: quantization after training, from a ``QuantConfig``.

    ``quantize`` returns a model in eval mode, whose observers watch it compute in float. Run it on
    some batches and ``convert`` it, or call ``paddle_qat.calibrate``.

    Examples:
        >>> from paddle.quantization.observers import AbsmaxObserver
        >>> ptq = paddle_qat.PTQ(QuantConfig(activation=AbsmaxObserver(), weight=AbsmaxObserver()))
        >>> model = ptq.quantize(paddle.vision.models.LeNet())
        >>> logits = model(paddle.rand([8, 1, 28, 28]))
        >>> converted = ptq.convert(model)
    """

    def _set_modes(self, model: nn.Layer, sites: list[Site]) -> None:
        model.eval()
        # Paddle makes its quanters after that, so they take in data until the next ``eval()``.
        for part in (part for site in sites for part in site.sublayers()):
            part.training = True


def _only_observes(site: Site, rules: ConfigRules) -> bool:
    quantizer, name = site.quantizer, site.info.layer
    if isinstance(quantizer, PaddleQuanter):
        return quantizer.is_observer
    while name not in rules.chosen:  # It is an op's.
        name = name.rpartition(".")[0]
    if site.info.role == "weight":
        return is_observer(rules.chosen[name].weight)
    source = getattr(quantizer, "range", None)
    return isinstance(source, RunningExtremes) or (
        isinstance(source, Fixed) and is_observer(rules.chosen[name].activation)
    )


def fix_ranges(model: nn.Layer) -> None:
    for site in sites_of(model):
        site.freeze()
    end_observation(model)
    forget_programs()


def _warn_of_missing_ranges(model: nn.Layer) -> None:
    sites = (site for site in sites_of(model) if not site.is_optional)
    if missing := [str(site.info) for site in sites if site.lacks_a_range()]:
        warnings.warn(
            f"convert found no range for {first_few(missing)}, which stay float. Run the model "
            "that quantize returned on some batches first, or load its checkpoint now.",
            stacklevel=3,
        )


def _round_weights(model: nn.Layer) -> None:
    """Not those that another layer reads, or that a fold or a bias correction depends on."""
    layers = named_layers(model).values()
    readers = Counter(id(x) for layer in layers for x in layer.parameters(include_sublayers=False))
    for layer in (x for x in layers if isinstance(x, WeightedWrapper)):
        site, weight = layer.weight_site, layer._parameters.get("weight")
        if site is None or weight is None or readers[id(weight)] > 1:
            continue
        math = KernelMath(layer)
        if site.target or layer._fold or site.repairs.is_compensated or math.corrects_bias():
            continue
        if math.weight_factor() is None:
            with paddle.no_grad():
                rounded = site.quantize(weight.detach())
                moved = (site.quantize(rounded) - rounded).astype("float32").abs().max()
                if moved <= 1e-6 * rounded.astype("float32").abs().max():
                    weight.set_value(rounded.astype(weight.dtype))
