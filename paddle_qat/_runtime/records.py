"""The record that each site leaves in a checkpoint: the format version, and what its state means.

A checkpoint can hold only tensors, and casting a model casts them. So the record is a row of
numbers below 256, which every float type holds exactly.
"""

from __future__ import annotations

import zlib

import numpy as np
from numpy import ndarray
from paddle import nn

from .._config.targets import TARGETS, Target
from .._plugin import Plugin
from ..quantizers import DSQ, DoReFa, GetBounds, Quantizer
from ..quantizers._learned import Learned, Lsq
from ..quantizers._ranges import (
    Fixed,
    MeanMagnitude,
    MinMax,
    MovingAverage,
    PairedMinMax,
    TunedMinMax,
    WindowMax,
)
from ..quantizers._running import RunningExtremes

FORMAT_VERSION = 1

# Checkpoints hold hashes of these, so they stay when a class is renamed.
_STORED_NAMES: dict[type, str] = {
    DSQ: "DSQ",
    DoReFa: "DoReFa",
    Fixed: "Fixed",
    GetBounds: "GetBounds",
    Learned: "Learned",
    Lsq: "Lsq",
    MeanMagnitude: "MeanMagnitude",
    MinMax: "MinMax",
    MovingAverage: "MovingAverage",
    PairedMinMax: "PairedMinMax",
    RunningExtremes: "RunningExtremes",
    TunedMinMax: "TunedMinMax",
    WindowMax: "WindowMax",
}


def _stored_name(part: nn.Layer) -> str:
    """A user's subclass goes by its own name."""
    return _STORED_NAMES.get(type(part), type(part).__name__)


def describe(quantizer: nn.Layer, bits: int) -> list[int]:
    """The version, the bits, and two bytes each for the grid and for the range and granularity.

    The texts that are hashed here are part of the format.
    """
    grid = source = _stored_name(quantizer) if isinstance(quantizer, Plugin) else "custom"
    if isinstance(quantizer, Quantizer):
        grid = quantizer.grid.stored_form
        source = f"{_stored_name(quantizer.range)} {quantizer.per_channel} {quantizer.group_size}"
        source += f" {quantizer.layout is not None} {quantizer.mode}"
    own_bits = getattr(quantizer, "bits", None)
    hashes = [zlib.crc32(text.encode()).to_bytes(4, "big")[:2] for text in (grid, source)]
    return [FORMAT_VERSION, own_bits if isinstance(own_bits, int) else bits, *hashes[0], *hashes[1]]


def describe_target(target: Target | None) -> list[int]:
    """A second record, which only the sites of a target have."""
    return [] if target is None else [target.number, target.revision]


def stored_target(record: ndarray | None) -> tuple[int, int]:
    """Its number and revision, or zeros for none."""
    number, revision = (0, 0) if record is None else np.rint(record.astype(float).ravel()[:2])
    return int(number), int(revision)


def describe_other_target(stored: ndarray | None, own: Target | None) -> list[str]:
    number, revision = stored_target(stored)
    saved = next((target for target in TARGETS.values() if target.number == number), None)
    if number and (saved is None or revision > saved.revision):
        return ["It was saved for a target that this version does not know. Upgrade paddle_qat"]
    names = [target and target.name for target in (saved, own)]
    return (
        []
        if saved is own
        else ["It was saved with target={!r}, but the model has target={!r}".format(*names)]
    )


def describe_mismatch(site: str, stored: ndarray, own: list[int]) -> list[str]:
    version, *rest = stored.ravel().astype(float)
    if round(version) != FORMAT_VERSION or len(rest) != len(own) - 1:
        if 0 < version < FORMAT_VERSION:
            return [
                f"{site} is scaled by {version:.3g}, as in an average that started from zeros. "
                "Apply the average's bias correction"
            ]
        return [
            f"{site} has format version {version:.0f}, not {FORMAT_VERSION}. Upgrade paddle_qat"
        ]
    # An average over checkpoints, as EMA makes, can leave a whole number slightly off.
    differs = np.abs(np.divide(rest, version) - own[1:]) > 0.5 + 0.005 * np.array(own[1:])
    if differs[0]:
        return [f"{site} was saved with {rest[0]:.0f} bits, not {own[1]}"]
    parts = (("grid", slice(1, 3)), ("range or granularity", slice(3, 5)))
    return [f"{site} was saved with another {name}" for name, at in parts if differs[at].any()]
