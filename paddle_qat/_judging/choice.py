"""Which judge suits a model: the one that its config names, or else that its outputs show."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy import ndarray

from .._pictures.config import Meaning
from .._pictures.examples import Feeds, is_picture_batch
from .judge import Classes, Judge, Labels, Text, Values
from .regions import Boxes, Masks, TextBoxes, UnsuppressedBoxes


def _is_float(y: ndarray) -> bool:
    return y.dtype.kind == "f"


def _is_share(y: ndarray) -> bool:
    return _is_float(y) and y.size > 0 and y.min() >= 0 and y.max() <= 1


def _is_distribution(y: ndarray, axis: int) -> bool:
    return _is_share(y) and y.shape[axis] > 1 and np.allclose(y.sum(axis), 1, atol=1e-2)


def _is_box_list(y: ndarray) -> bool:
    has_columns = _is_float(y) and y.ndim in (2, 3) and 6 <= y.shape[-1] <= 10
    return has_columns and bool((y[..., 0] % 1 == 0).all())


_FITS: dict[str, Callable[[ndarray], bool]] = {
    "class": lambda y: y.ndim in (1, 2, 3),
    "labels": lambda y: y.ndim == 2 and _is_share(y),
    "text": lambda y: y.ndim == 3 and _is_float(y),
    "text-boxes": lambda y: y.ndim == 4 and _is_share(y),
    "boxes": _is_box_list,
    "masks": lambda y: y.ndim in (3, 4),
    "values": lambda y: True,
}
TASKS = tuple(_FITS)


def choose_judge(meaning: Meaning, task: str | None, feeds: Feeds, outputs: list[ndarray]) -> Judge:
    """``outputs`` are float's for ``feeds``. ``task`` is the user's word, over the config's."""
    wanted = task or meaning.task or _task_shown(feeds, outputs)
    index = next((i for i, y in enumerate(outputs) if _FITS[wanted](y)), None)
    if wanted == "boxes":
        judge = _unsuppressed(meaning, outputs) if index is None else Boxes(meaning, index)
        if judge is not None:
            judge.draws_on_original = "scale_factor" in feeds or "im_size" in feeds
            return judge
        if task is None:  # PaddleDetection also exports bare heads, trackers and keypoints.
            return Values(meaning)
    if index is None:
        raise ValueError(
            f"{'--task' if task else 'The config'} says that the model gives {wanted}, but its "
            f"outputs have the shapes {[list(y.shape) for y in outputs]}. Give the model's own "
            "config, or name its task with --task."
        )
    if wanted == "masks":
        return Masks(meaning, index, 0.5 if _is_share(outputs[index]) else 0.0)
    if wanted == "text":
        _check_characters(len(meaning.labels), outputs[index].shape[-1])
    judges = Classes, Labels, Text, TextBoxes, Values
    return next(judge for judge in judges if judge.task == wanted)(meaning, index)


def _unsuppressed(meaning: Meaning, outputs: list[ndarray]) -> Judge | None:
    if len(outputs) == 2 and all(y.ndim == 3 for y in outputs):
        for index, (boxes, scores) in enumerate((outputs, outputs[::-1])):
            if boxes.shape[1:] == (scores.shape[2], 4) and _is_share(scores):
                return UnsuppressedBoxes(meaning, index)
    return None


def _task_shown(feeds: Feeds, outputs: list[ndarray]) -> str:
    """Bare scores could be anything, so only probabilities and chosen classes count."""
    y, sees_pictures = outputs[0], any(map(is_picture_batch, feeds.values()))
    has_counts = any(x.ndim == 1 and not _is_float(x) for x in outputs)
    if (has_counts and any(map(_is_box_list, outputs))) or _unsuppressed(Meaning(), outputs):
        return "boxes"
    if sees_pictures and y.ndim in (3, 4) and min(y.shape[-2:]) > 1:
        if not _is_float(y) or (y.ndim == 4 and _is_distribution(y, 1)):
            return "masks"
        if y.ndim == 3 and _is_distribution(y, 2):
            return "text"
    is_choice = y.ndim > 0 and y.size == len(y) and not _is_float(y)
    return "class" if is_choice or (y.ndim in (2, 3) and _is_distribution(y, -1)) else "values"


def _check_characters(count: int, classes: int) -> None:
    if count and classes - count not in (1, 2):
        raise ValueError(
            f"The recogniser has {classes} classes, but its list has {count} characters. Give its "
            "own list with --characters, one on each line."
        )
