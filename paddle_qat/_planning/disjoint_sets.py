"""Union-find."""

from __future__ import annotations


class DisjointSets:
    def __init__(self) -> None:
        self._parents: dict[int, int] = {}

    def find(self, item: int) -> int:
        while (parent := self._parents.get(item, item)) != item:
            self._parents[item] = self._parents.get(parent, parent)
            item = parent
        return item

    def join(self, first: int, second: int) -> None:
        self._parents[self.find(first)] = self.find(second)
