"""The report for a terminal."""

from __future__ import annotations

import textwrap
from typing import Any

from . import tables

_WIDTH = 100


def as_text(data: dict[str, Any]) -> str:
    # What matters most comes last, where a terminal leaves it on the screen.
    builders = (
        tables.sites,
        tables.folds,
        tables.ops,
        tables.skipped,
        tables.cost,
        tables.sensitivity,
    )
    parts = [_table(table) for build in builders if (table := build(data)).rows]
    if data["advice"]:
        parts.append("\n".join(["Advice", *map(_advice, data["advice"])]))
    return "\n\n".join([*parts, f"Kernel: {data['kernel']}"])


def _table(table: tables.Table) -> str:
    cells = [table.header, *table.rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    lines = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in cells]
    return "\n".join([table.title, *textwrap.wrap(table.note, _WIDTH), *lines])


def _advice(piece: dict[str, Any]) -> str:
    message = textwrap.fill(piece["message"], _WIDTH, initial_indent="- ", subsequent_indent="  ")
    return message + (f"\n      {piece['code']}" if piece["code"] else "")
