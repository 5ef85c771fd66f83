"""What makes a file a drop-in: its names, its metadata, and the configs beside it."""

from __future__ import annotations

import importlib.util
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from paddle import nn

from .._checks import check_not_translated, gist
from .._loading.model import InferenceModel
from .capture import Captured

_SPECIAL_CLASSES = {"CTCLabelDecode": range(1, 3)}
"""How many classes a decoder adds to the characters: a blank, and perhaps a space."""
_ANY_SPECIAL_CLASSES = range(6)
_MEND = "Mend it and load the model again."


@dataclass(frozen=True)
class Characters:
    """What a recogniser's config says that its classes stand for."""

    listed: list[str]
    special_classes: range

    def check(self, captured: Captured) -> None:
        scores = (y for y in captured.outputs if y.ndim in (2, 3) and "FLOAT" in y.dtype.name)
        widths = [y.shape[-1] for y in scores]
        if not widths or min(widths) < 0:
            return
        if not any(width - len(self.listed) in self.special_classes for width in widths):
            raise ValueError(
                f"The model's inference.yml lists {len(self.listed)} characters, but the model has "
                f"{max(widths)} classes. The config is truncated, or another model's. Nothing was "
                f"written. {_MEND}"
            )


@dataclass(frozen=True)
class Companions:
    output_names: tuple[str, ...] | None = None
    metadata: dict[str, str] = field(default_factory=dict)
    configs: dict[str, bytes] = field(default_factory=dict)
    sources: tuple[str, ...] = ()
    """The files that the model was loaded from."""
    characters: Characters | None = None

    def configs_for(self, programs: Iterable[str]) -> dict[str, bytes]:
        """PaddleSeg's config names the model's files, so it gets the names of the new ones."""
        program = next((name for name in programs if not name.lower().endswith(".onnx")), None)
        if program is None or (content := self.configs.get("deploy.yaml")) is None:
            return self.configs
        names = {b"model": program, b"params": f"{program.rpartition('.')[0]}.pdiparams"}

        def renamed(line: re.Match[bytes]) -> bytes:
            name = names[line[2]]
            is_plain = re.fullmatch(r"\w[\w.-]*", name, re.ASCII)
            return line[1] + (name if is_plain else json.dumps(name, ensure_ascii=False)).encode()

        entry = rb"(?m)^( +(model|params): *)[^\r\n#]*\.(?:json|pdmodel|pdiparams)['\"]?"
        return self.configs | {"deploy.yaml": re.sub(entry, renamed, content)}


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
    interface, characters = model.interface, None
    config = None if "character" in metadata else interface.configs.get("inference.yml")
    if config is not None and (is_onnx or importlib.util.find_spec("yaml")):
        characters = _characters(config)
    if characters and is_onnx:  # RapidOCR reads them from this entry.
        metadata["character"] = "\n".join(characters.listed)
    names = output_names or interface.output_names
    return Companions(names, metadata, interface.configs, interface.source_files, characters)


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


def _characters(config: bytes) -> Characters | None:
    import yaml

    fix = f"{_MEND} Or, for ONNX, pass metadata={{'character': ...}}, with one on each line."
    try:  # This loader makes only strings, lists and dicts, so 0 and ~ stay characters.
        content = yaml.load(config, yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise ValueError(
            f"The model's inference.yml is not valid YAML ({gist(error)}). {fix}"
        ) from None
    steps = content.get("PostProcess") if isinstance(content, dict) else None
    if not isinstance(steps, dict):
        return None
    characters = steps.get("character_dict")
    if not characters or isinstance(characters, dict):  # A formula model has a tokenizer there.
        return None
    is_list = isinstance(characters, list) and all(isinstance(x, str) for x in characters)
    if not is_list or "\n".join(characters).splitlines() != characters:
        raise ValueError(
            f"character_dict in the model's inference.yml must list characters, none of which is a "
            f"line break. {fix}"
        )
    return Characters(
        characters, _SPECIAL_CLASSES.get(str(steps.get("name")), _ANY_SPECIAL_CLASSES)
    )
