"""The input specification of an export, and the inputs that it is checked on."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle
from numpy import ndarray
from paddle import nn
from paddle.static import InputSpec

from .._checks import add_context
from .._kernels import plain
from .._paddle.structure import as_tensors, map_leaves
from .._runtime.modes import disabled, sites_of
from ..quantizers import Quantizer

# Sizes to try for a dynamic axis other than the first, until the model takes two of them.
_IMAGE_SIZES = (64, 96, 224, 256, 32, 28, 320)
_LENGTHS = (12, 7, 16, 64, 2)


def _specs(arguments: list[Any]) -> list[InputSpec]:
    return [leaf for leaf in paddle.utils.flatten(arguments) if isinstance(leaf, InputSpec)]


def _dtype(spec: InputSpec) -> np.dtype:
    return np.dtype(spec.dtype.name.lower().replace("fp", "float"))


def read_spec(input_spec: Any) -> tuple[list[Any], list[ndarray] | None]:
    """The arguments of ``forward`` with an InputSpec for each tensor, and any example tensors."""
    listed = input_spec if isinstance(input_spec, (list, tuple)) else [input_spec]
    given = as_tensors(list(listed))
    arguments = map_leaves(
        given, lambda _, x: InputSpec(x.shape, x.dtype) if isinstance(x, paddle.Tensor) else x
    )
    if not _specs(arguments):
        raise TypeError(
            "input_spec must list an InputSpec or an example tensor for each argument of forward, "
            f"such as [paddle.static.InputSpec([None, 3, 224, 224])]; got {input_spec!r}."
        )
    examples = [x.numpy() for x in paddle.utils.flatten(given) if isinstance(x, paddle.Tensor)]
    return arguments, examples if len(examples) == len(_specs(arguments)) else None


def read_inputs(inputs: Any, arguments: list[Any]) -> list[ndarray]:
    leaves = paddle.utils.flatten(as_tensors([inputs]))
    feeds, specs = [x.numpy() for x in leaves if isinstance(x, paddle.Tensor)], _specs(arguments)
    if len(feeds) != len(specs) or not all(map(_fits, feeds, specs)):
        raise ValueError(
            f"inputs must hold a tensor for each InputSpec, of shapes {[s.shape for s in specs]}, "
            f"but has shapes {[feed.shape for feed in feeds]}."
        )
    return [feed.astype(_dtype(spec)) for feed, spec in zip(feeds, specs)]


def _fits(feed: ndarray, spec: InputSpec) -> bool:
    sizes = zip(spec.shape, feed.shape)
    return feed.ndim == len(spec.shape) and all(wanted in (-1, size) for wanted, size in sizes)


def call(model: nn.Layer, arguments: list[Any], feeds: list[ndarray]) -> list[ndarray]:
    remaining = iter(feeds)
    leaves = [
        paddle.to_tensor(next(remaining)) if isinstance(leaf, InputSpec) else leaf
        for leaf in paddle.utils.flatten(arguments)
    ]
    outputs = paddle.utils.flatten(model(*paddle.utils.pack_sequence_as(arguments, leaves)))
    return [y.numpy() for y in outputs if isinstance(y, paddle.Tensor)]


def generate(model: nn.Layer, arguments: list[Any]) -> list[list[ndarray]]:
    """Random inputs that the model accepts: at two sizes, if the spec leaves any open."""
    specs, rng, ends = _specs(arguments), np.random.default_rng(0), _input_range(model)
    is_image = any(len(spec.shape) > 3 for spec in specs)
    sizes: Any = _IMAGE_SIZES if is_image else _LENGTHS
    if not any(-1 in spec.shape[1:] for spec in specs):
        sizes = [0, 0] if any(-1 in spec.shape for spec in specs) else [0]
    samples: list[list[ndarray]] = []
    errors = []
    for size in sizes:
        # Beside an image, a flat input is its size or scale, which must be positive.
        ranges = ((0.5, 1.5) if is_image and len(spec.shape) < 3 else ends for spec in specs)
        feeds = [
            _random(spec, 1 if samples else 2, size, own, rng) for spec, own in zip(specs, ranges)
        ]
        try:
            with disabled(model):
                call(model, arguments, feeds)
        except Exception as error:
            errors.append((error, [feed.shape for feed in feeds]))
            continue
        samples.append(feeds)
        if len(samples) == 2:
            break
    if not samples:
        failure, shapes = errors[0]
        add_context(
            failure,
            f"This came from running {type(model).__name__} on random inputs of shapes {shapes}, "
            "to check the export. Correct input_spec, or pass real ones as inputs=.",
        )
        raise failure
    return samples


def _input_range(model: nn.Layer) -> tuple[float, float] | None:
    """Values on the scale of the real inputs test more than values that all clip or vanish."""
    site = next((site for site in sites_of(model) if site.info.role == "input"), None)
    quantizer = site and site.quantizer
    if not (isinstance(quantizer, Quantizer) and quantizer.is_affine):
        return None
    if quantizer.per_channel or quantizer.range.dynamic:
        return None
    scale, low, high = (part.item() for part in quantizer.lattice(plain))
    return (scale * low, scale * high) if scale > 0 else None


def _random(spec: InputSpec, batch: int, size: int, ends: Any, rng: np.random.Generator) -> ndarray:
    shape = [n if n >= 0 else size if axis else batch for axis, n in enumerate(spec.shape)]
    if _dtype(spec).kind != "f":  # 0 and 1 are valid as ids, lengths and masks alike.
        return rng.integers(0, 2, shape).astype(_dtype(spec))
    values = rng.standard_normal(shape) if ends is None else rng.uniform(ends[0], ends[1], shape)
    return np.asarray(values, _dtype(spec))
