"""Choosing one option for each item, for the least total harm within a total size."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

# Below this many partial plans the result is exact.
_MOST_PLANS = 8192


def least_harm(options: Sequence[Sequence[tuple[int, float]]], budget: int) -> list[int]:
    """The index of each item's ``(size, harm)`` option. The smallest options must fit."""
    still_needed = sum(min(size for size, _ in item) for item in options)
    sizes, harms = np.zeros(1, np.int64), np.zeros(1)
    history = []
    for item in options:
        item_sizes, item_harms = (np.array(column) for column in zip(*item))
        still_needed -= item_sizes.min()
        sizes = np.add.outer(sizes, item_sizes).ravel()
        harms = np.add.outer(harms, item_harms).ravel()
        order = np.lexsort((harms, sizes))
        order = order[sizes[order] + still_needed <= budget]
        # A plan is worth keeping only if it does less harm than every smaller one.
        best_so_far = np.minimum.accumulate(harms[order])
        kept = order[np.r_[True, best_so_far[1:] < best_so_far[:-1]]]
        if len(kept) > _MOST_PLANS:
            kept = kept[np.linspace(0, len(kept) - 1, _MOST_PLANS).round().astype(int)]
        sizes, harms = sizes[kept], harms[kept]
        history.append((kept, len(item)))
    plan, choices = len(sizes) - 1, []
    for kept, count in reversed(history):
        plan, choice = divmod(int(kept[plan]), count)
        choices.append(choice)
    return choices[::-1]
