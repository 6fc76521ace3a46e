"""The report's charts, as inline SVG. They hold numbers and fixed words only."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import NormalDist

import matplotlib
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from silomark.report.results import RunReport
from silomark.watermark.verdict import FALSE_ALARM_RATE

_BLUE, _GREEN, _GREY = "#1f5fa8", "#1a7f4b", "#667085"


def charts(report: RunReport) -> dict[str, Markup]:
    """Each chart that applies, by name."""
    drawn: dict[str, Markup] = {}
    metric, title = (
        ("accuracy", "Accuracy") if report.task == "classification" else ("rmse", "RMSE")
    )
    points = [(r.round, v) for r in report.history if (v := getattr(r.metrics, metric)) is not None]
    if points:
        with _chart(drawn, "quality", "Round", title) as axes:
            axes.plot(*zip(*points, strict=True), color=_BLUE, marker=".")
    if report.verdict is not None:
        with _chart(drawn, "strength", "Round", "Score (z)") as axes:
            predicted = [(r.round, r.predicted_score) for r in report.history]
            if predicted[-1][1] is not None:
                axes.plot(
                    *zip(*predicted, strict=True), color=_BLUE, label="Predicted by the pilot"
                )
            score = report.verdict.score
            axes.plot(report.rounds, score, "o", color=_GREEN, label="Measured with the key")
            threshold = -NormalDist().inv_cdf(FALSE_ALARM_RATE)
            axes.axhline(threshold, color=_GREY, linestyle="--", label="Proof at p = 1e-9")
            axes.update_datalim([(0, 0)])
            axes.legend(frameon=False)
    if bins := report.metrics.calibration:
        with _chart(drawn, "calibration", "Predicted", "Observed") as axes:
            axes.plot([b.predicted for b in bins], [b.observed for b in bins], "o-", color=_BLUE)
            axes.axline((bins[0].predicted,) * 2, slope=1, color=_GREY, linestyle="--")
            if report.task == "classification":
                axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    return drawn


@contextmanager
def _chart(drawn: dict[str, Markup], name: str, across: str, up: str) -> Iterator[Axes]:
    figure = Figure(figsize=(5.2, 3.1))
    axes = figure.add_axes((0.14, 0.16, 0.83, 0.8), xlabel=across, ylabel=up)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    if across == "Round":
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    yield axes
    text = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": name}):
        unsigned = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(text, format="svg", transparent=True, metadata=unsigned)
    drawn[name] = Markup(text.getvalue()[text.getvalue().index("<svg") :])
