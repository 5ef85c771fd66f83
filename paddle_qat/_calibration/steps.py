"""The steps of ``calibrate`` that follow the ranges. Each is kept only if it helps.

A distance is the error of the model's scores over their spread. The repairs come cheapest first,
and only for a model that is far from float, so a healthy one stays wholly on integers.
"""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable
from itertools import accumulate

from paddle import Tensor, nn

from .._checks import first_few
from .._paddle.snapshot import Snapshot
from .._runtime.input_mean import InputMean
from .._runtime.modes import sites_of
from .._runtime.site import Site
from ..wrappers._weighted import WeightedWrapper
from .bias_correction import BiasCorrection
from .distance import FloatDistance
from .equalising import propose_gains
from .held_statistics import decide_on_statistics
from .layer_rounding import offset_of
from .pieces import MOST_JUDGED, PIECE_COST, Piece, examples, hold_out, joined, within
from .ranges import Ranges, plugins_of
from .refitting import refit
from .scores import Scores

COST_TO_CORRECT, _COST_FOR_GAINS = 1.6e8, 8e7
_HEALTHY, _AILING, _FAR, _FAR_AT_LOW_BITS = 0.04, 0.1, 0.25, 0.5
"""Distances: nothing is tried below the first, and nothing is left float below the second."""
_NOT_WORSE, _BETTER, _MUCH_BETTER = 1.3, 0.95, 0.7
"""What a step may multiply the distance by. Few pieces show a small change only roughly."""
_OUTSIZE = 0.38
"""Of the distance, what one site gives alone: a seventh of the squared error."""
_LEAST_BENEFIT, _DEEP, _BATCH = 2.0, 16, 16
_COSTLY = 1e8
"""With more data to fit to, a trial takes many seconds, so only a model far from float gets all."""


