"""The report as HTML, with no script and nothing to fetch."""

from __future__ import annotations

import base64
from html import escape
from typing import Any

from . import tables
from .plots import histogram_svg
from .verdict import verdict

# Scoped, because a notebook puts it on a page with other things.
_STYLE = """
.qat-report { font: 14px/1.45 system-ui, sans-serif; color: #1f2933; background: #fff;
  max-width: 1200px; margin: auto; padding: 8px 20px 20px; }
.qat-report h1 { font-size: 22px; margin: 10px 0 2px; }
.qat-report h2 { font-size: 16px; margin: 22px 0 4px; }
.qat-report p { margin: 2px 0 6px; }
.qat-report .note { color: #5a6773; }
.qat-report code { background: #eef2f6; color: inherit; padding: 2px 6px; user-select: all; }
.qat-report ul { margin: 0; padding-left: 20px; }
.qat-report li { margin-bottom: 8px; overflow-wrap: anywhere; }
.qat-report .scroll { overflow-x: auto; }
.qat-report table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
.qat-report th, .qat-report td { text-align: left; padding: 2px 12px 2px 4px; color: inherit;
  border-bottom: 1px solid #e4e8ec; font-size: 13px; }
.qat-report td.bar { min-width: 150px; background: linear-gradient(#c5daef, #c5daef) no-repeat;
  background-position: left center; }
.qat-report .plots { display: grid; gap: 12px;
  grid-template-columns: repeat(auto-fill, minmax(250px, 1fr)); }
.qat-report figure { margin: 0; font-size: 12px; overflow-wrap: anywhere; }
.qat-report img { width: 100%; }
"""


def as_page(data: dict[str, Any]) -> str:
    return (
        '<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>Quantization of {escape(data['model'])}</title>\n</head>\n<body>\n"
        f"{as_fragment(data, histograms(data))}\n</body>\n</html>\n"
    )


def as_fragment(data: dict[str, Any], plots: str) -> str:
    parts = [
        f'<div class="qat-report"><style>{_STYLE}</style>',
        f"<h1>Quantization of {escape(data['model'])}</h1>",
        *(f"<p>{escape(line)}</p>" for line in verdict(data)),
        note(_headline(data)),
        _advice(data["advice"]),
        _table(tables.sensitivity(data)),
        plots,
        *(
            _table(f(data))
            for f in (tables.cost, tables.sites, tables.skipped, tables.folds, tables.ops)
        ),
        "</div>",
    ]
    return "\n".join(part for part in parts if part)


def note(text: str) -> str:
    return f'<p class="note">{escape(text)}</p>' if text else ""


def _headline(data: dict[str, Any]) -> str:
    facts = [f"{len(data['sites'])} sites", f"kernel: {data['kernel']}"]
    cost = data.get("cost")
    if cost and cost["weights"]:
        facts[1:1] = [
            f"{cost['average_weight_bits']:.3g} bits a weight",
            f"{cost['memory'] / 8000:,.1f} kB of weights",
            f"{cost['compute_ratio']:.1%} of the 16-bit compute",
        ]
    return " \N{MIDDLE DOT} ".join(facts)


def _advice(advice: list[dict[str, Any]]) -> str:
    items = [
        f"<li>{escape(piece['message'])}"
        + (f"<br><code>{escape(piece['code'])}</code>" if piece["code"] else "")
        + "</li>"
        for piece in advice
    ]
    return f"<h2>Advice</h2><ul>{''.join(items)}</ul>" if items else ""


def _table(table: tables.Table) -> str:
    if not table.rows:
        return ""
    lines = ["".join(f"<th>{escape(header)}</th>" for header in table.header)]
    for index, row in enumerate(table.rows):
        cells = []
        for header, cell in zip(table.header, row):
            bar = table.bars.get(header)
            style = (
                f' class="bar" style="background-size: {bar[index] * 0.95:.1%} 80%"' if bar else ""
            )
            cells.append(f"<td{style}>{escape(cell)}</td>")
        lines.append("".join(cells))
    body = "\n".join(f"<tr>{line}</tr>" for line in lines)
    return (
        f"<h2>{escape(table.title)}</h2>{note(table.note)}"
        f'<div class="scroll"><table>{body}</table></div>'
    )


def histograms(data: dict[str, Any]) -> str:
    figures = "\n".join(_figure(row) for row in data["sites"] if row.get("histogram"))
    if not figures:
        return ""
    key = note(
        "What reaches each site, with counts on a logarithmic scale. Red lines are the ends of "
        "the grid; grey lines are its levels, if there are at most 64."
    )
    return f'<h2>Values under their grids</h2>{key}<div class="plots">{figures}</div>'


def _figure(row: dict[str, Any]) -> str:
    image = base64.b64encode(histogram_svg(row["histogram"]).encode()).decode()
    unit = ", in levels" if row["histogram"]["unit"] == "level" else ""
    facts = "{SNR}, {clipped} clipped, {levels} levels".format(**tables.quality(row))
    return (
        f"<figure><figcaption><b>{escape(tables.layer_name(row))}</b> {escape(tables.role(row))}, "
        f'{row["bits"]}-bit{unit}<br><span class="note">{escape(facts)}</span></figcaption>'
        f'<img alt="histogram" src="data:image/svg+xml;base64,{image}"></figure>'
    )
