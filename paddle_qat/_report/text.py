"""The report for a terminal."""

from __future__ import annotations

import textwrap
from typing import Any

from . import tables
from .verdict import verdict

_WIDTH = 100


def as_text(data: dict[str, Any]) -> str:
    parts = ["\n".join(textwrap.fill(line, _WIDTH) for line in verdict(data))]
    if data["advice"]:
        parts.append("\n".join(["Advice", *map(_advice, data["advice"])]))
    builders = (
        tables.sensitivity,
        tables.skipped,
        tables.cost,
        tables.sites,
        tables.folds,
        tables.ops,
    )
    parts += [_table(table) for build in builders if (table := build(data)).rows]
    return "\n\n".join([*parts, f"Kernel: {data['kernel']}"])


def _table(table: tables.Table) -> str:
    cells = [table.header, *table.rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    lines = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in cells]
    return "\n".join([table.title, *textwrap.wrap(table.note, _WIDTH), *lines])


def _advice(piece: dict[str, Any]) -> str:
    message = textwrap.fill(piece["message"], _WIDTH, initial_indent="- ", subsequent_indent="  ")
    return message + (f"\n      {piece['code']}" if piece["code"] else "")
