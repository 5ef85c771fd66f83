"""Paddle's own quantization API, on this package's engine."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable
from typing import Any

from paddle import nn

from .._checks import check_flag, suggestion
from .._config.rules import Rule, check_rules
from .._config.settings import LayerSpec, Settings
from .._export.api import ExportResult
from .._planning.planner import Request
from .._planning.quantize import Model, run, target_named
from .._recipes import paddle_recipe
from ..wrappers._catalog import STOCK_LAYERS
from .saving import save_models


class ImperativeQuantAware:
    """Paddle's built-in class of this name: the same arguments and the same numbers.

    Args:
        quantizable_layer_type: The layers to quantize, as names or classes.
        weight_quantize_type: ``abs_max``, ``channel_wise_abs_max``, ``lsq_weight`` or
            ``channel_wise_lsq_weight``.
        activation_quantize_type: ``moving_average_abs_max``, ``abs_max`` or ``lsq_act``.
        moving_rate: How much of its past ``moving_average_abs_max`` keeps at each step.
        fuse_conv_bn: Fold BatchNorms even without example inputs. With them, they always are.
        onnx_format: ``save_quantized_model`` also writes an ONNX file.
        rules: Other settings for part of the model.

    The bits and the four layer settings are those of ``paddle_qat.quantize``.

    Examples:
        >>> qat = ImperativeQuantAware(weight_quantize_type="channel_wise_abs_max")
        >>> model = qat.quantize(paddle.vision.models.LeNet())
    """

    def __init__(
        self,
        quantizable_layer_type: Iterable[str | type] = [
            "Conv2D",
            "Linear",
            "Conv2DTranspose",
            "ColumnParallelLinear",
            "RowParallelLinear",
        ],
        weight_quantize_type: str = "abs_max",
        activation_quantize_type: str = "moving_average_abs_max",
        weight_bits: int | None = 8,
        activation_bits: int | None = 8,
        moving_rate: float = 0.9,
        fuse_conv_bn: bool = False,
        weight_preprocess_layer: LayerSpec = None,
        act_preprocess_layer: LayerSpec = None,
        weight_quantize_layer: LayerSpec = None,
        act_quantize_layer: LayerSpec = None,
        onnx_format: bool = False,
        *,
        rules: Iterable[Rule] = (),
    ) -> None:
        self._onnx_format = check_flag("onnx_format", onnx_format)
        self._request = Request(
            recipe=paddle_recipe(weight_quantize_type, activation_quantize_type, moving_rate),
            settings=Settings(
                weight_bits=weight_bits,
                activation_bits=activation_bits,
                weight_preprocess_layer=weight_preprocess_layer,
                act_preprocess_layer=act_preprocess_layer,
                weight_quantize_layer=weight_quantize_layer,
                act_quantize_layer=act_quantize_layer,
            ),
            rules=check_rules(rules),
            layer_types=layer_types(quantizable_layer_type),
            folds_without_examples=check_flag("fuse_conv_bn", fuse_conv_bn),
        )

    def quantize(
        self, model: Model, example_inputs: Any = None, *, target: str | None = None
    ) -> Model:
        """Quantize ``model`` in place and return it. Make the optimizer afterwards.

        With a ``target``, the ``abs_max`` types become the grids of the default recipe.
        """
        return run(model, aimed(self._request, target), example_inputs)

    def save_quantized_model(
        self, layer: nn.Layer, path: str | os.PathLike[str], input_spec: Any = None, **config: Any
    ) -> ExportResult:
        """Write a Paddle inference model with integer weights, as ``paddle_qat.export`` does.

        With ``onnx_format=True`` it also writes ``path + ".onnx"``, and the result describes that
        file. ``config`` takes ``inputs`` for the check, and the options of ``paddle.jit.save``.
        """
        return save_models(layer, path, input_spec, self._onnx_format, config)


def aimed(request: Request, target: str | None) -> Request:
    if target is None:
        return request
    recipe = request.recipe.with_a_target or request.recipe
    return dataclasses.replace(request, recipe=recipe, target=target_named(target))


def layer_types(requested: Any) -> tuple[type, ...]:
    by_name = {cls.__name__: cls for cls in STOCK_LAYERS}
    valid = ", ".join(map(repr, by_name))
    if isinstance(requested, (str, type)) or not isinstance(requested, Iterable):
        raise TypeError(f"quantizable_layer_type must be a list of {valid}, got {requested!r}.")
    classes = []
    for entry in requested:
        cls = by_name.get(entry) if isinstance(entry, str) else entry
        if not (isinstance(cls, type) and issubclass(cls, STOCK_LAYERS)):
            raise ValueError(
                f"quantizable_layer_type may list {valid} or their classes, got {entry!r}."
                + suggestion(str(entry), by_name)
            )
        classes.append(cls)
    return tuple(classes)
