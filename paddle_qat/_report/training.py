"""``statistics``: how a training is going."""

from __future__ import annotations

import functools
from collections import Counter
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

from .._calibration.batches import Spool
from .._calibration.distance import FloatDistance
from .._calibration.pieces import Piece
from .._kernels import plain
from .._paddle.overrides import observe
from .._paddle.ranks import alone
from .._paddle.snapshot import eager, temporary_eval
from .._paddle.structure import as_array
from .._runtime.landmarks import Landmarks, sample_of
from .._runtime.modes import require_quantized, sites_of, without_range_warnings
from .._runtime.site import Site
from .._runtime.training_watch import watch_of
from ..quantizers import Quantizer
from ..wrappers._operands import KernelMath


def statistics(model: nn.Layer) -> dict[str, float]:
    """Numbers about the training so far, for VisualDL or any logger.

    It runs the last training batch three times, and changes nothing in the model. Each of
    ``clipped``, ``drift`` and ``flipped`` also has a key for each site, such as
    ``"drift/fc.input_site"``.

    Returns:
        ``distance``: the error of the outputs on that batch, against the same weights in float,
        over their spread. ``clipped``: the share of activations beyond their range.
        ``drift``: by how much a range has grown since training began, where -0.5 is half its
        width; the largest in size. ``flipped``: the share of weights that have another level than
        at the last call, or at the start.

    Examples:
        >>> model = paddle_qat.quantize(paddle.vision.models.LeNet())
        >>> logits = model(paddle.rand([8, 1, 28, 28]))
        >>> statistics(model)["flipped"]
        0.0
    """
    require_quantized(model, "report on")
    watches = {x: watch_of(x) for x in model.sublayers(include_self=True)}
    trained = {part: watch for part, watch in watches.items() if watch and watch.last_call}
    if not trained:
        raise ValueError(
            "statistics tells of a training, and this model has made no training pass since it was "
            "quantized, calibrated or copied. Call model.train() and model(inputs) first."
        )
    found: dict[str, dict[Site, float]] = {"clipped": {}, "drift": {}, "flipped": {}}
    sizes, distances = Counter[Site](), []
    with temporary_eval(model), eager(), paddle.no_grad(), alone():
        without_range_warnings(model)
        for part, watch in trained.items():
            found["drift"] |= _drifts(watch.landmarks)
            found["flipped"] |= _flips(watch.landmarks, sizes)
            distances.append(_run(part, watch.last_call, found["clipped"], sizes))
    found["clipped"] = {site: count / sizes[site] for site, count in found["clipped"].items()}
    result = {
        "distance": max(distances),
        "drift": max(found["drift"].values(), key=abs, default=0.0),
    }
    for kind in ("clipped", "flipped"):
        total = sum(sizes[site] for site in found[kind]) or 1
        result[kind] = sum(share * sizes[site] for site, share in found[kind].items()) / total
    names = {layer: name for name, layer in model.named_sublayers()}
    own = {f"{kind}/{names[x]}": value for kind in found for x, value in found[kind].items()}
    return {key: float(value) for key, value in (result | own).items()}


def _has_levels(site: Site) -> bool:
    return site.is_on and isinstance(site.quantizer, Quantizer) and site.quantizer.is_affine


def _run(model: nn.Layer, call: Any, clipped: dict[Site, float], sizes: Counter[Site]) -> float:
    """Counts the clipped values, and returns the distance from float."""

    def count(site: Site, x: Tensor, factor: Any = None) -> None:
        quantizer, shift = site.quantizer, site.channel_shift(x)
        x = x.astype("float32") if quantizer.window is None else quantizer.window.clip(x)
        axis, x = quantizer.range.axis, x if shift is None else x - shift
        scale, low, high = (plain.along(part, x, axis) for part in quantizer.qparams(plain, x))
        is_beyond = ((x < (low - 0.5) * scale) | (x > (high + 0.5) * scale)) & (scale > 0)
        clipped[site] = clipped.get(site, 0) + is_beyond.astype("int64").sum().item()
        sizes[site] += max(int(x.size), 1)

    batches = Spool(place=next((p.place for p in model.parameters()), None))
    batches.append(call)
    distance = FloatDistance(model, [Piece(batches, 0, (), 0)])
    for site in filter(_has_levels, sites_of(model)):
        if site.info.role != "weight" and not site.quantizer.range.dynamic:
            observe(site, "prepare_and_quantize", functools.partial(count, site))
    return distance.measure()


def _drifts(landmarks: Landmarks) -> dict[Site, float]:
    def width(source: Any) -> float:
        low, high = source.ends(plain, None)
        return float((high - low).mean())

    found = {}
    for site, states in landmarks.ranges.items():
        source = site.quantizer.range
        if site.is_on and not source.dynamic:
            widths = (width(source.with_state(state)) for state in states)
            start = next(filter(None, widths), 0.0)
            found[site] = width(source) / start - 1 if start else 0.0
    return found


def _flips(landmarks: Landmarks, sizes: Counter[Site]) -> dict[Site, float]:
    """Of a sample of each weight. Its earlier values are rounded with the present range."""
    found = {}
    for layer, before in landmarks.weights.items():
        site, weight = layer.weight_site, layer.weight.detach()
        if not (site.is_on and isinstance(site.quantizer, Quantizer)):
            continue
        at, factor = sample_of(weight), KernelMath(layer).weight_factor()
        earlier = as_array(weight).copy()
        earlier.ravel()[at] = as_array(before)
        earlier = paddle.to_tensor(earlier, place=weight.place).astype(weight.dtype)
        levels = [_levels(site, each, factor).ravel()[at] for each in (weight, earlier)]
        found[site], sizes[site] = float(np.mean(levels[0] != levels[1])), int(weight.size)
        landmarks.note_weight(layer)
    return found


def _levels(site: Site, weight: Tensor, factor: Tensor | None) -> np.ndarray:
    quantizer = site.quantizer
    prepared, rounded = site.prepare_and_quantize(weight, factor)
    arranged = quantizer.arrange(rounded.astype("float32"))
    step = quantizer.step(prepared if factor is None else prepared * factor)
    steps = arranged / plain.along(plain.where(step > 0, step, 1.0), arranged, quantizer.range.axis)
    return np.rint(as_array(quantizer.restore(steps, rounded)))
