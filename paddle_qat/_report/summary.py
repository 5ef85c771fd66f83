"""``summary``: what was quantized, what it costs and where it hurts."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from paddle import nn

from .._checks import check_model
from .._files import publish, staging_folder
from .._paddle.structure import map_leaves
from .._planning.scope import named_layers
from .._runtime.modes import notice_edits, target_of
from . import description, page
from .advice import advise
from .inventory import named_sites
from .measuring import measure
from .probing import probe_mode
from .sensitivity import Metric, sites_by_layer
from .text import as_text


class Summary:
    """A report on a model. ``str()`` gives text, ``to_dict()`` plain data, ``save`` a file."""

    def __init__(self, data: dict[str, Any]) -> None:
        self._json = json.dumps(map_leaves(data, _finite_or_none), indent=2, allow_nan=False)

    def to_dict(self) -> dict[str, Any]:
        return dict(json.loads(self._json))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write ``.json``, or ``.html``: one page that needs no other file.

        If that fails, an earlier file of the name stays whole.
        """
        target = Path(path)
        suffix = target.suffix.lower()
        if suffix not in (".json", ".html"):
            raise ValueError(f"The path must end in .json or .html, got {os.fspath(path)!r}.")
        content = self._json + "\n" if suffix == ".json" else page.as_page(self.to_dict())
        with staging_folder(target.parent) as folder:
            (folder / target.name).write_text(content, encoding="utf-8")
            publish([folder / target.name], target.parent)

    def __repr__(self) -> str:
        return as_text(self.to_dict())

    def _repr_html_(self) -> str:
        data = self.to_dict()
        try:
            plots = page.histograms(data)
        except ImportError as error:
            plots = page.note(str(error))
        return page.as_fragment(data, plots)


def _finite_or_none(_: Any, value: Any) -> Any:
    """JSON has no NaN or infinity."""
    return None if isinstance(value, float) and not math.isfinite(value) else value


def summary(
    model: nn.Layer, batches: Iterable[Any] | None = None, *, metric: Metric | None = None
) -> Summary:
    """Each site of ``model``, each fold and functional op, and what was left float and why.

    The model, its ranges, its mode and the random state stay as they are.

    Args:
        batches: As for ``calibrate``. With them the report adds the costs, each site's noise,
            clipping and levels, and the layers ranked by the harm that each does alone. Each
            runs through the model about ten times.
        metric: ``metric(model)`` returns a number, higher if better, such as an accuracy or a
            negated loss. Layers are then ranked by how much of it they lose, not by output error.

    Examples:
        >>> model, images = paddle.vision.models.LeNet(), paddle.rand([8, 1, 28, 28])
        >>> model = paddle_qat.quantize(model, rules=[paddle_qat.Rule("fc.1", weight_bits=2)])
        >>> report = summary(paddle_qat.calibrate(model, [images]), [images])
        >>> report.to_dict()["advice"][0]["code"]
        "Rule('fc.1', weight_bits=8)"
    """
    check_model(model)
    if metric is not None and (not callable(metric) or isinstance(metric, nn.Layer)):
        raise TypeError(
            "metric must be a function that takes the model and returns a number, higher if "
            f"better, such as lambda model: accuracy(model, data); got {metric!r}."
        )
    if metric is not None and batches is None:
        raise ValueError("A metric needs batches too: summary(model, batches, metric=metric).")
    notice_edits(model)
    layers = named_layers(model)
    groups = sites_by_layer(layers)
    data: dict[str, Any] = {
        "model": model.__class__.__name__,
        "target": getattr(target_of(model), "name", None),
        "folds": description.folds(layers),
        "skipped": description.skipped(layers),
        "kernel": description.kernel(model),
    }
    ops = description.ops(layers)
    with probe_mode(model):
        rows = {
            site: description.describe_site(name, layers[name], site)
            for name, site in named_sites(layers)
        }
        if batches is not None:
            measured = measure(layers, groups, batches, metric)
            rows = {site: row | measured.sites[site] for site, row in rows.items()}
            data |= measured.model
            ops = {step: row | {"values": measured.values_of(step)} for step, row in ops.items()}
    advice = advise(rows, groups, data.get("sensitivity", []), data.get("output_error", 0))
    return Summary(
        data | {"sites": list(rows.values()), "ops": list(ops.values()), "advice": advice}
    )
