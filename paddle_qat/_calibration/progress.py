"""The progress bar of a step, which shows only if the step takes a while."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tqdm.auto import tqdm


def progress(items: Iterable[Any] | None, step: str, total: int | None = None) -> tqdm:
    return tqdm(items, step, total, leave=False, delay=2)
