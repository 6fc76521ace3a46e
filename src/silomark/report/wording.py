"""Figures and verdicts in words, the same on a page and in a terminal."""

from typing import TYPE_CHECKING, NamedTuple

from silomark.watermark.tracing import Evidence
from silomark.watermark.verdict import Verdict

if TYPE_CHECKING:
    from silomark.report.results import AttackResult, StressReport


def size(count: float) -> str:
    for unit, below in (("B", 1e3), ("kB", 1e6), ("MB", 1e9)):
        if count < below * 0.9995:
            return f"{count * 1e3 / below:.3g} {unit}"
    return f"{count / 1e9:,.1f} GB"


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.2f} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def chance(verdict: Verdict | Evidence) -> str:
    if verdict.log10_p < -99:
        return f"p < 1e{int(verdict.log10_p)}"
    return f"p = {verdict.p_value:.2g}"


def evidence(verdict: Verdict) -> str:
    return (
        f"WDR {verdict.wdr:.2f} of {verdict.bits} bits, z = {verdict.score:.1f}, {chance(verdict)}"
    )


def accusation(found: Evidence) -> str:
    first, last = found.rounds or (None, None)
    when = f" after round {first}" if first == last else f" from rounds {first} to {last}"
    return (
        f"Made from the copy of {found.recipient}{when if found.rounds else ''}: "
        f"z = {found.score:.1f}, {chance(found)}."
    )


class Finding(NamedTuple):
    bad: bool
    text: str


def stress_findings(report: "StressReport") -> list[Finding]:
    stolen = report.attacks[0]

    def listed(attacks: "list[AttackResult]") -> str:
        costs = [100 * ((stolen.quality or 0) - (attack.quality or 0)) for attack in attacks]
        return "; ".join(
            f"{attack.name.lower()} ({attack.setting}), at a cost of {cost:.1f} points"
            for attack, cost in zip(attacks, costs, strict=True)
        )

    def winners(against: str, attacks: "list[AttackResult]") -> Finding:
        if attacks:
            return Finding(True, f"These attacks win against {against}: {listed(attacks)}.")
        return Finding(False, f"No attack here wins against {against}.")

    findings = [winners("ownership", report.beat_ownership)]
    if not stolen.worth_it:
        findings.insert(
            0, Finding(True, "The thief does as well alone, so no attack counts as a win.")
        )
    if cheap := [
        a for a in report.attacks if a.quality is not None and not (a.marked or a.worth_it)
    ]:
        text = f"These remove the mark, but leave no more than training alone: {listed(cheap)}."
        findings.append(Finding(False, text))
    if not report.traceable:
        return [*findings, Finding(True, "The copy has no fingerprint, so it cannot be traced.")]
    blaming = report.blame_innocents
    blame = (
        f"These get an innocent accused: {listed(blaming)}."
        if blaming
        else "No innocent is accused."
    )
    return [*findings, winners("tracing", report.beat_tracing), Finding(bool(blaming), blame)]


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
