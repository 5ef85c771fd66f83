"""Whether training must keep the BatchNorm statistics that low-bit weights were rounded for.

Their rounding errors cancel only on the inputs that they were fitted to. Batches with other
statistics move those inputs, and such weights need thousands of steps to follow.
"""

from __future__ import annotations

import warnings

from paddle import nn

from .._paddle.layers import is_batch_norm
from .._paddle.ranks import gather_objects, replica_groups
from .._runtime.modes import sites_of
from .batches import Arguments
from .distance import FloatDistance
from .pieces import main_shape
from .scores import Scores

_WORSE, _HARMLESS = 1.25, 0.1
"""A ratio of distances from float, and a distance."""


def decide_on_statistics(model: nn.Layer, scores: Scores | None, call: Arguments | None) -> None:
    sites = sites_of(model)
    holders = [site for site in sites if site.can_repair("holds_statistics")]
    if not holders:
        return
    for site in holders:
        site.repair("holds_statistics", 0)
    norms = [layer for layer in model.sublayers() if is_batch_norm(layer)]
    is_trained = any(bool(norm._mean.astype("float32").abs().max() > 0) for norm in norms)
    can_tell = call is not None and sum(main_shape(call)[:1]) > 1 and is_trained
    can_tell = can_tell and any(site.repairs.is_compensated for site in sites)
    if not all(gather_objects(can_tell, replica_groups())) or call is None:
        return
    activations = [site for site in sites if site.info.role != "weight"]  # Their ranges follow.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "When training, we now always track")
        kept, moving = (
            FloatDistance(model, scores, [call], training).distance(activations)
            for training in ((), norms)
        )
    for site in holders:
        site.repair("holds_statistics", moving > max(kept * _WORSE, _HARMLESS))
