"""Which format a model's target and a path call for."""

from __future__ import annotations

import importlib.util
from pathlib import Path
from typing import Any

from paddle import nn

from .._checks import check_flag, check_integer
from .._config.targets import ONNX_RUNTIME, Target
from .._runtime.modes import target_of
from .formats import Format, MissingExtraError
from .paddle.json_format import PaddleFormat

_OPSETS = range(13, 22)
_OTHER_FORMATS = (".engine", ".nb", ".plan", ".rknn", ".trt", ".xml")


def choose_format(
    model: nn.Layer, path: Path, signed_weights: bool | None, opset: int | None
) -> tuple[str, Format]:
    """The file name or prefix to write, and its format."""
    if signed_weights is not None:
        check_flag("signed_weights", signed_weights)
    if opset is not None:
        valid = f"None, or from {_OPSETS[0]} to {_OPSETS[-1]}"
        opset = check_integer("opset", opset, valid, _OPSETS[0], _OPSETS[-1])
    target, suffix = target_of(model), path.suffix.lower()
    if suffix == ".onnx":
        return path.name, onnx_format(target, signed_weights, opset)
    if opset is not None:
        raise ValueError(
            f"opset={opset} is for ONNX files, but {path.name!r} does not end in .onnx. "
            "Add that suffix, or leave out opset."
        )
    if target is None or target.is_general:
        return path.name, PaddleFormat()
    if target.opset is not None:
        raise ValueError(
            f"The model was quantized for target={target.name!r}, which reads ONNX, but "
            f"{path.name!r} names a Paddle model. End the path in .onnx."
        )
    _check_signed(target, signed_weights)
    if suffix in _OTHER_FORMATS:
        raise ValueError(
            f"target={target.name!r} writes .pdmodel and .pdiparams, not {suffix} files. "
            "Leave the suffix off the path."
        )
    return path.stem if suffix == ".pdmodel" else path.name, writer_of(target)()


def onnx_format(
    target: Target | None, signed_weights: bool | None = None, opset: int | None = None
) -> Format:
    is_placed, target = target is not None, target or ONNX_RUNTIME
    if target.opset is None:
        raise ValueError(
            f"The model was quantized for target={target.name!r}, which cannot run ONNX files. "
            "Leave .onnx off the path, or quantize with target='onnxruntime'."
        )
    writer = writer_of(target)
    if not writer.takes_unsigned_weights:
        _check_signed(target, signed_weights)
        signed_weights = True
    chosen = writer(signed_weights, target, opset)
    chosen.is_models_own = is_placed
    return chosen


def writer_of(target: Target) -> Any:
    if target.extra is not None:
        _require("ONNX export", "onnx", "onnx", "onnx_ir", "onnxruntime")
        _require(f"target={target.name!r}", target.extra, target.extra)
    module, name = target.writer.split(":")
    return getattr(importlib.import_module(f".{module}", __package__), name)


def _check_signed(target: Target, signed_weights: bool | None) -> None:
    if signed_weights is not None and not signed_weights:
        raise ValueError(
            f"target={target.name!r} has no kernel for unsigned weights. Leave out signed_weights."
        )


def _require(purpose: str, extra: str, *packages: str) -> None:
    if missing := [name for name in packages if importlib.util.find_spec(name) is None]:
        raise MissingExtraError(
            f"{purpose} needs {' and '.join(missing)}, from the extra paddle-qat[{extra}]. Run: "
            f'pip install {" ".join(packages)} (or, in a checkout, pip install ".[{extra}]").'
        )
