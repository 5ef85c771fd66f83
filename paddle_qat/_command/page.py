"""``report.html``: one file, with the worst pictures. All text that comes from files is escaped."""

from __future__ import annotations

import base64
from collections.abc import Iterable
from html import escape
from typing import Any

import cv2
from numpy import ndarray

from .._judging.judge import Judge
from .._judging.regions import Boxes
from .._judging.verdict import Case
from .report import Report

_WORST = 12
_LONGEST_SIDE, _MOST_ENLARGEMENT = 900, 2
_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.5 system-ui, sans-serif; max-width: 72em; margin: 2em auto; padding: 0 1em }
th, td { text-align: left; vertical-align: top; padding: .2em 1.2em .2em 0 }
th { white-space: nowrap }
td, h3, figcaption { overflow-wrap: anywhere }
h3 { font-size: 1em; margin: 1.8em 0 .4em }
.met, .short { padding: .7em 1em; border-left: 5px solid #2e7d32; background: #edf7ee }
.short { border-color: #c62828; background: #fdeeee }
.pair { display: grid; grid-template-columns: 1fr 1fr; gap: 1em }
figure { margin: 0 }
img { max-width: 100%; max-height: 36em; display: block; border: 1px solid #ccc }
</style>"""


def page_of(report: Report) -> str:
    judge, worst = report.route.reporting.judge, report.verdict.worst(_WORST)
    title = escape(str(report.file))
    parts = [
        _HEAD,
        f"<title>{title}</title>\n<h1>{title}</h1>",
        f'<p class="{"met" if report.is_met else "short"}">{escape(report.headline())}</p>',
        _table(report.rows().items(), has_header=False),
        *(f"<p>Note: {escape(note)}</p>" for note in report.notes()),
        *_attempts(report),
        f"<h2>The worst {report.noun}</h2>",
    ]
    if not worst:
        parts.append("<p>The file gives float's answer for each one.</p>")
    elif isinstance(judge, Boxes):
        parts.append("<p>A green box is on both sides, and a red one on its own side alone.</p>")
    return "\n".join([*parts, *(_case(judge, case) for case in worst), "</html>"])


def _attempts(report: Report) -> list[str]:
    if (choosing := report.route.choosing) is None:
        return []
    rows = [
        (
            each.method.capitalize() + " (written)" * (each is report.best),
            f"{each.agreement:.1%}",
            "" if each.result.speed is None else f"{each.result.speed:.2f}",
        )
        for each in report.route.attempts
    ]
    left = ", ".join(report.best.float_layers)
    return [
        "<h2>What was tried</h2>",
        f"<p>On {len(choosing.examples)} other {report.noun}, whose floor is "
        f"{choosing.floor.agreement:.1%}.</p>",
        _table([("Method", "Agreement", "Speed"), *rows], has_header=True),
        f"<p>Left float: {escape(left)}</p>" if left else "",
    ]


def _table(rows: Iterable[tuple[str, ...]], has_header: bool) -> str:
    lines = []
    for number, row in enumerate(rows):
        tags = ("th" if (number if has_header else at) == 0 else "td" for at in range(len(row)))
        cells = (f"<{tag}>{escape(text)}</{tag}>" for tag, text in zip(tags, row))
        lines.append(f"<tr>{''.join(cells)}</tr>")
    return "\n".join(["<table>", *lines, "</table>"])


def _case(judge: Judge, case: Case) -> str:
    picture = case.example.to_look_at(judge.draws_on_original)
    sides = (("Float", case.wanted, case.given), ("Quantized", case.given, case.wanted))
    figures = (
        f"<figure>{'' if picture is None else _image(judge, picture, answer, other)}"
        f"<figcaption><b>{name}:</b> {escape(judge.caption(answer))}</figcaption></figure>"
        for name, answer, other in sides
    )
    title = f"{case.example}: {case.kept / case.total:.1%} agreement"
    return f'<h3>{escape(title)}</h3>\n<div class="pair">{"".join(figures)}</div>'


def _image(judge: Judge, picture: ndarray, answer: Any, other: Any) -> str:
    factor = min(_LONGEST_SIDE / max(picture.shape), _MOST_ENLARGEMENT)
    size = [max(round(side * factor), 1) for side in picture.shape[1::-1]]
    canvas = cv2.resize(picture, size, interpolation=cv2.INTER_AREA)
    encoded = cv2.imencode(".jpg", judge.draw(canvas, answer, other, factor))[1]
    return f'<img alt="" src="data:image/jpeg;base64,{base64.b64encode(encoded).decode()}">'
