"""The report's charts, as inline SVG. They hold numbers and fixed words only."""

import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from statistics import NormalDist

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from silomark.errors import FileError
from silomark.report.results import RunReport, StressReport
from silomark.watermark.chance import FALSE_ALARM_RATE

BLUE, _GREEN, GREY = "#1f5fa8", "#1a7f4b", "#667085"
_RED = "#b42318"
_PROOF = -NormalDist().inv_cdf(FALSE_ALARM_RATE)


def run_charts(report: RunReport) -> dict[str, Markup]:
    """Each chart that applies, by name."""
    drawn: dict[str, Markup] = {}
    metric, title = (
        ("accuracy", "Accuracy") if report.task == "classification" else ("rmse", "RMSE")
    )
    points = [(r.round, v) for r in report.history if (v := getattr(r.metrics, metric)) is not None]
    if len(points) > 1:
        with chart(drawn, "quality", "Round", title) as axes:
            axes.plot(*zip(*points, strict=True), color=BLUE, marker=".")
    if report.verdict is not None or report.method == "additive":
        with chart(drawn, "strength", "Round", "Score (z)") as axes:
            predicted = [(r.round, r.predicted_score) for r in report.history]
            if predicted[-1][1] is not None:
                axes.plot(*zip(*predicted, strict=True), color=BLUE, label="Predicted by the pilot")
            if report.verdict is not None:
                score = report.verdict.score
                axes.plot(report.rounds, score, "o", color=_GREEN, label="Measured with the key")
            axes.axhline(_PROOF, color=GREY, linestyle="--", label="Proof at p = 1e-9")
            axes.update_datalim([(0, 0)])
            axes.legend(frameon=False)
    if bins := report.metrics.calibration:
        with chart(drawn, "calibration", "Predicted", "Observed") as axes:
            axes.plot([b.predicted for b in bins], [b.observed for b in bins], "o-", color=BLUE)
            axes.axline((bins[0].predicted,) * 2, slope=1, color=GREY, linestyle="--")
            if report.task == "classification":
                axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    return drawn


def stress_charts(report: StressReport) -> dict[str, Markup]:
    drawn: dict[str, Markup] = {}
    working = [attack for attack in report.attacks if attack.quality is not None]
    evidence = {"Ownership": [attack.score for attack in working]}
    if report.traceable:
        evidence["Tracing"] = [min(a.named.values()) if a.traced else 0.0 for a in working]
    qualities = np.array([attack.quality for attack in working], float).clip(0)
    insiders = np.array([attack.insider for attack in working])
    for name, scores in evidence.items():
        with chart(
            drawn, name, "Accuracy" if report.metric == "accuracy" else "R²", "Score (z)"
        ) as axes:
            for chosen, style, label in ((~insiders, "o", "Anyone"), (insiders, "^", "A site")):
                colour = _GREEN if label == "A site" else BLUE
                points = qualities[chosen], np.array(scores)[chosen].clip(0)
                axes.plot(*points, style, color=colour, label=label, alpha=0.7, clip_on=False)
            axes.axvline(report.alone, color=GREY, linestyle="--", label="One site alone")
            corner = report.alone + 0.01, max(report.alone, qualities.max()) + 0.02
            axes.fill_between(corner, 0, _PROOF, color=_RED, alpha=0.25, linewidth=0)
            axes.set_yscale("symlog", linthresh=10)
            axes.set_yticks([0, 6, 20, 50, 100, 200], ["0", "6", "20", "50", "100", "200"])
            axes.legend(frameon=False, loc="lower left")
    return drawn


def curve_file(points: Mapping[int, float], across: str, up: str, path: Path) -> bytes:
    """One curve, in the form that the file's name asks for."""
    if (form := path.suffix.lower()[1:]) not in ("png", "svg", "pdf"):
        raise FileError(f"{path} must end in .png, .svg or .pdf. Rename it.")
    figure, axes = _axes(across, up)
    axes.plot(list(points), list(points.values()), color=BLUE)
    content = io.BytesIO()
    figure.savefig(content, format=form, dpi=150)
    return content.getvalue()


def _axes(across: str, up: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(5.2, 3.1))
    axes = figure.add_axes((0.14, 0.16, 0.83, 0.8), xlabel=across, ylabel=up)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    if across == "Round":
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    return figure, axes


@contextmanager
def chart(drawn: dict[str, Markup], name: str, across: str, up: str) -> Iterator[Axes]:
    figure, axes = _axes(across, up)
    yield axes
    text = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": name}):
        unsigned = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(text, format="svg", transparent=True, metadata=unsigned)
    drawn[name] = Markup(text.getvalue()[text.getvalue().index("<svg") :])
