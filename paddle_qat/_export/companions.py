"""What makes a file a drop-in: its names, its metadata, and the configs beside it."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from paddle import nn

from .._checks import check_not_translated, gist
from .._loading.model import InferenceModel


@dataclass(frozen=True)
class Companions:
    output_names: tuple[str, ...] | None = None
    metadata: dict[str, str] = field(default_factory=dict)
    configs: dict[str, bytes] = field(default_factory=dict)

    def stage_configs(self, staging: Path, folder: Path, stems: list[str]) -> list[Path]:
        """A config in ``folder`` is replaced only with the model that it is named after."""
        staged = []
        for name, content in self.configs.items():
            present = folder / name
            is_other = present.is_file() and present.read_bytes() != content
            if is_other and Path(name).stem not in stems:
                warnings.warn(
                    f"{present} is another config than this model's, and stays as it is. To get "
                    "this model's, export it into a folder of its own.",
                    stacklevel=5,
                )
                continue
            staged.append(staging / name)
            staged[-1].write_bytes(content)
        return staged


def own_spec(model: nn.Layer) -> Any:
    check_not_translated("", model)
    if not isinstance(model, InferenceModel):
        raise TypeError(
            "input_spec must list the inputs, such as [paddle.static.InputSpec([None, 3, 224, "
            "224])]. Only a model from load_inference_model knows its own."
        )
    return model.input_spec


def companions_of(
    model: nn.Layer, is_onnx: bool, metadata: Any = None, output_names: Any = None
) -> Companions:
    if output_names is not None:
        output_names = _checked_names(output_names)
    if metadata is not None:
        _check_metadata(metadata, is_onnx)
    metadata = dict(metadata or {})
    if not isinstance(model, InferenceModel):
        return Companions(output_names, metadata)
    configs = model.interface.configs
    if is_onnx and "character" not in metadata and "inference.yml" in configs:
        metadata |= _characters(configs["inference.yml"])
    return Companions(output_names or model.interface.output_names, metadata, configs)


def _checked_names(names: Any) -> tuple[str, ...]:
    names = [names] if isinstance(names, str) else names
    if not isinstance(names, Sequence) or not all(isinstance(x, str) and x for x in names):
        raise TypeError(
            f"output_names must be a list of names, one for each output, got {names!r}."
        )
    if len(set(names)) < len(names):
        raise ValueError(f"output_names must differ from each other, but they are {list(names)}.")
    return tuple(names)


def _check_metadata(metadata: Any, is_onnx: bool) -> None:
    if not isinstance(metadata, Mapping):
        raise TypeError(f"metadata must be a dict of strings, got a {type(metadata).__name__}.")
    for key, value in metadata.items():
        if not (isinstance(key, str) and isinstance(value, str)):
            raise TypeError(
                f"metadata must be a dict of strings, but {key!r} has a {type(value).__name__}. "
                r"Join a list with '\n'.join(...)."
            )
    if metadata and not is_onnx:
        raise ValueError("metadata is for ONNX files. End the path in .onnx, or leave it out.")


def _characters(config: bytes) -> dict[str, str]:
    """RapidOCR reads a recogniser's characters from this entry, one on each line."""
    import yaml

    fix = "Mend it, or pass the characters as metadata={'character': ...}, one on each line."
    try:  # This loader makes only strings, lists and dicts, so 0 and ~ stay characters.
        content = yaml.load(config, yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise ValueError(f"The model's inference.yml is no YAML ({gist(error)}). {fix}") from None
    steps = content.get("PostProcess") if isinstance(content, dict) else None
    characters = steps.get("character_dict") if isinstance(steps, dict) else None
    if not characters:
        return {}
    is_list = isinstance(characters, list) and all(isinstance(x, str) for x in characters)
    if not is_list or "\n".join(characters).splitlines() != characters:
        raise ValueError(
            f"character_dict in the model's inference.yml must list characters, none of which is a "
            f"line break. {fix}"
        )
    return {"character": "\n".join(characters)}
