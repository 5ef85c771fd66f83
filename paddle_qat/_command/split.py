"""Which examples are learned from, chosen on, and reported on."""

from __future__ import annotations

import hashlib
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .._pictures.examples import ArrayExample, Example, PictureExample
from .._pictures.files import UnreadableError

_FEWEST_FILES = 32
"""Of fewer files of arrays, each row is an example."""
_LARGEST_PICTURE = 2_000_000
"""In pixels. A pass takes memory in proportion."""
_SHARES = {"learning": 0.4, "choosing": 0.25, "reporting": 0.35}
_MOST_EXAMPLES = {"learning": 200, "choosing": 300, "reporting": 600}
_MOST_VALUES = {"learning": 6e7, "choosing": 8e7, "reporting": 1.6e8}
"""Of their inputs together, which bounds the time."""


class Split(NamedTuple):
    learning: list[Example]
    choosing: list[Example]
    reporting: list[Example]


def split_examples(
    examples: Sequence[Example],
    held_out: Sequence[Example] | None = None,
    chooses: bool = True,
    fewest: int = 6,
) -> Split:
    """Each example that is used is read once here, so a bad one shows before any long work."""
    seen: set[bytes] = set()
    parts: dict[str, list[Example]] = {} if chooses else {"choosing": []}
    if held_out is not None:
        parts |= _deal(_usable(held_out, seen), ["reporting"])
        # The folder to learn from may hold these too, and more of them than are reported on.
        taken = {example.path.resolve() for example in held_out}
        examples = [example for example in examples if example.path.resolve() not in taken]
    names = [name for name in _SHARES if name not in parts]
    parts |= _deal(_usable(examples, seen), names)
    if len(seen) < fewest or not (parts["learning"] and parts["reporting"]):
        raise ValueError(
            f"Too few pictures: there are {len(seen)} different ones. It takes at least {fewest}, "
            "some to calibrate on and others to judge on. A hundred or more give a firm verdict."
        )
    return Split(**parts)


def _deal(usable: Iterator[tuple[Example, int]], names: list[str]) -> dict[str, list[Example]]:
    """Each goes to the part that is furthest behind its share, until all parts are full."""
    parts: dict[str, list[Example]] = {name: [] for name in names}
    sizes = dict.fromkeys(names, 0)
    for example, size in usable:
        name = min(sizes, key=lambda name: (len(parts[name]) + 0.5) / _SHARES[name])
        parts[name].append(example)
        sizes[name] += size
        if len(parts[name]) == _MOST_EXAMPLES[name] or sizes[name] > _MOST_VALUES[name]:
            del sizes[name]
        if not sizes:
            break
    return parts


def _usable(examples: Sequence[Example], seen: set[bytes]) -> Iterator[tuple[Example, int]]:
    """In random order, with their sizes. A copy is left out, or it could be on two sides."""
    if len(examples) < _FEWEST_FILES:
        examples = [row for example in examples for row in _rows_of(example)]
    for index in np.random.default_rng(0).permutation(len(examples)):
        example, digest = _bounded(examples[index]), hashlib.sha256()
        try:
            arrays = example.feeds().values()
        except UnreadableError as error:
            warnings.warn(f"Skipped: {error}", stacklevel=2)
            continue
        for array in arrays:
            digest.update(array.tobytes())
        if digest.digest() not in seen:
            seen.add(digest.digest())
            yield example, sum(array.size for array in arrays)


def _bounded(example: Example) -> Example:
    if not isinstance(example, PictureExample):
        return example
    is_free = len(example.target.inputs) == 1 and not any(example.target.fixed_size)
    return replace(example, most_pixels=_LARGEST_PICTURE) if is_free else example


def _rows_of(example: Example) -> list[Example]:
    if not isinstance(example, ArrayExample) or any(x.shape[:1] != (-1,) for x in example.inputs):
        return [example]
    try:
        count, *others = {len(array) for array in example.feeds().values()}
    except UnreadableError:
        return [example]
    return [example] if others else [replace(example, row=row) for row in range(count)]
