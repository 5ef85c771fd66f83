"""Which of the traced calls of a layer each call is, so that it gets that call's ranges.

A call is known by its place in the source, and by its turn among the calls from that place. One
that the trace did not see has no ranges: another call's could clip it.
"""

from __future__ import annotations

import functools
import itertools
import sys
from collections import Counter
from collections.abc import Sequence
from types import FrameType
from typing import Any

from .._paddle.compiling import is_tracing
from .._paddle.interception import CallSite, callers, users_frames
from .._paddle.recompute import is_in_recompute
from .._paddle.statements import leads_to, statements
from .._paddle.threads import PerThread
from .control_flow import finds_by_statement, take_turn

_ALONE = "alone"


class CallOrder:
    _turns: PerThread[Counter[CallSite]] = PerThread(lambda _: Counter())
    _script: PerThread[list[int | None]] = PerThread(lambda _: [])
    _strays: PerThread[Counter[CallSite]] = PerThread(lambda _: Counter())
    _caller: PerThread[FrameType | None] = PerThread(lambda _: None)
    """Outside a pass, the frame whose calls are being counted."""

    def __init__(self, count: int, places: Sequence[CallSite] = ()) -> None:
        self._count, self._places = count, list(places)

    @functools.cached_property
    def _calls_from(self) -> dict[CallSite, list[int]]:
        """The longest places first."""
        places = self._places or [()] * self._count
        return {
            place: [index for index, own in enumerate(places) if own == place]
            for place in sorted(places, key=len, reverse=True)
        }

    @functools.cached_property
    def _scripts(self) -> dict[Any, list[int | None]]:
        """The last eager pass of each mode. A traced program has no places, so it repeats that."""
        return {}

    @functools.cached_property
    def _aliases(self) -> dict[CallSite, CallSite]:
        """Loops that training runs in place of a traced one, as a head that is written twice."""
        return {}

    def begin(self) -> None:
        self._turns, self._script, self._strays = Counter(), [], Counter()
        self._caller = None

    def find(self, is_training: bool | None) -> int | None:
        """``is_training`` is ``None`` outside a pass of the whole model."""
        script = self._script
        if is_tracing() and finds_by_statement() and self._places:
            script.append(self._by_statement())
        elif is_tracing():
            known = self._scripts.get(_ALONE if is_training is None else is_training)
            known = known or [*range(self._count)]
            script.append(known[len(script) % len(known)])
        else:
            script.append(self._by_place(is_training))
        index = script[-1]
        if is_training is None and len(script) == 64 * self._count:  # No pass ends it.
            script.clear()
        return index

    def _by_statement(self) -> int | None:
        way = statements(sys._getframe())
        places = [place for place in self._calls_from if leads_to(place, way, is_whole=False)]
        if not places:
            return None
        self._turns[places[0]] += 1
        calls = sorted(index for place in places for index in self._calls_from[place])
        return take_turn(calls, self._turns[places[0]] - 1)

    def _by_place(self, is_training: bool | None) -> int | None:
        here = callers(sys._getframe(), max(len(next(iter(self._calls_from))), 1))
        place = next((own for own in self._calls_from if here[: len(own)] == own), None)
        if is_training is None:
            if not place:
                return None
            *_, caller = itertools.islice(users_frames(sys._getframe()), len(place))
            if caller is not self._caller:
                self._turns, self._caller = Counter(), caller
        if place is None and is_training:
            if is_in_recompute():  # The trace came without it, and so by another way.
                return next((i for i in range(self._count) if i not in self._script), None)
            self._strays[here] += 1
            place = self._aliases.get(here)
        if place is None:
            return None
        self._turns[place] += 1
        calls, turn = self._calls_from[place], self._turns[place]
        return calls[turn - 1] if turn <= len(calls) else None

    def finish(self, is_training: bool | None) -> bool:
        """Whether the calls since ``begin`` were other ones than those that have ranges."""
        script, strays, turns = self._script, self._strays, self._turns
        self.begin()
        if not script or finds_by_statement():
            return False
        self._scripts[_ALONE if is_training is None else is_training] = script
        idle = [place for place in self._calls_from if not turns[place]]
        loops = [place for place in strays if place not in self._aliases]
        if len(idle) == len(loops) == 1 and 1 < strays[loops[0]] == len(self._calls_from[idle[0]]):
            self._aliases[loops[0]] = idle[0]
            return False
        is_whole = set(script) >= set(range(self._count))
        return not is_whole or (None in script and not is_training)
