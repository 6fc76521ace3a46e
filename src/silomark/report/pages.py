"""Renders the run's page and each site's own."""

from functools import cache
from pathlib import Path
from typing import get_args

from jinja2 import Environment, PackageLoader, StrictUndefined
from pydantic import BaseModel

from silomark.federation.costs import Phase
from silomark.files import write_atomic
from silomark.report import wording
from silomark.report.exposure import PROTECTION, exposure
from silomark.report.results import RunReport, SiteReport, StressReport
from silomark.watermark.chance import LOG10_DISPUTE_RATE
from silomark.watermark.verdict import Verdict

_PHASES: dict[Phase, str] = {
    "set up": "Sites join and pool statistics",
    "download": "Sites download and open the model",
    "test": "Sites test it and read the pilot",
    "train": "Sites train",
    "upload": "Sites seal and upload",
    "aggregate": "The coordinator sums",
    "mark": "The coordinator marks",
    "copy": "The coordinator makes the copies",
    "compare": "Sites train alone, to compare",
    "save": "Checkpoints and copies are saved",
}


@cache
def _templates() -> Environment:
    environment = Environment(
        loader=PackageLoader("silomark.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        size=wording.size,
        duration=wording.duration,
        evidence=wording.evidence,
        scores=wording.scores,
        accusation=wording.accusation,
        count="{:,}".format,
        share="{:.1%}".format,
    )
    return environment


def render(template: str, **facts: object) -> str:
    return _templates().get_template(template).render(**facts)


def run_page(report: RunReport) -> str:
    from silomark.report.charts import run_charts  # Sites' pages do without Matplotlib.

    return render(
        "run.html",
        report=report,
        charts=run_charts(report),
        phases={_PHASES[p]: report.costs[p] for p in get_args(Phase) if p in report.costs},
        exposure=exposure(
            report.mode, report.method, report.sites_per_round, private=report.epsilon is not None
        ),
        protection=PROTECTION[report.mode],
    )


def site_page(report: SiteReport) -> str:
    return render("site.html", report=report)


def write_stress(folder: Path, report: StressReport) -> None:
    from silomark.report.charts import stress_charts

    findings = wording.stress_findings(report)
    write_report_pair(folder, "stress", report, findings=findings, charts=stress_charts(report))


def verdict_page(verdict: Verdict, **facts: object) -> str:
    enough = verdict.log10_p <= LOG10_DISPUTE_RATE
    return render("verdict.html", verdict=verdict, enough_for_a_dispute=enough, **facts)


def write_report_pair(folder: Path, name: str, report: BaseModel, **facts: object) -> None:
    """A page for people, and the same as JSON for scripts."""
    write_atomic(folder / f"{name}.html", render(f"{name}.html", report=report, **facts).encode())
    write_atomic(folder / f"{name}.json", report.model_dump_json(indent=1).encode())
