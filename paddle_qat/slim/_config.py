"""PaddleSlim's config, as YAML files and the suites spell it."""

from __future__ import annotations

import contextlib
import copy
import numbers
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from .. import _checks

DEFAULTS: dict[str, Any] = {
    "weight_preprocess_type": None,
    "activation_preprocess_type": None,
    "weight_quantize_type": "channel_wise_abs_max",
    "activation_quantize_type": "moving_average_abs_max",
    "weight_bits": 8,
    "activation_bits": 8,
    "dtype": "int8",
    "window_size": 10000,
    "moving_rate": 0.9,
    "quantizable_layer_type": ["Conv2D", "Linear"],
    "fuse_conv_bn": False,
    "onnx_format": True,
    "target": None,
    "input_shapes": None,
}
_WORDS = {"none": None, "null": None, "true": True, "false": False}


installed: dict[str, Any] = {}
"""The defaults that ``install`` was given."""


def completed(config: Any) -> dict[str, Any]:
    if not isinstance(config, (Mapping, type(None))):
        raise TypeError(f"config must be a dict or None, got {config!r}.")
    whole = copy.deepcopy(DEFAULTS | installed)
    for key, value in (config or {}).items():
        if key in DEFAULTS:
            whole[key] = _parsed(value)
        else:
            hint = _checks.suggestion(str(key), DEFAULTS) or f" The keys are {', '.join(DEFAULTS)}."
            warnings.warn(f"The config key {key!r} is unknown, and is ignored.{hint}", stacklevel=3)
    return whole


def _parsed(value: Any) -> Any:
    """YAML 1.1 reads ``1e4`` as a string, and ``1.0e+4`` as a float."""
    if isinstance(value, str):
        word = value.strip().lower()
        value = _WORDS.get(word, word)
        with contextlib.suppress(ValueError):
            value = float(word)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def inputs_of_shapes(shapes: Any) -> tuple[Any, ...] | None:
    """Example arguments. Values near 1 suit images, sizes and scale factors alike."""
    if shapes is None:
        return None
    random = np.random.default_rng(0)

    def is_shape(entry: Any) -> bool:
        is_list = isinstance(entry, (list, tuple)) and bool(entry)
        return is_list and all(
            isinstance(_parsed(size), (numbers.Integral, type(None))) for size in entry
        )

    def example(entry: Any) -> Any:
        if isinstance(entry, Mapping) and entry:
            return {key: example(value) for key, value in entry.items()}
        if not is_shape(entry) or any(_parsed(size) in (None, -1, 0) for size in entry[1:]):
            raise ValueError(
                "input_shapes must have a shape for each argument of forward, such as "
                "[[1, 3, 224, 224]], or a dict of shapes where that argument is a dict. Only the "
                f"batch size may be open. Got {shapes!r}."
            )
        sizes = [max(_parsed(size) or 1, 1) for size in entry]
        return random.uniform(0.5, 1.5, sizes).astype(np.float32)

    is_one = is_shape(shapes) or not (isinstance(shapes, (list, tuple)) and shapes)
    return tuple(map(example, [shapes] if is_one else shapes))
