"""The report as tables of strings, for the text and the page alike."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from .inventory import op_name

Row = dict[str, Any]
Columns = dict[str, Callable[[Row], Any]]


class Table(NamedTuple):
    title: str
    note: str
    header: list[str]
    rows: list[list[str]]
    bars: dict[str, list[float]]
    """For some columns, a length from 0 to 1 to draw in each row."""


def layer_name(row: Row) -> str:
    return op_name(row["layer"], row.get("op")) or "(model)"


def role(row: Row) -> str:
    return str(row["weight"] or row["role"]) + (f" #{row['call']}" if row["call"] else "")


def quality(row: Row) -> dict[str, str]:
    """What was measured at a site."""
    if not row.get("values") and not row.get("not_finite"):
        return {"SNR": "not reached"} if "values" in row else {}
    snr = "exact" if row["snr_db"] is None else f"{row['snr_db']:.1f} dB"
    return {
        "SNR": "not finite" if row["not_finite"] else snr,
        "clipped": f"{row['clipped'] or 0:.2%}",
        "levels": f"{row['levels_used'] or '?'}/{row['levels']}",
    }


def _number(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.3g}"


def _count(value: float) -> str:
    for suffix, unit in (("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if value >= unit * 0.9995:
            return f"{value / unit:.3g}{suffix}"
    return f"{value:.3g}"


def _range(row: Row) -> str:
    if row["range"] is None:
        return "never seen" if row["unseen"] else ""
    return "[{:.3g}, {:.3g}]".format(*row["range"])


def _preprocess(row: Row) -> str | None:
    return row["preprocess"] if row["alpha"] is None else f"PACT(alpha={row['alpha']:.3g})"


def _table(
    title: str,
    rows: list[Row],
    columns: Columns,
    note: str = "",
    bars: dict[str, list[float]] | None = None,
) -> Table:
    cells = {
        header: ["" if (value := read(row)) is None else str(value) for row in rows]
        for header, read in ({"layer": layer_name} | columns).items()
    }
    cells = {header: column for header, column in cells.items() if any(column)}
    lines = [list(line) for line in zip(*cells.values())]
    return Table(title, note, list(cells), lines, bars or {})


def sites(data: Row) -> Table:
    columns: Columns = {
        "role": role,
        "bits": lambda row: row["bits"],
        "preprocess": _preprocess,
        "quantizer": lambda row: row["quantizer"],
        "range": _range,
        "calibrate": lambda row: row["repair"],
        "SNR": lambda row: quality(row).get("SNR"),
        "clipped": lambda row: quality(row).get("clipped"),
        "levels": lambda row: quality(row).get("levels"),
        "reason": lambda row: None if row["reason"] == row["weight"] else row["reason"],
        "rule": lambda row: row["rule"],
    }
    return _table(f"Sites ({len(data['sites'])})", data["sites"], columns)


def folds(data: Row) -> Table:
    columns: Columns = {"batch_norm": lambda row: row["batch_norm"]}
    return _table(f"Folded BatchNorms ({len(data['folds'])})", data["folds"], columns)


def ops(data: Row) -> Table:
    rows = [row | {"layer": row["name"], "op": None} for row in data["ops"]]
    columns: Columns = {
        "runs": _how_it_runs,
        "bits": lambda row: " x ".join(map(str, row["operand_bits"])),
        "values": lambda row: _count(row["values"]) if "values" in row else None,
    }
    return _table(f"Functional ops ({len(rows)})", rows, columns)


def _how_it_runs(row: Row) -> str:
    if row["folded_into"]:
        return f"folded into {', '.join(row['folded_into'])}"
    return "on integers" if row["integer"] else "in float"


def skipped(data: Row) -> Table:
    columns: Columns = {"reason": lambda row: row["reason"]}
    return _table(f"Left float ({len(data['skipped'])})", data["skipped"], columns)


def sensitivity(data: Row) -> Table:
    rows, metric = data.get("sensitivity", []), data.get("metric")
    columns: Columns = {"output error": lambda row: _number(row["output_error"])}
    note = (
        "Each layer quantized alone. Output error is the squared error relative to the float "
        f"output; all layers together give {_number(data.get('output_error'))}."
    )
    if metric:
        columns = {"metric lost": lambda row: _number(row["harm"])} | columns
        note += " The metric is {float:.4g} in float and {quantized} quantized.".format(
            float=metric["float"], quantized=_number(metric["quantized"])
        )
    largest = max((row["harm"] or 0 for row in rows), default=0)
    lengths = [
        1 if row["harm"] is None else max(row["harm"], 0) / largest if largest > 0 else 0
        for row in rows
    ]
    return _table("Harm, worst first", rows, columns, note, {next(iter(columns)): lengths})


def cost(data: Row) -> Table:
    total = data.get("cost", {"layers": []})
    rows = total["layers"] and [*total["layers"], total | {"layer": "(total)"}]
    columns: Columns = {
        "part": lambda row: None if row.get("part") == "weight" else row.get("part"),
        "bits": lambda row: "{input_bits} x {weight_bits}".format(**row) if "part" in row else None,
        "multiplications": lambda row: _count(row["multiplications"]),
    }
    bars = {}
    for kind in ("compute", "linear_compute", "memory"):
        header, largest = kind.replace("_", " "), max((r[kind] for r in rows[:-1]), default=0)
        columns[header] = _cost_cell(kind)
        bars[header] = [row[kind] / (largest or 1) for row in rows[:-1]] + [0]
    note = (
        "For one example. Bits are input x weight, memory is in bits, and shares are of all-16-bit."
    )
    return _table("Cost", rows, columns, note, bars)


def _cost_cell(kind: str) -> Callable[[Row], str]:
    return lambda row: f"{_count(row[kind])} ({row[f'{kind}_ratio']:.1%})" if row[kind] else "0"
