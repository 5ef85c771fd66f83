"""The data of one call: read once, without bad batches, cut into pieces, and a part held out."""

from __future__ import annotations

import math
import warnings
from typing import Any

import numpy as np
from paddle import nn

from .._checks import first_few
from .._paddle.ranks import gather_objects, replica_groups
from .._paddle.structure import Path, as_array, is_float_tensor, tensors_in
from .batches import MOST_BYTES, Arguments, Spool, bytes_of, calls_from, count_of
from .pieces import PIECE_COST, Cutter, Piece, cost_per_byte, main_shape
from .progress import progress

_ODD_RATIO, _ODD_SHARE = 32.0, 0.1
"""So few batches, with peaks so many times above all others, are a mistake. More of them are the
signal, as speech is among silence."""
_HELD_OUT_SHARE, _MOST_HELD_OUT, _COST_TO_HOLD_OUT, _COST_UNCUT = 10, 8, 6e7, 2e8

Peaks = dict[Path, float]


class Sample:
    def __init__(
        self,
        model: nn.Layer,
        batches: Any,
        keeps_odd: bool = False,
        piece_cost: float | None = None,
    ) -> None:
        spool, numbers, peaks = _read(model, batches)
        odd = set() if keeps_odd else _odd(peaks)
        bad = odd | _not_finite(peaks)
        if bad and len(bad) < len(spool):
            _warn_of(sorted(numbers[index] for index in bad), bool(odd))
            spool = spool.part(index for index in range(len(spool)) if index not in bad)
        self.batches = spool
        """In the order in which they came."""
        rate, cutter = cost_per_byte(model, spool[0]), Cutter(model)
        self.costs: list[float] = []
        pieces = []
        for index, call in enumerate(spool):
            self.costs.append(rate * bytes_of(call))
            regions, cost = cutter.regions(call, self.costs[-1], piece_cost or PIECE_COST)
            is_empty = 0 in main_shape(call)
            pieces += [] if is_empty else [Piece(spool, index, each, cost) for each in regions]
        self.pieces = [pieces[at] for at in np.random.default_rng(0).permutation(len(pieces))]
        """In random order, as are the two parts of them."""
        self.fitting, self.held_out = _hold_out(self.pieces, cutter)

    def uncut(self, pieces: list[Piece]) -> list[Piece]:
        """The whole examples that they are tiles of, for a pass without backward.

        Ranges come from whole inputs. A tile may lack what the model looks for, and then gives
        values that no whole input does.
        """
        found: dict[tuple[int, int], Piece] = {}
        room = _COST_UNCUT
        for index, piece in enumerate(pieces):
            key = -1, index
            if len(piece.region) > 1:
                rows, size = piece.region[0], main_shape(self.batches[piece.number])[0]
                cost = self.costs[piece.number] * len(range(size)[rows]) / size
                if cost <= _COST_TO_HOLD_OUT:
                    key, piece = (
                        (piece.number, rows.start),
                        piece._replace(region=(rows,), cost=cost),
                    )
            room -= 0 if key in found else found.setdefault(key, piece).cost
            if room < 0:
                break
        return list(found.values())

    @property
    def example(self) -> Arguments:
        """A whole batch."""
        return self.batches[self.pieces[0].number if self.pieces else 0]


def _read(model: nn.Layer, batches: Any) -> tuple[Spool, list[int], list[Peaks]]:
    """Of more than the disk should hold, batches from all over."""
    spool = Spool(place=next((p.place for p in model.parameters()), None))
    count, numbers, peaks, kept = count_of(batches), [], [], 0
    for number, call in enumerate(progress(calls_from(model, batches), "read batches", count)):
        if count is None or len(spool) < 2 or kept <= MOST_BYTES * (number + 1) / count:
            spool.append(call)
            numbers.append(number)
            peaks.append(_peaks_of(call))
            kept += bytes_of(call)
    return spool, numbers, peaks


def _peaks_of(call: Arguments) -> Peaks:
    inputs = tensors_in(call).items()
    return {
        at: float(np.abs(as_array(x)).max(initial=0))
        for at, x in inputs
        if is_float_tensor(x) and x.size
    }


def _by_input(peaks: list[Peaks]) -> dict[Path, list[float]]:
    """Of all ranks."""
    everyone = [each for rank in gather_objects(peaks, replica_groups()) for each in rank]
    return {at: [each[at] for each in everyone if at in each] for at in set().union(*peaks)}


def _not_finite(peaks: list[Peaks]) -> set[int]:
    """An input that mostly holds NaN or infinity is meant to, as a mask is."""
    return {
        index
        for at, found in _by_input(peaks).items()
        if 2 * np.isfinite(found).sum() >= len(found)
        for index, own in enumerate(peaks)
        if not math.isfinite(own.get(at, 0))
    }


def _odd(peaks: list[Peaks]) -> set[int]:
    odd: set[int] = set()
    for at, found in _by_input(peaks).items():
        if len(sizes := sorted(peak for peak in found if 0 < peak < math.inf)) > 2:
            bound = _ODD_RATIO * sizes[-1 - max(int(len(sizes) * _ODD_SHARE), 1)]
            odd |= {index for index, own in enumerate(peaks) if bound < own.get(at, 0) < math.inf}
    return odd


def _warn_of(numbers: list[int], are_odd: bool) -> None:
    cause = "NaN or infinity"
    if are_odd:
        cause = (
            f"values over {_ODD_RATIO:.0f} times those of the other batches, or {cause}. Check "
            "that all are normalised alike. If such values are real, calibrate with method='minmax'"
        )
    warnings.warn(
        f"Batches were left out (number {first_few(map(str, numbers))}), since they hold {cause}.",
        stacklevel=5,
    )


def _hold_out(pieces: list[Piece], cutter: Cutter) -> tuple[list[Piece], list[Piece]]:
    """Pieces to fit to, and a tenth to judge the fit on. A lone example serves for both."""
    wanted = min(sum(piece.cost for piece in pieces) / _HELD_OUT_SHARE, _COST_TO_HOLD_OUT)
    fitting, held = list(pieces), list[Piece]()
    # One tile of a page may be blank, and then has no spread to measure against.
    least = max(min(len(pieces) // 7, _MOST_HELD_OUT // 2), 1)
    while fitting and len(held) < _MOST_HELD_OUT:
        if len(held) >= least and 2 * wanted <= fitting[-1].cost:
            break
        last = fitting.pop()
        size = sum(main_shape(last.call)[:1])
        count = math.ceil(size * wanted / last.cost) if last.cost else 1
        if 0 < count < size and not cutter.is_masked and cutter.takes(last.call, [count]):
            fitting.insert(0, last.examples(count, size))
            last = last.examples(0, count)
        held.append(last)
        wanted -= last.cost
    return (fitting or held), held
