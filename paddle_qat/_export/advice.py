"""What else a user can do, when a format or a runtime refuses a model. Each way is tried first."""

from __future__ import annotations

from paddle import nn

from .._config.targets import ONNX_RUNTIME, PADDLE, Target
from .._loading.model import InferenceModel
from .capture import Captured
from .format_choice import writer_of
from .formats import MissingExtraError, UnwritableError


def refusal_by(target: Target, captured: Captured) -> Exception | None:
    """The error that lists the ops which the target's files cannot hold."""
    try:
        writer_of(target).check_ops(captured)
    except (MissingExtraError, UnwritableError) as error:
        return error
    return None


def ways_out(model: nn.Layer, own: Target | None, captured: Captured, is_json: bool = False) -> str:
    """``own`` is the model's target. Its format has refused, unless ``is_json``."""
    ways = []
    is_general = own is None or own.is_general
    if not isinstance(model, InferenceModel):  # That one has no source to change.
        ways.append("compute that with other ops, or outside the model")
    if (is_json or not is_general) and refusal_by(ONNX_RUNTIME, captured) is None:
        again = "" if is_general else "quantize with target='onnxruntime', and "
        ways.append(f"{again}end the path in .onnx")
    if own is not PADDLE and refusal_by(PADDLE, captured) is None:
        ways.append("quantize with target='paddle', for Paddle Inference")
    if not is_json:
        first = (
            "leave .onnx off the path" if is_general else "quantize without a target, and export"
        )
        ways.append(f"{first} for a .json file, which holds any op but computes in float")
    if not ways:
        return "No other format can hold this model either, so keep its float file."
    return f"You can {'; or '.join(ways)}."
