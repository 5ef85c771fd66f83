"""The keys and ranges of checkpoints from Paddle's built-in and from PaddleSlim."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy import ndarray
from paddle import nn

from ..quantizers import MinMax, MovingAverage, Quantizer

# Where the built-in keeps what, and where a site does.
_THEIR_SLOTS = {
    "_fake_quant_input": "input_site.quantizer",
    "_fake_quant_weight": "weight_site.quantizer",
    "_fake_quant_output": "output_site.quantizer",
    "_act_preprocess": "input_site.preprocess",
    "_weight_preprocess": "weight_site.preprocess",
}
SAME_SETTINGS = "Use QAT, PTQ, ImperativeQuantAware or slim.QAT, with the original settings"


def our_name(key: str, layers: Mapping[str, nn.Layer]) -> str:
    parts: list[str] = []
    for part in key.split("."):
        # The built-in nests each layer in another, unless the user's own has this name.
        if part != "_layer" or ".".join([*parts, part]) in layers:
            parts.append(_THEIR_SLOTS.get(part, part))
    return ".".join(parts)


def their_range(
    owner: str, quantizer: Any, key: str, arrays: dict[str, ndarray], problems: list[str]
) -> dict[str, ndarray]:
    """The state of our quantizer from the built-in's entries beside ``key``."""
    prefix = key.rpartition(".")[0]
    if quantizer is None:
        return {}
    scale, weight = arrays.get(f"{prefix}._scale"), arrays.get(f"{prefix}._state")
    kind = MinMax if weight is None else MovingAverage
    is_paddles = isinstance(quantizer, Quantizer) and quantizer.is_affine and quantizer.grid.narrow
    if scale is None or not (
        is_paddles and quantizer.grid.symmetric and type(quantizer.range) is kind
    ):
        problems.append(f"{prefix} has another grid or range than {owner}. {SAME_SETTINGS}")
    elif scale.size != quantizer.range.channels:
        counts = f"{scale.size} scales, not {quantizer.range.channels}"
        problems.append(f"{prefix} has {counts}. Use its weight_quantize_type")
    elif weight is not None:
        # Their evaluation uses the stored bound. A weight of 1 is that of a range never updated.
        seen = float(weight.item() != 1 or scale.item() != np.float32(0.001))
        total = scale.item() * weight.item()
        return {
            f"{owner}.range.state": np.array([[-total], [total], [weight.item()], [1]], "f4") * seen
        }
    return {}
