"""One picture or one file of arrays, and the model's inputs for it."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from . import files
from .config import Config, Meaning
from .picture import Picture

Feeds = dict[str, ndarray]

PIXEL, LEVEL = "moved by a pixel", "changed by one level in 255"
"""The two least changes of an input, as a report words them."""
_ABOUT_THE_PICTURE = ("im_shape", "im_size", "scale_factor")


class Input(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str

    def takes(self, array: ndarray) -> bool:
        sizes = zip(self.shape, array.shape)
        return array.ndim == len(self.shape) and all(own in (-1, size) for own, size in sizes)

    def __str__(self) -> str:
        return f"{self.name!r} of shape {list(self.shape)}"


class PictureInput:
    """The input of a model that takes the picture. Any others describe that picture."""

    def __init__(self, inputs: Sequence[Input]) -> None:
        own = [each for each in inputs if each.name not in _ABOUT_THE_PICTURE]
        if len(own) != 1 or len(own[0].shape) != 4:
            raise ValueError(
                f"The model takes {', '.join(map(str, inputs))}, which a picture alone does not "
                "give. Save each example's inputs with numpy.savez, under those names, and give "
                "the folder of these files."
            )
        self.inputs, self.input = inputs, own[0]
        _, first, *_, last = shape = self.input.shape
        self.is_channels_last = first not in (1, 3) and last in (1, 3, 4)
        self.is_grey = (last if self.is_channels_last else first) == 1
        sides = shape[1:3] if self.is_channels_last else shape[2:]
        self.fixed_size = tuple(side if side > 0 else None for side in sides)

    def feeds(self, picture: Picture, original_size: tuple[int, ...]) -> Feeds:
        arrays = {
            self.input.name: np.moveaxis(picture.pixels, 2, 2 if self.is_channels_last else 0),
            "im_shape": np.array(picture.im_shape or original_size),
            "im_size": np.array(original_size),
            "scale_factor": np.array(picture.scale_factor),
        }
        count = max(self.input.shape[0], 1)
        feeds = {x.name: np.stack([arrays[x.name]] * count) for x in self.inputs}
        feeds = {x.name: np.ascontiguousarray(feeds[x.name], x.dtype) for x in self.inputs}
        for each in self.inputs:
            if not each.takes(feeds[each.name]):
                shape = list(feeds[each.name].shape)
                raise ValueError(f"it gives the shape {shape}, but the model takes {each}")
        return feeds


def _moved(array: ndarray, axes: tuple[int, int]) -> ndarray:
    """Down and to the right. The first row and column repeat."""
    for axis in axes:
        array = array.take(np.maximum(np.arange(array.shape[axis]) - 1, 0), axis)
    return array


def _noisy(array: ndarray, level: float) -> ndarray:
    return array + level * np.random.default_rng(0).integers(-1, 2, array.shape)


@dataclass(frozen=True)
class Example:
    path: Path

    def feeds(self, change: str | None = None) -> Feeds:
        """``change`` is ``PIXEL`` or ``LEVEL``."""
        raise NotImplementedError

    def to_look_at(self, is_original: bool) -> ndarray | None:
        """As the file has it, or as the model gets it. Blue comes first."""
        raise NotImplementedError

    def __str__(self) -> str:
        return str(self.path)


@dataclass(frozen=True)
class PictureExample(Example):
    config: Config
    target: PictureInput
    most_pixels: int | None = None
    """Of a prepared picture with more, the middle is taken."""

    def feeds(self, change: str | None = None) -> Feeds:
        pixels = files.read_picture(self.path, self.target.is_grey)
        if change == PIXEL:
            pixels = _moved(pixels, (0, 1))
        elif change == LEVEL:
            pixels = _noisy(pixels, 1).clip(0, 255).astype(np.uint8)
        try:
            return self.target.feeds(self._prepared(pixels), pixels.shape[:2])
        except ValueError as error:
            raise ValueError(
                f"{self.config.name} does not fit the model. For {self.path.name}, {error}. "
                "Give the config that the model was exported with."
            ) from None

    def _prepared(self, pixels: ndarray) -> Picture:
        picture = self.config.prepare(pixels)
        if not self.most_pixels or picture.height * picture.width <= self.most_pixels:
            return picture
        factor = (self.most_pixels / (picture.height * picture.width)) ** 0.5
        sides = picture.height, picture.width
        return picture.cropped(*(int(side * factor) // 32 * 32 or side for side in sides))

    def to_look_at(self, is_original: bool) -> ndarray:
        if is_original:
            return files.read_picture(self.path)
        return self._prepared(files.read_picture(self.path, self.target.is_grey)).to_look_at()


@dataclass(frozen=True)
class ArrayExample(Example):
    inputs: tuple[Input, ...]
    row: int | None = None
    """The one example to take of the file's batch."""

    def feeds(self, change: str | None = None) -> Feeds:
        stat = self.path.stat()
        feeds = _read_feeds(self.path, self.inputs, (stat.st_mtime_ns, stat.st_size))
        rows = slice(None) if self.row is None else slice(self.row, self.row + 1)
        return {name: _changed(name, x[rows] if x.ndim else x, change) for name, x in feeds.items()}

    def to_look_at(self, is_original: bool) -> ndarray | None:
        for array in self.feeds().values():
            if is_picture_batch(array) and array.shape[1] in (1, 3) and not is_original:
                pixels = np.moveaxis(array[0], 0, 2).astype(np.float32)
                levels = 255 / (np.ptp(pixels) or 1), -pixels.min() * 255 / (np.ptp(pixels) or 1)
                return Picture(pixels, is_rgb=True, to_levels=levels).to_look_at()
        return None

    def __str__(self) -> str:
        return str(self.path) if self.row is None else f"{self.path}[{self.row}]"


