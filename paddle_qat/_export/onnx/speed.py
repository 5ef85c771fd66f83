"""Timing an ONNX file against the same graph in float."""

from __future__ import annotations

import functools
import json
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx_ir as ir
from numpy import ndarray

from ..emitters import Marks, WeightMark
from ..formats import Speed
from ..runners.server import speed_up
from . import files
from .builder import MARKER_DOMAIN, MARKER_OP, Builder
from .float_convolutions import keep_blocked_layout
from .values import with_outputs

_PROFILED_RUNS, _OPS_SHOWN = 3, 3


def in_float(marked: ir.Model, marks: Marks) -> ir.Model:
    """``marked`` is changed in place. Its folds stay, so float gains by them too."""
    builder = Builder(marked)
    for node in builder.nodes(MARKER_OP):
        mark = marks.get(node.attributes["key"].as_string())
        if isinstance(mark, WeightMark):
            values = mark.weight.values().astype(np.float32)
            node.replace_input_with(0, builder.at(node).store(values, "weight"))
        builder.bypass(node)
    keep_blocked_layout(builder)
    marked.graph.opset_imports.pop(MARKER_DOMAIN, None)
    return with_outputs(marked, [str(y.name) for y in marked.graph.outputs])


def speed_in_runtime(path: Path, float_path: Path, feeds: dict[str, ndarray]) -> Speed:
    sessions = (files.timed_session(each) for each in (path, float_path))
    ratio = speed_up(*(functools.partial(session.run, None, feeds) for session in sessions))
    return Speed(ratio, _slowest_ops(path, feeds) if ratio < 1 else {})


def _slowest_ops(path: Path, feeds: dict[str, ndarray]) -> dict[str, float]:
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        session = files.timed_session(path, profile=Path(scratch, "profile"))
        for _ in range(_PROFILED_RUNS):
            session.run(None, feeds)
        events = json.loads(Path(session.end_profiling()).read_bytes())
    times: Counter[str] = Counter()
    for event in (event for event in events if event["name"].endswith("_kernel_time")):
        times[event["args"]["op_name"]] += event["dur"]
    return {op: time / max(sum(times.values()), 1) for op, time in times.most_common(_OPS_SHOWN)}
