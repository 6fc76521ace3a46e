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
    lows, highs = np.array([(one.low, one.high) for one in bins], float).T
    step, is_open = np.min((highs - lows)[highs > lows], initial=np.inf), np.isnan(highs - lows)
    step = step if np.isfinite(step) else 1.0
    widths, drawn = np.fmax(highs - lows, step), dict[str, Markup]()
    # Joined bins are wider, so areas are counts.
    heights = np.array([one.count for one in bins]) * step / widths
    with chart(drawn, f"histogram {number}", "", f"Rows for each {step:.3g}") as axes:
        starts, colours = (
            np.where(np.isnan(lows), highs - step, lows),
            np.where(is_open, GREY, BLUE),
        )
        axes.bar(starts, heights, widths, align="edge", color=colours, edgecolor="white")
    return drawn.popitem()[1]
