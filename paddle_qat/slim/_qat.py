"""PaddleSlim's dygraph ``QAT``, on this package's engine."""

from __future__ import annotations

import copy
import functools
import os
import warnings
from collections.abc import Mapping
from typing import Any

from paddle import nn

from .. import _checks, _recipes
from .._compat import saving
from .._compat.imperative import aimed, layer_types
from .._config.settings import LayerSpec, Settings
from .._export.api import ExportResult
from .._export.formats import OnnxUnavailableError
from .._planning.planner import Request
from .._planning.quantize import Model, run, target_named
from ..preprocess import PACT
from ._config import completed, inputs_of_shapes


class QAT:
    """Quantization-aware training from a PaddleSlim config.

    Args:
        config: Any of PaddleSlim's keys, and ``target`` and ``input_shapes`` as for ``install``.
            Values may be spelled as YAML files have them.
        weight_preprocess, act_preprocess, weight_quantize, act_quantize: Plug-ins, as for
            ``paddle_qat.quantize``. They override the config.

    Examples:
        >>> quanter = QAT({"activation_preprocess_type": "PACT"})
        >>> model = quanter.quantize(paddle.vision.models.LeNet())
    """

    def __init__(
        self,
        config: Mapping[str, Any] | None = None,
        weight_preprocess: LayerSpec = None,
        act_preprocess: LayerSpec = None,
        weight_quantize: LayerSpec = None,
        act_quantize: LayerSpec = None,
    ) -> None:
        self.config = config = completed(config)
        _checks.check_choice("dtype", config["dtype"], ("int8", "uint8", "int16"))
        target_named(config["target"])
        self._example_inputs = inputs_of_shapes(config["input_shapes"])
        presets = [
            _preprocess(config, f"{kind}_preprocess_type") for kind in ("weight", "activation")
        ]
        self._onnx_format = _checks.check_flag("onnx_format", config["onnx_format"])
        self._request = Request(
            recipe=_recipes.paddle_recipe(
                config["weight_quantize_type"],
                config["activation_quantize_type"],
                config["moving_rate"],
                config["window_size"],
            ),
            settings=Settings(
                weight_bits=config["weight_bits"],
                activation_bits=config["activation_bits"],
                weight_preprocess_layer=presets[0]
                if weight_preprocess is None
                else weight_preprocess,
                act_preprocess_layer=presets[1] if act_preprocess is None else act_preprocess,
                weight_quantize_layer=weight_quantize,
                act_quantize_layer=act_quantize,
            ),
            layer_types=layer_types(config["quantizable_layer_type"]),
            folds_without_examples=_checks.check_flag("fuse_conv_bn", config["fuse_conv_bn"]),
        )

    def quantize(
        self,
        model: Model,
        inplace: bool = True,
        *,
        example_inputs: Any = None,
        target: str | None = None,
    ) -> Model:
        """Quantize ``model``, or a copy of it, and return that. Make the optimizer afterwards.

        ``example_inputs`` and ``target`` override the config's ``input_shapes`` and ``target``.
        """
        request = aimed(self._request, self.config["target"] if target is None else target)
        inputs = self._example_inputs if example_inputs is None else example_inputs
        if request.target is not None and inputs is None:
            raise ValueError(
                f"target={request.target.name!r} needs to see the model run. Pass example_inputs, "
                "or put input_shapes in the config, such as [[1, 3, 224, 224]]."
            )
        is_in_place = _checks.check_flag("inplace", inplace)
        return run(model if is_in_place else copy.deepcopy(model), request, inputs)

    def save_quantized_model(
        self, model: nn.Layer, path: str | os.PathLike[str], input_spec: Any = None
    ) -> ExportResult:
        """Write a Paddle inference model and, with ``onnx_format``, ``path + ".onnx"``.

        Where the ONNX file cannot be made, a warning says why and the Paddle model is written.
        """
        if self._onnx_format:
            try:
                return saving.save_models(model, path, input_spec, True, {})
            except OnnxUnavailableError as error:
                warnings.warn(f"{os.fspath(path)}.onnx was left out. {error}", stacklevel=2)
        return saving.save_models(model, path, input_spec, False, {}, self._onnx_format)


def _preprocess(config: dict[str, Any], key: str) -> LayerSpec:
    if config[key] not in (None, "pact"):
        raise ValueError(f"{key} must be None or 'PACT', got {config[key]!r}.")
    return config[key] and functools.partial(PACT, 100.0, learning_rate=1000.0)
