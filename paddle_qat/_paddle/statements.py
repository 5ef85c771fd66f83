"""Where in the user's source a traced call comes from.

``to_static`` runs rewritten code, in which a branch or a loop's body is a function of its own. Its
table of origins leads back to a statement, though not to a column.
"""

from __future__ import annotations

import ast
import functools
import linecache
import os
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

import paddle
from paddle.jit.dy2static.origin_info import global_origin_info_map

from .interception import CallSite, users_frames

_LIBRARIES = tuple(
    os.path.dirname(file) + os.sep for file in (paddle.__file__, os.path.dirname(__file__))
)
_PADDLES_MODELS = os.path.dirname(paddle.vision.models.__file__)


class Statement(NamedTuple):
    function: str
    lines: range
    """Counted from the function's start, as in a ``CallSite``."""


def statements(frame: FrameType, last: FrameType | None = None) -> tuple[Statement, ...]:
    """The user's statements on the way from ``frame`` up to ``last``, or to the top."""
    found, frames = [], users_frames(frame, last)
    for each in (x for x in frames if not x.f_code.co_name.startswith("<")):
        code = each.f_code
        origin = global_origin_info_map.get((code.co_filename, each.f_lineno))
        if origin is None:
            line = each.f_lineno - code.co_firstlineno
            found.append(Statement(code.co_name, range(line, line + 1)))
            continue
        file, name = origin.location.filepath, origin.function_name
        if not file.startswith(_LIBRARIES) or file.startswith(_PADDLES_MODELS):
            found.append(Statement(name, _lines_of_statement(file, origin.location.lineno)))
        if code.co_name != name:  # The frames up to the function's own are parts of it.
            next((outer for outer in frames if outer.f_code.co_name == name), None)
    return tuple(found)


def leads_to(place: CallSite, way: tuple[Statement, ...], is_whole: bool = True) -> bool:
    """Whether an eager call came this way. Unless it ``is_whole``, the way may go further up."""
    named = [position for position in place if not position[0].startswith("<")]
    if len(named) > len(way) or (is_whole and len(named) < len(way)):
        return False
    return all(at[0] == own.function and at[1] in own.lines for at, own in zip(named, way))


def _lines_of_statement(file: str, line: int) -> range:
    start, lines = 0, range(line, line + 1)
    for node in _enclosing(_parsed("".join(linecache.getlines(file))), line):
        body = getattr(node, "body", None)  # Of a compound statement, only the head counts.
        lines = range(
            node.lineno, max(body[0].lineno, node.lineno + 1) if body else node.end_lineno + 1
        )
        if isinstance(node, ast.FunctionDef):
            start = min([node.lineno, *(part.lineno for part in node.decorator_list)])
    return range(lines.start - start, lines.stop - start)


@functools.lru_cache(maxsize=16)
def _parsed(source: str) -> ast.AST:
    return ast.parse(source)


def _enclosing(node: ast.AST, line: int) -> Iterator[Any]:
    """The statements that hold a line, the outermost first."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt) and child.lineno <= line <= (child.end_lineno or 0):
            yield child
            yield from _enclosing(child, line)
        elif not isinstance(child, (ast.stmt, ast.expr)):  # Such as an ``except`` clause.
            yield from _enclosing(child, line)
