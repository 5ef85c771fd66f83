"""The names of a file's outputs, and their order."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import paddle

from .._paddle.programs import Names


def _leaves(structure: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """In the order that ``forward`` wrote them, each with the keys that lead to it."""
    if isinstance(structure, dict) or hasattr(structure, "_fields"):
        items = structure if isinstance(structure, dict) else structure._asdict()
        for name, item in items.items():
            outer = key or ("" if isinstance(name, str) else "output")
            yield from _leaves(item, f"{outer}_{name}" if outer else name)
    elif isinstance(structure, (list, tuple)):
        for index, item in enumerate(structure):
            yield from _leaves(item, key and f"{key}_{index}")
    elif structure is not None:
        yield key, structure


def name_outputs(
    outputs: Any, given: Sequence[str] | None, input_names: list[str]
) -> dict[str, int]:
    """Each name in the file's order, with its tensor's place in ``paddle.utils.flatten``."""
    flat = paddle.utils.flatten(outputs)
    numbers = iter(range(len(flat)))
    places = paddle.utils.pack_sequence_as(
        outputs, [y if y is None else next(numbers) for y in flat]
    )
    keys, taken = {place: key for key, place in _leaves(places)}, Names(input_names)
    if given is None:
        return {taken.claim(keys[place] or f"output_{place}"): place for place in sorted(keys)}
    if len(given) != len(keys):
        raise ValueError(
            f"output_names has {len(given)} names, but the model has {len(keys)} outputs. "
            "Give one name for each output."
        )
    if shared := set(given) & set(input_names):
        raise ValueError(f"output_names must differ from the inputs' names, but {shared} do not.")
    by_key = {key: place for place, key in reversed(keys.items()) if key in given}
    others = (place for place in keys if place not in by_key.values())
    return {taken.claim(name): by_key[name] if name in by_key else next(others) for name in given}
