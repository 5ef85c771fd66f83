"""``summary``: what was quantized, and what was not."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from paddle import nn

from ._checks import check_model
from ._kernels import kernel_name
from ._planning.plan import NOT_REACHED
from ._planning.scope import named_layers
from .wrappers._site import Site
from .wrappers._weighted import WeightedWrapper, wrapper_for


class Summary:
    """A report on a model. ``str()`` gives tables, ``to_dict()`` plain data."""

    def __init__(self, data: dict[str, Any]) -> None:
        self._json = json.dumps(data, indent=2)

    def to_dict(self) -> dict[str, Any]:
        return dict(json.loads(self._json))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report as JSON."""
        if Path(path).suffix != ".json":
            raise ValueError(f"The path must end in .json, got {os.fspath(path)!r}.")
        Path(path).write_text(self._json + "\n", encoding="utf-8")

    def __repr__(self) -> str:
        data = self.to_dict()
        columns = ("layer", "role", "call", "bits", "preprocess", "quantizer", "reason", "rule")
        parts = [
            _table("Sites", data["sites"], columns),
            _table("Folded BatchNorms", data["folds"], ("layer", "batch_norm")),
            _table("Left float", data["skipped"], ("layer", "reason")),
            f"Kernel: {data['kernel']}",
        ]
        return "\n\n".join(part for part in parts if part)


def summary(model: nn.Layer) -> Summary:
    """Each site of ``model``, each folded BatchNorm, and what was left float and why.

    Example:
        >>> model = paddle_qat.quantize(paddle.vision.models.LeNet())
        >>> len(summary(model).to_dict()["sites"])
        10
    """
    check_model(model)
    layers = named_layers(model)
    names = {id(layer): name for name, layer in layers.items()}
    parameters = model.parameters()
    folds = {name: layer._fold for name, layer in layers.items() if _is_wrapped(layer)}
    return Summary(
        {
            "sites": [_site_row(name, site) for name, site in named_sites(layers)],
            "folds": [
                {"layer": name, "batch_norm": names.get(id(fold.norm), fold.norm_name)}
                for name, fold in folds.items()
                if fold is not None
            ],
            "skipped": [{"layer": name, "reason": why} for name, why in _skipped(layers)],
            "kernel": kernel_name(parameters[0]) if parameters else None,
        }
    )


def _is_wrapped(layer: nn.Layer) -> bool:
    return isinstance(layer, WeightedWrapper)


def named_sites(layers: dict[str, nn.Layer]) -> Iterator[tuple[str, Site]]:
    """Each site once, with the name of the layer whose tensor it quantizes."""
    seen = set()
    for name, layer in layers.items():
        sites = [layer.weight_site] if _is_wrapped(layer) and layer.weight_site else []
        sites += layer._ports.sites() if "_ports" in vars(layer) else []
        for site in sites:
            if site not in seen:
                seen.add(site)
                yield name, site


def _site_row(name: str, site: Site) -> dict[str, Any]:
    bits = getattr(site.quantizer, "bits", None)
    return {
        "layer": name,
        "role": site.info.role,
        "bits": bits if isinstance(bits, int) else site.info.bits,
        "preprocess": None if site.preprocess is None else type(site.preprocess).__name__,
        "quantizer": getattr(site.quantizer, "scheme", type(site.quantizer).__name__),
        "call": 0,
        "reason": "built directly",
        "rule": None,
    } | site.notes


def _skipped(layers: dict[str, nn.Layer]) -> list[tuple[str, str]]:
    notes: dict[tuple[str, str], None] = {}
    for prefix, layer in layers.items():
        for skip in vars(layer).get("_left_float", ()):
            name = ".".join(part for part in (prefix, skip.layer) if part)
            # A later call of ``quantize`` may have taken a layer that an earlier one skipped.
            if skip.reason == NOT_REACHED or not _is_wrapped(layers.get(name)):
                notes[name, skip.reason] = None
    explained = {name for name, _ in notes}
    for name, layer in layers.items():
        if wrapper_for(layer) and not _is_wrapped(layer) and name not in explained:
            notes[name, "quantize was not called on it"] = None
    return list(notes)


def _table(title: str, rows: list[dict[str, Any]], columns: Sequence[str]) -> str:
    if not rows:
        return ""
    rows = [row | {"layer": row["layer"] or "(model)"} for row in rows]
    columns = [column for column in columns if any(row[column] for row in rows)]
    cells = [list(columns)] + [
        ["" if row[column] is None else str(row[column]) for column in columns] for row in rows
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in cells]
    return "\n".join([f"{title} ({len(rows)})", *lines])
