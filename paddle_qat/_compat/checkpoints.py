"""Loading checkpoints: float ones, ours, and those of Paddle's built-in and of PaddleSlim."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from numpy import ndarray
from paddle import nn

from .._checks import check_model, first_few
from .._paddle.snapshot import rollback_on_error
from .._runtime.dataflow import realigned
from .._runtime.input_mean import InputMean
from .._runtime.records import describe_mismatch, describe_other_target
from .._runtime.site import Site
from ..quantizers import DSQ, GetBounds, MovingAverage
from .foreign_checkpoints import our_name, their_range
from .paddle3_checkpoints import Paddle3Checkpoint
from .quantization import fix_ranges
from .revisions import migrated

_RECORD = re.compile(r"(_site\w*\.(format|runtime)|\.dataflow)$")
_ADDED: dict[str, Any] = {
    "started": (DSQ, GetBounds),
    **dict.fromkeys(("anchor", "profile"), MovingAverage),
    **dict.fromkeys(("drift", "share", "sums"), InputMean),
    **dict.fromkeys(Site.STEADY_BUFFERS, Site),
}
"""State that earlier releases did not store, and for which zeros keep the meaning that they had."""


@dataclass(frozen=True)
class LoadResult:
    ignored: list[str]
    """The checkpoint's keys that the model has no place for."""
    missing: list[str]
    """The model's keys that the checkpoint lacks, and that keep their values."""


def load_state_dict(
    model: nn.Layer, state: Mapping[str, Any] | str | os.PathLike[str]
) -> LoadResult:
    """Load a float checkpoint, one of this package, or one of Paddle's own classes or PaddleSlim.

    A shape, bit width or grid that does not match is an error, and nothing is loaded then.
    Keys that are ignored or missing are returned, and those that matter are warned of.

    Args:
        state: A state dict, or the path of one that ``paddle.save`` wrote.

    Examples:
        >>> float_state = paddle.vision.models.LeNet().state_dict()
        >>> model = paddle_qat.quantize(paddle.vision.models.LeNet())
        >>> load_state_dict(model, float_state).ignored
        []
    """
    check_model(model)
    layers = dict(model.named_sublayers(include_self=True, remove_duplicate=False))
    arrays, own = realigned(model, migrated(_read(state), layers)), model.state_dict()
    paddle3 = Paddle3Checkpoint(arrays, layers, own)
    arrays, problems = paddle3.state, paddle3.problems
    values: dict[str, ndarray] = {}
    ignored: list[str] = []
    for key, array in arrays.items():
        name = key if key in own else our_name(key, layers)
        owner, _, field = name.rpartition(".")
        if name in own:
            values[name] = array
        elif (inner := name.replace(".quantizer.", ".quantizer.quanter.", 1)) in own:
            values[inner] = array  # Before 0.3.0, a Paddle quanter was the quantizer itself.
        elif (moved := _in_a_lone_student(key, own)) is not None:
            values.setdefault(moved, array)
        elif field in ("_scale", "_accum", "_state") and "._fake_quant_" in f".{key}":
            converted = their_range(owner, layers.get(owner), key, arrays, problems)
            values |= converted
            ignored += [] if converted else [key]
        else:
            ignored.append(key)
    problems += _other_targets(arrays, layers)
    is_float = not (paddle3.is_paddles or any(map(_is_quantizer_key, values)))
    values = _completed(values, own, layers)
    for name, array in values.items():
        site = layers.get(name.removesuffix(".format"))
        if isinstance(site, Site):
            problems += describe_mismatch(name.removesuffix(".format"), array, site.describe())
        elif list(array.shape) != list(own[name].shape):
            problems.append(f"{name} has shape {list(array.shape)}, not {list(own[name].shape)}")
    if problems or not values:
        raise ValueError(_refusal(list(dict.fromkeys(problems)), arrays, own))

    with rollback_on_error(model, [own[name] for name in values]):
        for name, array in values.items():
            is_count = own[name].dtype == paddle.int64 and array.dtype.kind == "f"
            own[name].set_value(
                paddle.to_tensor(array.round() if is_count else array).astype(own[name].dtype)
            )
    model.state_dict(use_hook=False)  # As Paddle's loader does: layers forget what they knew.
    if paddle3.is_converted:
        fix_ranges(model)
    missing = [name for name in own if name not in values and not _RECORD.search(name)]
    _warn(ignored, missing, is_float=is_float)
    return LoadResult(ignored, missing)


def _in_a_lone_student(key: str, own: Mapping[str, Any]) -> str | None:
    """A site on the input of a larger model is stored in the first layer that reads that input."""
    found = re.fullmatch(r"((?:.*\.)?)parent(\d+)_(input_site.*)", key)
    if found is None or int(found[2]) <= found[1].count("."):
        return None
    depths = ("", *(f"parent{depth}_" for depth in range(1, int(found[2]))))
    return next((name for depth in depths if (name := found[1] + depth + found[3]) in own), None)


