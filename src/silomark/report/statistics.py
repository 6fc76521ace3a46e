"""The page of joint statistics."""

import numpy as np
from markupsafe import Markup

from silomark.analysis.results import Bin, Statistics
from silomark.report.charts import BLUE, GREY, chart
from silomark.report.exposure import PROTECTION
from silomark.report.pages import render
from silomark.report.statistics_tables import text_tables

_MOST_PLOTTED = 40


def statistics_page(found: Statistics) -> str:
    binned = {name: one.histogram for name, one in found.numbers.items() if len(one.histogram) > 2}
    plotted = dict(list(binned.items())[:_MOST_PLOTTED])
    return render(
        "statistics.html",
        found=found,
        protection=PROTECTION[found.mode],
        tables=text_tables(found),
        histograms={name: _histogram(n, bins) for n, (name, bins) in enumerate(plotted.items())},
        correlated=list(found.correlations)[:_MOST_PLOTTED],
    )


def _histogram(number: int, bins: list[Bin]) -> Markup:
    inner = [one.high for one in bins if one.high is not None]
    step = np.diff(inner).min()
    edges = np.array([inner[0] - step, *inner, inner[-1] + step])
    widths, drawn = np.diff(edges), dict[str, Markup]()
    # Joined bins are wider, so areas are counts.
    heights = np.array([one.count for one in bins]) * step / widths
    with chart(drawn, f"histogram {number}", "", f"Rows for each {step:g}") as axes:
        colours = [GREY, *[BLUE] * (len(bins) - 2), GREY]
        axes.bar(edges[:-1], heights, widths, align="edge", color=colours, edgecolor="white")
    return drawn.popitem()[1]
