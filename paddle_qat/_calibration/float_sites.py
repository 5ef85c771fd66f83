"""The step that leaves float the few sites which alone keep a model far from its float self."""

from __future__ import annotations

import math
from collections.abc import Container

from paddle import nn

from .._runtime.modes import sites_of
from .distance import FloatDistance
from .harm import harm_by_site
from .pieces import Piece

_AILING = 0.1
"""A distance. A model that is nearer stays wholly on integers."""
_OUTSIZE = 0.04**2
"""The harm that is worth a float site, which also makes the layers beside it float."""
_SHARE_OF_WEIGHTS, _FEW_WEIGHTS = 0.02, 1 << 16
"""A larger weight would swell the file, and stays on integers."""
_PIECES = 3
_MUCH_BETTER = 0.7
"""What the sites must multiply the distance by."""


def leave_float(
    model: nn.Layer,
    pieces: list[Piece],
    distance: FloatDistance,
    before: float,
    spared: Container[nn.Layer] = (),
) -> float:
    """From the distance ``before``. Returns the distance that it leaves.

    Only the harm of sites with 8 bits counts, since what fewer cost was asked for.
    """
    sites = sites_of(model)
    coarse = [site for site in sites if site.info.bits < 8]
    suspects = [site for site in sites if site.can_repair("left_float") and not site.is_chosen]
    sizes = {
        site: math.prod(site.info.weight_shape or ())
        for site in sites
        if site.info.role == "weight"
    }
    most = max(_SHARE_OF_WEIGHTS * sum(sizes.values()), _FEW_WEIGHTS)
    suspects = [site for site in suspects if sizes.get(site, 0) <= most and site not in spared]
    if before <= _AILING or len(suspects) < 2:
        return before
    harms = harm_by_site(model, pieces[:_PIECES], distance)
    rest = whole = sum(harms[site] for site in sites if site not in coarse and site not in spared)
    found = []
    for site in sorted(suspects, key=harms.__getitem__, reverse=True)[:-1]:
        if harms[site] < max(_OUTSIZE, rest / 8):
            break
        rest -= harms[site]
        found.append(site)
    if rest >= whole * _MUCH_BETTER**2:
        return before
    # Harm is an estimate for small errors, so the held-out data has the last word.
    for site in found:
        site.repair("left_float", True)
    if (after := distance.measure()) <= before * (1 if coarse else _MUCH_BETTER):
        return after
    for site in found:
        site.repair("left_float", False)
    return before
