"""Which of the traced calls of a layer each call of a pass is.

Counting tells, unless training makes calls that evaluation does not, as an auxiliary head that
borrows the model's ReLU does. Those come from other places in the source.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence

from .._paddle.compiling import is_tracing
from .._paddle.interception import Place, callers
from .._paddle.recompute import is_in_recompute
from .._paddle.threads import PerThread


class CallOrder:
    made = PerThread(lambda _: 0)
    _seen: PerThread[list[Place | None]] = PerThread(lambda _: [])

    def __init__(self, count: int, places: Sequence[Place] = ()) -> None:
        self._count, self._places = count, list(places)
        self._depth: int | None = None
        """Once training has made extra calls: how many callers, from the innermost, tell them."""
        self._is_plain = False
        """Whether the last training pass made just the traced calls, so places need no look."""
        self._last_extras: list[bool] = []

    def begin(self) -> None:
        self.made, self._seen = 0, []

    def is_extra(self, is_training: bool) -> bool:
        """For each call of a whole pass, before it is counted."""
        if not is_training or not self._places:
            return False
        seen, is_over = self._seen, self.made == self._count
        if is_tracing():  # A traced program has no places, so it repeats the last eager pass.
            seen.append(None)
            return len(seen) <= len(self._last_extras) and self._last_extras[len(seen) - 1]
        is_skipped = (self._is_plain and not is_over) or is_in_recompute()
        seen.append(None if is_skipped else callers(sys._getframe(1)))
        if self._depth is not None:
            return not self._is_traced(seen[-1], self._depth)
        return is_over and not all(self._is_traced(place, None) for place in seen)

    def _is_traced(self, place: Place | None, depth: int | None) -> bool:
        return place is None or any(
            own[:depth] == place[: len(own[:depth])] for own in self._places
        )

    def finish(self, succeeded: bool) -> int:
        """The number of traced calls that the pass made."""
        made, seen = self.made, self._seen
        self.begin()
        if not succeeded or all(place is None for place in seen):
            return made
        self._is_plain = len(seen) == made == self._count
        if self._is_plain:
            self._last_extras = []
            return made
        # Training may reach the same calls by another way, and then fewer callers match.
        for depth in range(max(map(len, self._places)), 0, -1):
            extras = [not self._is_traced(place, depth) for place in seen]
            if extras.count(False) == self._count:
                self._depth, self._last_extras = depth, extras
                return made
        return len(seen)
