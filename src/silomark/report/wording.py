"""Figures and verdicts in words, the same on a page and in a terminal."""

from silomark.watermark.verdict import Verdict


def size(count: float) -> str:
    for unit, below in (("B", 1e3), ("kB", 1e6), ("MB", 1e9)):
        if count < below * 0.9995:
            return f"{count * 1e3 / below:.3g} {unit}"
    return f"{count / 1e9:,.1f} GB"


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.2f} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def chance(verdict: Verdict) -> str:
    if verdict.log10_p < -99:
        return f"p < 1e{int(verdict.log10_p)}"
    return f"p = {verdict.p_value:.2g}"


def evidence(verdict: Verdict) -> str:
    return (
        f"WDR {verdict.wdr:.2f} of {verdict.bits} bits, z = {verdict.score:.1f}, {chance(verdict)}"
    )


METRIC_NAMES = {
    "accuracy": "Accuracy",
    "auc": "AUC",
    "calibration_error": "Calibration error",
    "rmse": "RMSE",
    "r2": "R²",
}


def scores(metrics: object) -> dict[str, str]:
    """The metrics that apply, by name."""
    values = {title: getattr(metrics, name) for name, title in METRIC_NAMES.items()}
    return {
        title: f"{value:,.4g}" if title == "RMSE" else f"{value:.3f}"
        for title, value in values.items()
        if value is not None
    }
