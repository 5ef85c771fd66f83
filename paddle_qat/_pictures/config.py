"""What a suite's config says: how to prepare a picture, and what the outputs mean."""

from __future__ import annotations

import reprlib
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
import yaml

from .._checks import gist, suggestion
from . import steps
from .options import Options
from .picture import Picture

_TASKS = {
    "Topk": "class",
    "ClsPostProcess": "class",
    "ThreshOutput": "class",
    "MultiLabelThreshOutput": "labels",
    "CTCLabelDecode": "text",
    "DBPostProcess": "text-boxes",
    "NormalizeFeatures": "values",
}


@dataclass(frozen=True)
class Meaning:
    """Of a model's outputs, as far as its config tells."""

    task: str | None = None
    labels: tuple[str, ...] = ()
    """The names of the classes, or a recogniser's characters."""
    threshold: float = 0.5
    """The least score of a box or a label."""
    text_threshold: float = 0.3
    """The least score of a pixel of text."""
    unclip_ratio: float = 1.5


@dataclass(frozen=True)
class Config:
    name: str
    steps: tuple[tuple[str, steps.Step], ...]
    meaning: Meaning

    def prepare(self, pixels: np.ndarray) -> Picture:
        """From bytes in OpenCV's order."""
        picture = Picture(pixels).in_order(is_rgb=True)
        for name, step in self.steps:
            try:
                picture = step(picture)
            except (ValueError, TypeError, cv2.error) as error:
                raise ValueError(f"{name} of {self.name} fails: {gist(error)}") from None
        return picture


def parse(name: str, content: bytes) -> Any:
    try:  # This loader makes only strings, lists and dicts, so that labels such as "no" stay text.
        return yaml.load(content, yaml.BaseLoader)
    except yaml.reader.ReaderError:
        raise ValueError(f"{name} is not UTF-8 text. Save it as UTF-8.") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"{name} is not valid YAML ({gist(error, 300)}). Correct it.") from None


def read_config(name: str, content: Any, fixed_size: tuple[int | None, ...]) -> Config | None:
    """``None`` if it lists no preprocessing. ``fixed_size`` is the model's height and width."""
    top = Options(name, content)
    paddlex_name = top.section("Global").get("model_name")
    context = steps.Context(paddlex_name and str(paddlex_name), fixed_size[1])
    if top.has("Deploy"):
        listed = _segmentation_steps(top, context, fixed_size)
    elif top.has("Preprocess"):
        listed = _built(top, "Preprocess", steps.DETECTION, context)
    elif isinstance(top.get("PreProcess"), list):
        listed = _built(top, "PreProcess", steps.CLAS_AND_OCR, context)
    elif top.has("PreProcess"):
        listed = _built(top.section("PreProcess"), "transform_ops", steps.CLAS_AND_OCR, context)
    else:
        return None
    return Config(name, listed, read_meaning(top))


def _segmentation_steps(
    top: Options, context: steps.Context, fixed_size: tuple[int | None, ...]
) -> tuple[tuple[str, steps.Step], ...]:
    listed = _built(top.section("Deploy"), "transforms", steps.SEGMENTATION, context)
    height, width = fixed_size
    # PaddleSeg writes no step for the size that it exported a model with.
    if height and width and all(name == "Normalize" for name, _ in listed):
        listed = (("Resize", lambda picture: picture.resized(height, width)), *listed)
    if context.paddlex_name is not None:
        return listed
    return (("Compose", lambda x: x.with_pixels(x.pixels.astype(np.float32))), *listed)


def _built(
    section: Options, key: str, builders: dict[str, steps.Builder], context: steps.Context
) -> tuple[tuple[str, steps.Step], ...]:
    if not isinstance(entries := section.get(key), list):
        raise section.refusal(key, "a list of steps")
    built = []
    for name, values in (_named(entry, section.place) for entry in entries):
        if steps.has_no_effect(name):
            continue
        if name not in builders:
            raise ValueError(
                f"{section.place} has the unknown preprocessing step {name!r}."
                f"{suggestion(name, builders)} The known ones are {', '.join(builders)}. For "
                "another, save the prepared inputs as .npy or .npz files, and give their folder."
            )
        options = Options(f"{name} in {section.place}", values)
        if (step := builders[name](options, context)) is not None:
            built.append((name, step))
        options.check_all_are_known()
    return tuple(built)


def _named(entry: Any, place: str) -> tuple[str, Any]:
    """A step is written as ``Name: options``, or as options with ``type: Name`` among them."""
    if isinstance(entry, str):
        return entry, None
    if isinstance(entry, dict) and isinstance(entry.get("type"), str):
        return entry["type"], {key: value for key, value in entry.items() if key != "type"}
    if isinstance(entry, dict) and len(entry) == 1:
        return next(iter(entry.items()))
    raise ValueError(
        f"A step of {place} has no single name: {reprlib.repr(entry)}. Check its indentation."
    )


def read_meaning(top: Options) -> Meaning:
    if top.has("Deploy"):
        return Meaning("masks")
    if top.has("Preprocess"):
        return Meaning("boxes", top.words("label_list"), top.number("draw_threshold", 0.5))
    ending = top.section("PostProcess")
    named = [str(ending.get(key)) for key in ("name", "main_indicator")]
    kind = next((x for x in (*named, *filter(ending.lists, _TASKS)) if x in _TASKS), None)
    if kind is None:
        return Meaning()
    own = ending.section(kind) if ending.lists(kind) else ending
    labels = own.words("character_dict") or own.words("label_list")
    if kind == "DBPostProcess":
        numbers = {"box_thresh": 0.6, "thresh": 0.3, "unclip_ratio": 1.5}
        return Meaning(_TASKS[kind], labels, *(own.number(*each) for each in numbers.items()))
    return Meaning(_TASKS[kind], labels, own.number("threshold", 0.5))
