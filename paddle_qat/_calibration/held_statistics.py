"""Training keeps the BatchNorm statistics that a trained model was calibrated with.

Gains, ranges and the rounding of weights were all fitted to the values that those statistics give.
A batch's own statistics move those values, and at low bits the model takes thousands of steps to
recover. A model whose statistics were never trained still has to learn them.
"""

from __future__ import annotations

from paddle import nn

from .._paddle.layers import is_batch_norm, moving_statistics
from .._runtime.modes import sites_of


def hold_statistics(model: nn.Layer) -> None:
    norms = [layer for layer in model.sublayers() if is_batch_norm(layer)]
    for site in sites_of(model):
        if site.can_repair("holds_statistics"):
            means = (moving_statistics(norm)[0].astype("float32") for norm in norms)
            site.repair("holds_statistics", any(bool(mean.abs().max() > 0) for mean in means))