class Steps:
    def __init__(
        self, model: nn.Layer, pieces: list[Piece], method: str, percentile: float
    ) -> None:
        self._model, self._method, self._percentile = model, method, percentile
        self.fitting, held_out = hold_out(model, pieces)
        self.scores = Scores(model, pieces[0].call) if pieces else None
        self._held_out = FloatDistance(model, self.scores, [piece.call for piece in held_out])
        # A repair cannot fit itself to the data, so a small model may show it more.
        others = [piece for piece in self.fitting if not any(piece is x for x in held_out)]
        more = within(held_out + others, PIECE_COST)[:MOST_JUDGED]
        is_same = len(more) <= len(held_out)
        self._wider = self._held_out if is_same else FloatDistance(model, self.scores, more)
        self._unseen_first, self._sites = held_out + others, sites_of(model)
        self._coarse = [site for site in self._sites if site.info.bits < 8]
        self._correction = BiasCorrection(model, joined(model, self.fitting, COST_TO_CORRECT))

    def _snapshot(self, layers: list[WeightedWrapper]) -> Snapshot:
        """Of all that steps change, with the weights of ``layers``."""
        means = [x for x in self._model.sublayers() if isinstance(x, InputMean)]
        parts = [*self._sites, *plugins_of(self._model), *means]
        tensors = [
            x for part in parts for x in (*part._buffers.values(), *part._parameters.values())
        ]
        return Snapshot(parts, [x for x in (*tensors, *overwritten(layers)) if x is not None])

    def _try(
        self,
        step: Callable[[], object],
        distance: Callable[[], float],
        before: float,
        most: float,
        layers: list[WeightedWrapper] | None = None,
    ) -> float:
        """Returns the distance that the model is left at."""
        earlier = self._snapshot(layers or [])
        if step() is not False and (after := distance()) <= before * most:
            return after
        earlier.restore()
        return before

    def finish(self, ranges: Ranges | None, compensated: list[WeightedWrapper]) -> float:
        """``ranges`` may be chosen in other ways. Returns the distance."""
        start = self._snapshot([])
        # Below 8 bits, the error is the grid's, and rounding weights well is the remedy.
        distance = self._held_out.distance() if compensated else self._correct_biases()
        if distance > _HEALTHY:
            corrected, unrepaired = self._snapshot([]), distance
            to_beat = math.inf if compensated else self._wider.distance()
            start.restore()
            is_changed = self._repair(ranges, to_beat)
            if is_changed and not compensated:
                distance = self._correct_biases()
            if not is_changed or distance > unrepaired * _NOT_WORSE:
                corrected.restore()
                distance = unrepaired
        if not compensated:
            return distance
        before = self._held_out.distance()
        distance = self._try(lambda: self._round(compensated), self._held_out.distance, before, 1)
        return distance if distance < before else self._correct_biases()

    def _correct_biases(self) -> float:
        measure = self._held_out.distance
        after = self._try(self._correction.apply, measure, before := measure(), _NOT_WORSE)
        # Hidden scores are too rough a guide here: a detector's map got worse as they got better.
        if after < before or (self.scores is not None and self.scores.flattened):
            return after
        # Clipping what the output ignores, such as padding, shifts the inputs' means harmlessly.
        return self._try(self._correction.apply_means, measure, after, 1)

    def _round(self, layers: list[WeightedWrapper]) -> None:
        self._correction.apply_means()
        refit(self._model, layers, self.fitting)
        self._correction.apply()

    def _repair(self, ranges: Ranges | None, corrected: float) -> bool:
        """Whether anything changed. ``corrected`` is what bias correction alone reaches."""
        weights = [site for site in self._coarse if site.info.role == "weight"]

        def measure() -> float:
            return self._wider.distance(weights)

        first = distance = measure()
        for method in ("mse", "minmax") if ranges and distance > _HEALTHY else ():
            if ranges and method != self._method:
                step = functools.partial(ranges.choose_again, method)
                most = _MUCH_BETTER * min(corrected / distance, 1) if distance else 0
                distance = self._try(step, measure, distance, most)
        before_gains = distance
        if distance > _HEALTHY:
            distance = self._try(lambda: self.equalise(True), measure, distance, _BETTER)

        def measure_fine() -> float:  # What low bits cost was asked for.
            return self._wider.distance(self._coarse)

        is_costly = sum(piece.cost for piece in self.fitting) > _COSTLY
        start = fine = distance if weights == self._coarse else measure_fine()
        worth_a_trial = _FAR if distance < before_gains else 1.5 * _AILING
        if min(fine, corrected) > (worth_a_trial if is_costly else _HEALTHY):
            fine = self._try(lambda: self.equalise(False), measure_fine, fine, _MUCH_BETTER)
        if min(fine, corrected) > 1.5 * _AILING:
            fine = self._try(self._float_between_linears, measure_fine, fine, _BETTER)
        # In a deep model, healthy sites add up to more.
        is_deep = sum(site.info.role == "weight" for site in self._sites) >= _DEEP
        if min(fine, corrected) > (_FAR if is_costly or is_deep else _AILING):
            fine = self._try(lambda: self._leave_float(fine), measure_fine, fine, _MUCH_BETTER)
        return distance < first or fine < start

    def _float_between_linears(self) -> bool:
        """A deep transformer adds up the small errors of hundreds of sites that no Linear needs."""
        layers = [x for x in self._model.sublayers() if isinstance(x, WeightedWrapper)]
        others = [layer for layer in layers if not isinstance(layer, nn.Linear)]
        needed = {call.source for layer in layers for call in layer._ports.calls}
        needed |= {site for layer in others for site in layer._ports.sites()}
        sites = [site for site in self._suspects() if site.info.role != "weight"]
        sites = [site for site in sites if site not in needed]
        if len(layers) < _DEEP or len(others) > len(layers) // 8 or not sites:
            return False
        for site in sites:
            site.repair("left_float", 1)
        return True

    def _suspects(self) -> list[Site]:
        return [x for x in self._sites if x.can_repair("left_float") and not x.is_chosen]

    def equalise(self, only_free: bool) -> bool:
        calls = within(self.fitting, _COST_FOR_GAINS)
        proposals = propose_gains(self._model, calls, only_free)
        least = 1 if only_free else _LEAST_BENEFIT
        sites = [site for site, proposal in proposals.items() if proposal.benefit > least]
        if not sites:
            return False
        for site in sites:
            site.repair("log_gains", proposals[site].log_gains)
        readers = [
            layer._sub_layers["weight_site"]
            for layer in self._model.sublayers(include_self=True)
            if isinstance(layer, WeightedWrapper) and layer._ports.calls[0].source in sites
        ]
        ranges = Ranges(self._model, self._method, [*sites, *readers])
        ranges.count(piece.call for piece in self.fitting)
        ranges.weigh(self.fitting, self.scores, [])
        ranges.choose(self._percentile)
        return True

    def _leave_float(self, distance: float) -> bool:
        suspects = self._suspects()
        others = [site for site in self._sites if site not in suspects]
        room, start = min(max(4, len(suspects) // 16), len(suspects) - 1), distance
        while distance > _HEALTHY and room > 0:
            on = [site for site in suspects if site.is_on]
            found = self._wider.culprits(on, others, distance * _OUTSIZE)[:room]
            after = self._wider.distance([*self._coarse, *found]) if found else distance
            if after >= distance * _BETTER:
                break
            for site in found:
                site.repair("left_float", 1)
            distance, room = after, room - len(found)
        return distance < start

    def adapt(self, layers: list[WeightedWrapper], is_rounded: bool, distance: float) -> float:
        """All that ``adapt_weights`` adds, and if that does not help, the rounding alone."""

        def round_evenly() -> bool:
            if not self.equalise(True):
                return False
            self._round(layers)
            return True

        after = self._try(round_evenly, self._held_out.distance, distance, _BETTER, layers)
        if after < distance or is_rounded:
            return after
        return self._try(
            lambda: self._round(layers), self._held_out.distance, distance, _BETTER, layers
        )

    def hold_statistics(self) -> None:
        if any(site.can_repair("holds_statistics") for site in self._sites):
            counts = accumulate(examples([piece]) for piece in self._unseen_first)
            enough = 1 + sum(count < _BATCH for count in counts)
            batch = joined(self._model, self._unseen_first[:enough], COST_TO_CORRECT)
            decide_on_statistics(self._model, self.scores, batch)

    def warn_if_far(self, distance: float) -> None:
        if distance <= (_FAR_AT_LOW_BITS if self._coarse else _FAR):
            return
        on = [site for site in self._sites if site.is_on]
        worst = self._wider.culprits(on, [], max(self._wider.distance(), _FAR) * 0.7)
        where = "No one site causes that. Call"
        if worst:
            where = (
                f"Most harm is done at {first_few(str(site.info) for site in worst)}. Give those "
                "more bits or skip them with a Rule, call"
            )
        warnings.warn(
            f"After calibrate, the model's error is still {distance:.0%} of the spread of its "
            f"float outputs. {where} paddle_qat.finetune(model, batches), or train it, before you "
            "ship it.",
            stacklevel=3,
        )


def overwritten(layers: list[WeightedWrapper]) -> list[Tensor]:
    """The model's own parameters that adapting those layers writes to."""
    own = [x for x in layers if not x._sub_layers["weight_site"].can_repair("compensation")]
    return [x for layer in own for x in (layer.weight, offset_of(layer)) if x is not None]
