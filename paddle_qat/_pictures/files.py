"""Finding pictures and arrays in a folder, and reading them."""

from __future__ import annotations

import os
import warnings
import zipfile
import zlib
from pathlib import Path

import cv2
import numpy as np
from numpy import ndarray
from PIL import Image

from .._checks import first_few, gist

_ARRAY_SUFFIXES = (".npy", ".npz")
_LARGEST_CHARACTER_FILE = 4 << 20
_FORMATS = ("BMP", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP")
"""Those that each build of OpenCV reads."""


def files_in(path: Path) -> list[Path]:
    """In order of name, with those of subfolders, and without hidden ones."""
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise FileNotFoundError(f"{path} does not exist. Give a folder of pictures.")
    found, seen = [], set()
    for folder, folders, names in os.walk(path, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(x for x in folders if not x.startswith((".", "__MACOSX")))
        found += [Path(folder, name) for name in names if not name.startswith(".")]
    return sorted(found)


def is_array(path: Path) -> bool:
    return path.suffix.lower() in _ARRAY_SUFFIXES


def is_picture(path: Path) -> bool:
    """By its content, whatever its name. Its pixels are not decoded."""
    if not path.is_file():
        return False
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with Image.open(path, formats=_FORMATS) as image:
                image.verify()
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return False
    return True


def warn_of_skipped(paths: list[Path], why: str) -> None:
    if paths:
        names = first_few(map(str, paths), most=10)
        warnings.warn(f"Skipped, as {why}: {names}", stacklevel=2)


class UnreadableError(ValueError):
    """A file is not what it seemed to be."""


def read_picture(path: Path, is_grey: bool = False) -> ndarray:
    """As the suites read it: upright, with 8 bits, blue first, and without its transparency."""
    content = np.fromfile(path, np.uint8)  # On Windows, imread opens only paths in ASCII.
    pixels = cv2.imdecode(content, cv2.IMREAD_GRAYSCALE if is_grey else cv2.IMREAD_COLOR)
    if pixels is None:
        raise UnreadableError(f"{path} is a damaged picture. Remove it.")
    pixels = np.atleast_3d(pixels)
    if (pixels == pixels[0, 0]).all():  # A drawing in one ink lies in the transparency alone.
        with Image.open(path) as image:
            cover = np.asarray(image.convert("RGBA"))[..., 3:] / 255
        if cover.shape[:2] == pixels.shape[:2]:
            paper = 0 if pixels.mean() > 127 else 255
            pixels = (pixels * cover + paper * (1 - cover)).round().astype(np.uint8)
    return pixels


def read_arrays(path: Path) -> dict[str, ndarray]:
    """The one array of a ``.npy`` file is called ``arr_0``, as the first of a ``.npz`` is."""
    try:
        content = np.load(path, allow_pickle=False)
        if isinstance(content, ndarray):
            return {"arr_0": content}
        with content:
            return {name: np.asarray(array) for name, array in content.items()}
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UnreadableError(
            f"{path} holds no plain arrays ({gist(error, 80)}). Save it with numpy.save or savez."
        ) from None


def read_characters(path: Path) -> tuple[str, ...]:
    """A recogniser's, one on each line. A line of one space is a character."""
    if path.stat().st_size > _LARGEST_CHARACTER_FILE:
        raise ValueError(f"{path} is too large for a list of characters.")
    try:
        rows = path.read_text("utf-8-sig").split("\n")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8. Save it as UTF-8.") from None
    if not (found := tuple(filter(None, (x if x == " " else x.strip(" \t") for x in rows)))):
        raise ValueError(f"{path} is empty. List the characters, one on each line.")
    return found