def _completed(
    values: dict[str, ndarray], own: Mapping[str, Any], layers: Mapping[str, nn.Layer]
) -> dict[str, ndarray]:
    """With the keys that a checkpoint may lack and still be whole."""
    owners = {name.rpartition(".")[0] for name in values}
    weights = [name.removesuffix("weight_site") for name in owners if name.endswith("weight_site")]
    owners |= {f"{layer}input_mean_site" for layer in weights}
    shares = {
        name: np.zeros(tensor.shape, np.float32)
        for name, tensor in own.items()
        if isinstance(layers.get(name.rpartition(".")[0]), _ADDED.get(name.rpartition(".")[2], ()))
        if name.rpartition(".")[0] in owners
    }
    by_tensor = {id(own[name]): array for name, array in values.items()}
    repeats = {
        name: by_tensor[id(t)] for name, t in own.items() if id(t) in by_tensor and "_site" in name
    }
    offsets = {
        key: np.zeros(own[key].shape, np.float32)
        for name in values
        for field in Site.OF_THE_WEIGHT
        if (key := f"{name}_site.{field}") in own
    }
    grids = {  # Each belongs to the state of its quanter, and to its weight.
        key: np.zeros(own[key].shape, np.float32)
        for name in values
        for owner in (name.partition(".quanter.")[0], f"{name}_site.quantizer")
        if (key := f"{owner}.stored.numbers") in own
    }
    return grids | offsets | shares | repeats | values


def _other_targets(arrays: Mapping[str, ndarray], layers: Mapping[str, nn.Layer]) -> list[str]:
    """A target moves sites, so the weights' own sites are what both sides have."""
    return [
        problem
        for name, site in layers.items()
        if isinstance(site, Site) and f"{name}.format" in arrays
        for problem in describe_other_target(arrays.get(f"{name}.runtime"), site.target)
    ]


def _read(state: Any) -> dict[str, ndarray]:
    if isinstance(state, (str, os.PathLike)):
        path = os.fspath(state)
        if not os.path.isfile(path):
            raise FileNotFoundError(f"There is no checkpoint at {path}.")
        try:
            state = paddle.load(path)
        except Exception as error:
            raise ValueError(
                f"{path} is truncated, or was not written by paddle.save: {error!r}"
            ) from error
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be a state dict or its path, got {type(state).__name__}.")
    state = {key: value for key, value in state.items() if key != "StructuredToParameterName@@"}
    for key, value in state.items():
        if not isinstance(value, (paddle.Tensor, ndarray)):
            raise TypeError(
                f"state must hold only tensors, but {key!r} is a {type(value).__name__}. If the "
                "model's state dict is one entry of a larger checkpoint, pass that entry."
            )
    arrays = {k: np.asarray(v) if isinstance(v, ndarray) else v.numpy() for k, v in state.items()}
    # NumPy has no bfloat16, so Paddle gives its bits as uint16.
    return {
        key: (array.astype(np.uint32) << 16).view(np.float32) if array.dtype == np.uint16 else array
        for key, array in arrays.items()
    }


def _refusal(problems: list[str], arrays: Mapping[str, Any], own: Mapping[str, Any]) -> str:
    if not problems:
        return (
            f"No key of the checkpoint, such as {list(arrays)[:3]}, belongs to the model, which "
            f"has {list(own)[:3]}. Check that it is this model's, without a prefix."
        )
    listed = first_few((f"{problem}." for problem in problems), "\n  ", most=8)
    return (
        f"The checkpoint does not fit the model, so nothing was loaded:\n  {listed}\n"
        "Build and quantize the model as it was for the checkpoint. To take only the float "
        "weights, load the checkpoint before calling quantize."
    )


def _is_quantizer_key(name: str) -> bool:
    return "_site" in name and (
        ".quantizer." in name
        or ".preprocess." in name
        or "input_mean_site." in name
        or name.endswith((".format", ".runtime", ".dataflow", *Site.STEADY_BUFFERS))
    )


def _warn(ignored: list[str], missing: list[str], is_float: bool) -> None:
    # The built-in's records of output and weight scales never affected its results.
    ignored = [
        key
        for key in ignored
        if "_ma_output_scale" not in key and not key.endswith("_fake_quant_weight._scale")
    ]
    missing = [
        name
        for name in missing
        if not (is_float and (_is_quantizer_key(name) or name.endswith("step_counter.steps")))
    ]
    notes = [
        f"{what} {first_few(keys)}."
        for what, keys in (("Ignored:", ignored), ("Not in the checkpoint:", missing))
        if keys
    ]
    if notes:
        warnings.warn(" ".join(notes), stacklevel=3)
