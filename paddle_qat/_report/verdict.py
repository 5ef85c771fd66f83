"""The few lines that a report opens with."""

from __future__ import annotations

import math
from typing import Any

from .._checks import first_few
from .inventory import FLOAT_BITS
from .tables import layer_name

_NEAR, _FAR = 0.05, 0.25
"""Errors over the size of the float outputs."""


def verdict(data: dict[str, Any]) -> list[str]:
    sites = [row for row in data["sites"] if row["bits"] != FLOAT_BITS or not row["repair"]]
    if not data["sites"]:
        return [f"{data['model']} is not quantized. Call paddle_qat.quantize(model) first."]
    weights = [row for row in sites if row["role"] == "weight"]
    activations = [row for row in sites if row["role"] != "weight"]
    target = "no target" if data["target"] is None else f"target {data['target']!r}"
    lines = [
        f"{data['model']}, {target}: {_counted(weights, 'weight')} and "
        f"{_counted(activations, 'activation')}."
    ]
    floats = [*data["skipped"], *(row for row in data["sites"] if row not in sites)]
    if names := list(dict.fromkeys(map(layer_name, floats))):
        lines.append(f"In float: {first_few(names)}.")
    if unseen := sum(row["unseen"] for row in sites):
        return [*lines, f"Not ready to ship: {unseen} of the sites have no range yet."]
    if "output_error" not in data:
        return [*lines, "To measure its accuracy, call summary(model, batches)."]
    return [*lines, _accuracy(data)]


def _counted(rows: list[dict[str, Any]], noun: str) -> str:
    bits = " or ".join(map(str, sorted({row["bits"] for row in rows})))
    return f"{len(rows)} {noun}{'s' * (len(rows) != 1)}" + (f" at {bits} bits" if rows else "")


def _accuracy(data: dict[str, Any]) -> str:
    if data["output_error"] is None:
        return "Not ready to ship: its outputs are not finite."
    error = math.sqrt(data["output_error"])
    judgement = (
        "Near float" if error < _NEAR else "Check your metric" if error < _FAR else "Far from float"
    )
    worst = [layer_name(row) for row in data["sensitivity"][:3] if row["harm"] != 0]
    blame = f" The most harm is done by {', '.join(worst)}." if worst else ""
    return f"{judgement}: the error is {error:.1%} of the size of the float outputs.{blame}"
