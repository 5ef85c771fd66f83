"""Which of the traced calls of a layer each call of a pass is.

Counting tells, unless training makes calls that evaluation does not, as an auxiliary head that
borrows the model's ReLU does. Those come from other places in the source.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence

from .._compiling import is_tracing
from .._interception import Place, callers
from .._recompute import is_in_recompute
from .._threads import PerThread


class CallOrder:
    made = PerThread(lambda _: 0)
    _seen: PerThread[list[Place | None]] = PerThread(lambda _: [])
    _extras: PerThread[list[bool]] = PerThread(lambda _: [])

    def __init__(self, count: int, places: Sequence[Place] = ()) -> None:
        self._count, self._places = count, list(places)
        self._depth = max(map(len, places), default=0)
        """How many callers, from the innermost, a traced call shares with its self in training."""
        self._is_plain = not places
        """Whether the last training pass made just the traced calls."""
        self._last_extras: list[bool] = []

    def begin(self) -> None:
        self.made, self._seen, self._extras = 0, [], []

    def is_extra(self, is_training: bool) -> bool:
        """For each call of a whole pass, before it is counted."""
        if not is_training or not self._places:
            return False
        if is_tracing():  # A traced program has no places, so it repeats the last eager pass.
            place, done = None, len(self._extras)
            is_extra = done < len(self._last_extras) and self._last_extras[done]
        elif (self._is_plain and self.made < self._count) or is_in_recompute():
            place, is_extra = None, False
        else:
            place = callers(sys._getframe(1))
            is_extra = not self._is_traced(place, self._depth)
        self._seen.append(place)
        self._extras.append(is_extra)
        return is_extra

    def _is_traced(self, place: Place | None, depth: int) -> bool:
        return place is None or any(
            own[:depth] == place[: len(own[:depth])] for own in self._places
        )

    def finish(self, succeeded: bool) -> int:
        """The number of traced calls that the pass made."""
        made, seen, extras = self.made, self._seen, self._extras
        self.begin()
        if not succeeded or not seen or is_tracing():
            return made
        if made < self._count:
            # Training may reach the same calls by another way, so fewer callers must match.
            for depth in reversed(range(self._depth)):
                extras = [not self._is_traced(place, depth) for place in seen]
                if extras.count(False) == self._count:
                    self._depth, made = depth, self._count
                    break
        if made == self._count:
            self._is_plain, self._last_extras = not any(extras), extras
        return made
