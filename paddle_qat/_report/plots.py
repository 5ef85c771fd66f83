"""A site's histogram under its grid. No name from the model reaches the plotting library."""

from __future__ import annotations

import io
from typing import Any

import numpy as np

MISSING_MATPLOTLIB = (
    "The report's histograms need matplotlib. "
    'Run: pip install matplotlib (or, in a checkout, pip install ".[report]").'
)


def histogram_svg(histogram: dict[str, Any]) -> str:
    try:
        from matplotlib import style
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError(MISSING_MATPLOTLIB) from error

    heights, ends = np.log1p(histogram["counts"]), histogram["ends"]
    edges = np.linspace(histogram["low"], histogram["high"], len(heights) + 1)
    top, file = heights.max() * 1.08, io.StringIO()
    # A Figure of its own and the default style leave the user's backend and plots out of it.
    with style.context(["default", {"svg.fonttype": "none", "svg.hashsalt": "paddle_qat"}]):
        figure = Figure((2.7, 1.15))
        axes = figure.add_axes((0.04, 0.18, 0.92, 0.8), ylim=(0, top), yticks=[])
        axes.stairs(heights, edges, fill=True, color="#7fa9d6", linewidth=0)
        axes.vlines(histogram["levels"], 0, top, color="#33404d", linewidth=0.4, alpha=0.6)
        axes.vlines(ends, 0, top, color="#d1495b", linewidth=1.2)
        axes.spines[["left", "top", "right"]].set_visible(False)
        axes.locator_params("x", nbins=5)
        axes.xaxis.set_major_formatter(lambda value, _: f"{value:.3g}")
        axes.tick_params(labelsize=8, length=2, pad=1.5)
        figure.savefig(file, format="svg", metadata={"Date": None})
    return file.getvalue()
