"""Scores the schemes on the nine requirements of FeatureCloud deliverable D2.4, table 1."""

from pathlib import Path
from typing import Literal, Self

import numpy as np
from markupsafe import Markup
from pydantic import BaseModel

from silomark.attacks.grid import PRUNED, Survival
from silomark.report.charts import BLUE, GREY, chart
from silomark.report.pages import write_report_pair
from silomark.watermark.chance import FALSE_ALARM_RATE

_RUINED = 0.1
"""An attack that costs this much accuracy has won nothing."""
REQUIREMENTS = {
    "effectiveness": "the share of triggers or bits that match, if the mark verifies",
    "fidelity": "1 at no cost, and 0 at two points of accuracy",
    "robustness": "the share survived of pruning, fine-tuning and extraction",
    "security": "half for surviving changed queries, and half for not showing in the weights",
    "legality": "surviving a thief's own mark by the same scheme",
    "integrity": "no false alarm; half where the p-value cannot reach 1e-9",
    "reliability": "still verifying at 8 bits",
    "efficiency": "1 within a fifth of the training time, and falling from there",
    "capacity": "the bits of evidence, up to 128",
}


class Trial(BaseModel):
    scheme: str
    model: str
    size: int
    from_scratch: bool
    by_queries: bool
    marked: bool
    wdr: float
    bits: int
    level: float
    quality: float
    cost: float
    time_share: float
    false_alarms: int
    detected: bool
    attacks: dict[str, Survival]

    def _survives(self, *beginnings: str) -> float:
        tried = [one for name, one in self.attacks.items() if name.startswith(beginnings)]
        held = [one.marked or one.quality < self.quality - _RUINED for one in tried]
        return self.marked * float(np.mean(held or [False]))

    def scores(self) -> list[float]:
        return [
            self.marked * self.wdr,
            min(1.0, max(0.0, 1 - self.cost / 0.02)),
            self._survives("pruning", "fine-tuning", "extraction"),
            (self._survives("query") + (not self.detected)) / 2,
            self._survives("overwriting"),
            (not self.false_alarms) * (1 if self.level <= FALSE_ALARM_RATE else 0.5),
            self._survives("8 bits"),
            0.2 / max(0.2, self.time_share),
            min(1.0, self.bits / 128),
        ]


class Comparison(BaseModel):
    version: Literal[1] = 1
    owner: str
    recommended: dict[str, str]
    """For a thief who shows the `weights`, and one who only answers `queries`."""
    scores: dict[str, dict[str, float]]
    trials: list[Trial]
    skipped: dict[str, str]

    @classmethod
    def of(cls, owner: str, trials: list[Trial], skipped: dict[str, str]) -> Self:
        means = {
            name: np.mean([one.scores() for one in trials if one.scheme == name], axis=0)
            for name in dict.fromkeys(one.scheme for one in trials)
        }
        recommended = {}
        for access in ("weights", "queries"):
            if usable := [
                t.scheme for t in trials if t.marked and (t.by_queries or access == "weights")
            ]:
                # A scheme is no use without the first three, so they count double.
                recommended[access] = max(usable, key=lambda n: means[n].sum() + means[n][:3].sum())
        scores = {n: dict(zip(REQUIREMENTS, row.round(2), strict=True)) for n, row in means.items()}
        return cls(
            owner=owner, recommended=recommended, scores=scores, trials=trials, skipped=skipped
        )


def write_comparison(folder: Path, report: Comparison) -> None:
    drawn: dict[str, Markup] = {}
    by_scheme = {n: [one for one in report.trials if one.scheme == n] for n in report.scores}
    attacks = (
        f"pruning {PRUNED[1]:.0%}",
        "fine-tuning at 0.001",
        "fine-tuning at 0.05",
        "extraction",
    )
    bars = {"Accuracy lost, in points": [[100 * t.cost for t in own] for own in by_scheme.values()]}
    for name in attacks:
        bars[f"Matches after {name}"] = [
            [t.attacks[name].wdr for t in own] for own in by_scheme.values()
        ]
    colours = [BLUE if own[0].by_queries else GREY for own in by_scheme.values()]
    for title, values in bars.items():
        with chart(drawn, title, title, "") as axes:
            axes.barh(list(by_scheme), [np.mean(row) for row in values], color=colours)
            axes.set_position((0.27, 0.16, 0.7, 0.8))
            axes.invert_yaxis()
    write_report_pair(folder, "compare", report, charts=drawn, requirements=REQUIREMENTS)
