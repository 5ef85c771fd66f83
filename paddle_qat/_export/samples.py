"""The input specification of an export, and the inputs that it is checked on."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import paddle
from numpy import ndarray
from paddle import nn
from paddle.static import InputSpec

from .._checks import add_context
from .._kernels import plain
from .._paddle.replacing import replaced
from .._paddle.snapshot import temporary_eval
from .._paddle.structure import as_tensors, forward_signature, map_leaves
from .._runtime.modes import disabled, sites_of
from .._runtime.seen_inputs import seen_inputs
from ..quantizers import Quantizer

# Where the model has seen no input: by the number of open axes, sizes to try until it takes one.
_IMAGE_SIZES = {
    1: (64, 96, 224, 256, 32, 28, 320),
    2: (32, 64, 96, 224, 256, 28, 320),
    3: (16, 32, 64),
}
_LENGTHS = {1: (12, 16, 64, 2, 1024), 2: (12, 16, 64, 2)}
_FOR_MORE_AXES = (8, 12, 16)
_SMALL_SIZE = 64
"""Other sizes start from this, on an axis where the first input is longer."""
_STEPS = (1, 2, 4, 8, 16, 32, 64, 128)
"""A model may take only multiples of some number."""
_MOST_GROWTH, _FEW_POSITIONS = 2, 64
"""An input of another size has at most twice the positions of the first, or these few."""
_LARGEST_SIZE = 448
"""Of an open axis. The check keeps the values of all sites at once."""
RANDOM = "random inputs"

Shape = tuple[int, ...]
Shapes = list[Shape]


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


def read_inputs(model: nn.Layer, inputs: Any, arguments: list[Any]) -> list[ndarray]:
    if isinstance(inputs, dict) and not isinstance(arguments[0], dict):  # Keyword arguments.
        for names in ([*forward_signature(model).parameters], [x.name for x in _specs(arguments)]):
            if set(inputs) <= set(names):
                inputs = [inputs[name] for name in names if name in inputs]
                break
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


class Check(NamedTuple):
    feeds: list[ndarray]
    origin: str
    """Where they come from, as the result says it."""


def choose(model: nn.Layer, arguments: list[Any], given: list[ndarray] | None) -> list[Check]:
    """Real inputs if there are any, and then other sizes, as far as the spec leaves those open."""
    specs, seen = _specs(arguments), seen_inputs(model)
    first = None if given is None else Check(given, "the given inputs")
    for feeds in _fitted(seen.arrays, specs) if first is None else ():
        if _failure(model, arguments, feeds) is None:
            first = Check(feeds, seen.origin)
            break
    if first is None:
        first = Check(_first_made_up(model, arguments), RANDOM)
    # Example inputs are often zeros, which would test little.
    real = first.feeds if vary(first.feeds) else None
    shapes, checks = [feed.shape for feed in first.feeds], [first]
    most_cramped = math.inf
    if any(map(_open_axes, specs)):
        with _noting_cramped_windows() as cramped:
            _failure(model, arguments, first.feeds)
        most_cramped = len(cramped)

    def add(candidates: Iterable[Shapes]) -> bool:
        for each in candidates:
            with _noting_cramped_windows() as cramped:
                error = _failure(model, arguments, feeds := _made_up(model, specs, each, real))
            if error is None and len(cramped) <= most_cramped:
                checks.append(Check(feeds, RANDOM))
                return True
        return False

    if real is None and add([shapes]) and given is None:
        del checks[0]
    single = _with_batch(specs, shapes, 1)
    small = [
        tuple(min(n, _SMALL_SIZE) if i in _open_axes(spec) else n for i, n in enumerate(shape))
        for spec, shape in zip(specs, single)
    ]
    axes = sorted({i - len(spec.shape) for spec in specs for i in _open_axes(spec)})
    for near in (small, single):
        others = functools.partial(_other_sizes, specs, near, single)
        if add(others(None)) or sum(add(others(axis)) for axis in axes) or small == single:
            break
    if len({check.feeds[0].shape[:1] for check in checks}) == 1:
        last = [feed.shape for feed in checks[-1].feeds]
        other = _with_batch(specs, last, 2 if shapes == single else 1)
        add([other] if other != last else [])
    if (empty := _with_empty_caches(specs, checks[-1].feeds)) is not None:
        checks += [] if _failure(model, arguments, empty) else [Check(empty, RANDOM)]
    return checks


def vary(feeds: list[ndarray]) -> bool:
    return any(feed.size and np.ptp(feed * 1) for feed in feeds)


def _open_axes(spec: InputSpec) -> list[int]:
    """Other than that of the batch."""
    return [axis for axis, size in enumerate(spec.shape) if axis and size < 0]


def _with_batch(specs: list[InputSpec], shapes: Shapes, batch: int) -> Shapes:
    return [
        (batch, *shape[1:]) if shape and spec.shape[0] < 0 else shape
        for spec, shape in zip(specs, shapes)
    ]


def _first_made_up(model: nn.Layer, arguments: list[Any]) -> list[ndarray]:
    specs, errors = _specs(arguments), []
    fallback: list[ndarray] = []
    count = max(len(_open_axes(spec)) for spec in specs)
    ladder = (_IMAGE_SIZES if _has_image(specs) else _LENGTHS).get(count, _FOR_MORE_AXES)
    for size in ladder if count else ladder[:1]:
        shapes = [tuple(size if own < 0 else own for own in spec.shape) for spec in specs]
        feeds = _made_up(model, specs, _with_batch(specs, shapes, 2), None)
        with _noting_cramped_windows() as cramped:
            error = _failure(model, arguments, feeds)
        if error is not None:
            errors.append((error, [feed.shape for feed in feeds]))
        elif cramped:
            fallback = fallback or feeds
        else:
            return feeds
    if fallback:
        return fallback
    failure, shapes = errors[0]
    add_context(
        failure,
        f"This came from running {type(model).__name__} on random inputs of shapes {shapes}, "
        "to check the export. Correct input_spec, or pass real ones as inputs=.",
    )
    raise failure


@contextmanager
def _noting_cramped_windows() -> Iterator[list[Any]]:
    """Paddle pools a map that is smaller than the window. No model is meant for such a size."""
    cramped, pool = [], paddle._C_ops.pool2d

    def noting(x: paddle.Tensor, kernel: Any, strides: Any, pads: Any, *rest: Any) -> paddle.Tensor:
        _, _, layout, _, is_global, is_adaptive, padding = rest
        sizes = x.shape[2:] if layout == "NCHW" else x.shape[1:3]
        room = np.add(sizes, 2 * max(pads))
        if not (is_global or is_adaptive or padding == "SAME") and (room < kernel).any():
            cramped.append(kernel)
        return pool(x, kernel, strides, pads, *rest)

    with replaced([(paddle._C_ops, "pool2d", noting)]):
        yield cramped


def _other_sizes(
    specs: list[InputSpec], shapes: Shapes, first: Shapes, only: int | None
) -> Iterator[Shapes]:
    """Sizes near ``shapes``, on all open axes or ``only`` one, which counts from the end.

    Larger ones come first: on a smaller input, a window may no longer fit into the last maps.
    """
    axes = [
        [axis for axis in _open_axes(spec) if only in (None, axis - len(spec.shape))]
        for spec in specs
    ]

    def moved(step: int, on_last: int) -> Shapes:
        return [
            tuple(
                size + (on_last if axis == own[-1] else step) if axis in own else size
                for axis, size in enumerate(shape)
            )
            for shape, own in zip(shapes, axes)
        ]

    def is_allowed(spec: InputSpec, bound: Shape, new: Shape) -> bool:
        before, after = (math.prod(x[axis] for axis in _open_axes(spec)) for x in (bound, new))
        is_positive = all(size > 0 for size, own in zip(new, bound) if size != own)
        return is_positive and after <= max(_MOST_GROWTH * before, _FEW_POSITIONS)

    halves = [
        tuple(size // 2 if axis in own else size for axis, size in enumerate(shape))
        for shape, own in zip(shapes, axes)
    ]
    larger = (moved(step, step * times) for step in _STEPS for times in (3, 1))
    smaller = [] if only is None else [moved(-step, -step) for step in _STEPS]
    for each in itertools.chain(larger, smaller, [halves] if only is None else []):
        if each != shapes and all(map(is_allowed, specs, first, each)):
            yield each


def _has_image(specs: list[InputSpec]) -> bool:
    return _dtype(specs[0]).kind != "i" and any(len(spec.shape) > 3 for spec in specs)


def _with_empty_caches(specs: list[InputSpec], feeds: list[ndarray]) -> list[ndarray] | None:
    """Beside token ids, a float input with one open length holds the positions so far."""
    axes = [_open_axes(spec) for spec in specs]
    caches = [x.dtype.kind == "f" and x.ndim > 2 and len(own) == 1 for x, own in zip(feeds, axes)]
    if feeds[0].dtype.kind == "f" or not any(caches):
        return None
    return [x.take([], own[0]) if is_cache else x for x, own, is_cache in zip(feeds, axes, caches)]


def _failure(model: nn.Layer, arguments: list[Any], feeds: list[ndarray]) -> Exception | None:
    try:
        with temporary_eval(model), disabled(model):
            call(model, arguments, feeds)
    except Exception as error:  # A model takes only some sizes, such as multiples of 32.
        return error
    return None


def _fitted(arrays: tuple[ndarray, ...], specs: list[InputSpec]) -> Iterator[list[ndarray]]:
    """Inputs that were seen, as the spec takes them: a middle part of large ones, or else whole."""
    if 0 < len(arrays) < len(specs) and arrays[0].ndim:  # The others may be a cache.
        rest = specs[len(arrays) :]
        shapes = ([1 if size < 0 else size for size in spec.shape] for spec in rest)
        ones = [np.zeros(shape, _dtype(spec)) for shape, spec in zip(shapes, rest)]
        for feeds in _fitted(tuple(x[:1] for x in arrays), specs[: len(arrays)]):
            whole = _with_empty_caches(specs, [*feeds, *ones])
            if whole and not any(x.size for x in whole[len(arrays) :]):
                yield whole
    if [x.ndim for x in arrays] != [len(spec.shape) for spec in specs]:
        return
    for most in (_LARGEST_SIZE, np.inf):
        feeds = []
        for x, spec in zip(arrays, specs):
            sizes = [min(n, most) if wanted < 0 else n for n, wanted in zip(x.shape, spec.shape)]
            sizes[:1] = [size if size >= 0 else own for size, own in zip(spec.shape[:1], sizes)]
            feeds.append(_resized(x, sizes).astype(_dtype(spec)))
        if all(map(_fits, feeds, specs)) and all(feed.size for feed in feeds):
            yield feeds


def _resized(x: ndarray, sizes: list[Any]) -> ndarray:
    """The middle of ``x``, which repeats where it is too small."""
    for axis, size in enumerate(sizes if x.size else ()):
        x = x.take(np.arange(size) + max(x.shape[axis] - size, 0) // 2, axis, mode="wrap")
    return x


def _made_up(
    model: nn.Layer, specs: list[InputSpec], shapes: Shapes, real: list[ndarray] | None
) -> list[ndarray]:
    rng, ends, feeds = np.random.default_rng(0), _input_range(model), []
    is_image = _has_image(specs)
    for index, (spec, shape) in enumerate(zip(specs, shapes)):
        if real is not None and real[index].size:
            values = _resized(real[index], list(shape))
        elif _dtype(spec).kind != "f":  # 0 and 1 are valid as ids, lengths and masks alike.
            values = rng.integers(0, 2, shape)
        elif is_image and len(shape) < 3:  # Beside an image, it is a size or scale, so positive.
            values = rng.uniform(0.5, 1.5, shape)
        else:
            values = rng.standard_normal(shape) if ends is None else rng.uniform(*ends, shape)
        feeds.append(np.asarray(values, _dtype(spec)))
    return feeds


def _input_range(model: nn.Layer) -> tuple[float, float] | None:
    """Values on the scale of the real inputs test more than values that all clip or vanish."""
    site = next((site for site in sites_of(model) if site.info.role == "input"), None)
    quantizer = site and site.quantizer
    if not (isinstance(quantizer, Quantizer) and quantizer.is_affine):
        return None
    if quantizer.per_channel or quantizer.range.dynamic:
        return None
    scale, low, high = (part.item() for part in quantizer.qparams(plain))
    return (scale * low, scale * high) if scale > 0 else None