def is_picture_batch(array: ndarray) -> bool:
    return array.ndim == 4 and array.dtype.kind == "f" and min(array.shape[2:]) > 4


def _changed(name: str, array: ndarray, change: str | None) -> ndarray:
    if change == PIXEL and is_picture_batch(array):
        return _moved(array, (2, 3))
    if change == LEVEL and array.dtype.kind == "f" and name not in _ABOUT_THE_PICTURE:
        return _noisy(array, np.ptp(array) / 255).astype(array.dtype)
    return array.copy()


@functools.lru_cache(maxsize=2)
def _read_feeds(path: Path, inputs: tuple[Input, ...], version: object) -> Feeds:
    arrays, feeds = files.read_arrays(path), {}
    for index, each in enumerate(inputs):
        array = arrays.get(each.name, arrays.get(f"arr_{index}"))
        if array is None and len(arrays) == len(inputs) == 1:
            (array,) = arrays.values()
        if array is None:
            raise ValueError(
                f"{path} lacks the input {each.name!r}. Save {[x.name for x in inputs]} under "
                "their names with numpy.savez."
            )
        array = array[None] if array.ndim == len(each.shape) - 1 else array
        if not each.takes(array) or not array.size:
            raise ValueError(
                f"{path} has the shape {list(array.shape)}, but the model takes {each}."
            )
        if array.dtype.kind not in "biuf" or not np.isfinite(array).all():
            raise ValueError(f"{each.name!r} in {path} must hold only finite numbers.")
        feeds[each.name] = np.asarray(array, each.dtype, order="C")
        if feeds[each.name].dtype.kind != "f" and (feeds[each.name] != array).any():
            raise ValueError(f"{each.name!r} in {path} has values that do not fit {each.dtype}.")
    return feeds


class Batches(Sequence):
    """Each is a dict of arrays by the names of the inputs, and is read when it is asked for."""

    def __init__(self, examples: Sequence[Example], meaning: Meaning) -> None:
        self.examples, self.meaning = list(examples), meaning

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Batches(self.examples[index], self.meaning)
        return self.examples[index].feeds()

    def __iter__(self) -> Iterator[Feeds]:
        for example in self.examples:
            try:
                yield example.feeds()
            except files.UnreadableError as error:
                warnings.warn(f"Skipped: {error}", stacklevel=2)

    def __repr__(self) -> str:
        return f"<{len(self)} batches>"
