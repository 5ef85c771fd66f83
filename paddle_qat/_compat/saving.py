"""``save_quantized_model``, with the arguments that Paddle's takes."""

from __future__ import annotations

from typing import Any

from paddle import nn

from .._checks import check_keywords, check_model
from .._export.api import ExportResult, check_path, export_all
from .._export.companions import companions_of, own_spec
from .._export.format_choice import onnx_format, writer_of
from .._export.formats import Format
from .._export.paddle.json_format import PaddleFormat
from .._export.paddle.legacy_format import has_legacy_grids
from .._loading.model import InferenceModel
from .._runtime.modes import target_of

# Options of ``paddle.jit.save`` that change how a file is laid out, not what it computes.
_LAYOUT_OPTIONS = ("clip_extra", "combine_params", "skip_prune_program", "with_hook")


def save_models(
    model: nn.Layer,
    path: Any,
    input_spec: Any,
    with_onnx: bool,
    config: dict[str, Any],
    lacks_onnx: bool = False,
) -> ExportResult:
    """``lacks_onnx`` says that an ONNX file was asked for, so that an earlier one must go."""
    check_model(model)
    check_keywords("save_quantized_model", config, ("inputs", "output_spec", *_LAYOUT_OPTIONS))
    if config.get("output_spec") is not None:
        raise ValueError(
            "output_spec is not supported. Wrap the model in a layer whose forward returns only "
            "the outputs that you want, and save that."
        )
    prefix = check_path(path)
    target, paddle_format = target_of(model), PaddleFormat()
    paddle_format.emitter.stores_kernels = has_legacy_grids(model)
    targets: dict[str, Format] = {prefix.name: paddle_format}
    if target and target.opset is None:  # What Paddle calls its ONNX format is this one.
        targets[prefix.name] = writer_of(target)()
    elif with_onnx or (target and not target.is_general):
        targets[f"{prefix.name}.onnx"] = onnx_format(target)
    if input_spec is None:
        input_spec = own_spec(model) if isinstance(model, InferenceModel) else _compiled_spec(model)
    companions = companions_of(model, any(name.endswith(".onnx") for name in targets))
    left_out = [f"{prefix.name}.onnx"] if lacks_onnx else []
    *others, result = export_all(
        model, prefix.parent, targets, input_spec, config.get("inputs"), companions, left_out
    )
    for other in others:
        result.files += other.files
        if paddle_format.emitter.stores_kernels:
            result.advice = "\n".join(filter(None, (result.advice, other.advice)))
    return result


def _compiled_spec(model: nn.Layer) -> Any:
    """The spec that the model was given in ``to_static``."""
    function_spec = getattr(model.forward, "_function_spec", None)
    if function_spec is None or function_spec.input_spec is None:
        raise ValueError(
            "input_spec is needed, since the model was not given one in paddle.jit.to_static. "
            "Pass, for example, input_spec=[paddle.static.InputSpec([None, 3, 224, 224])]."
        )
    return function_spec.input_spec
