"""`demo`, `init` and `train`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import silomark
from silomark.cli.marks import verdict_line
from silomark.cli.options import Decimal, Encoding, Force, Json, StudyFile, listed
from silomark.cli.output import NEGATIVE, command, progress_bar, show
from silomark.errors import StudyError

_RUN_HELP = "The folder for the run's models, key and report."


def run_summary(report: "silomark.RunReport", out: Path) -> list[str]:
    from silomark.report.wording import duration, scores, size

    results = ", ".join(f"{name} {value}" for name, value in scores(report.metrics).items())
    return [
        *report.notes,
        f"Trained {report.parameters:,} parameters at {len(report.sites)} sites in mode "
        f"{report.mode}: {report.rounds} rounds in {duration(report.seconds)}.",
        f"Each round a site sent {size(report.bytes_up)} and received {size(report.bytes_down)}.",
        f"On {report.metrics.rows:,} held-out rows: {results or 'nothing to report'}.",
        *filter(None, [report.guarantee]),
        f"Report: {out / 'report.html'}",
    ]


def _run_lines(report: "silomark.RunReport", out: Path) -> list[str]:
    model = out / "sites" / next(iter(report.sites)) / "model.safetensors"
    key = out / "coordinator" / "owner.key"
    if report.verdict is None:
        return [*run_summary(report, out), f"Model: {model}"]
    return [
        *run_summary(report, out),
        f"Back up {key}, and keep it from the sites.",
        f"Check a model with: {command('verify', model, '--key', key)}",
        f"The trained model. {verdict_line(report.verdict)}",
    ]


def demo(
    out: Annotated[Path, Option(help=_RUN_HELP)] = Path("silomark-demo"),
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Train on handwritten digits under encryption, then prove the mark."""
    with progress_bar("Training under CKKS") as on_round:
        report = silomark.demo(out, force=force, on_round=on_round)
    from silomark.report.wording import accusation

    *lines, verified = _run_lines(report, out)
    lines += [f"If the first site leaked. {accusation(found)}" for found in report.accused or ()]
    lines.append(verified)
    if report.innocent is not None:
        lines.append(f"An innocent model. {verdict_line(report.innocent)}")
    show(report.model_dump(mode="json"), lines, as_json=as_json)
    if not (report.verdict and report.verdict.marked) or (
        report.innocent and report.innocent.marked
    ):
        raise Exit(NEGATIVE)


def init(
    data: Annotated[
        list[Path], Argument(help="One file or image folder a site, or a folder of files.")
    ],
    out: Annotated[Path, Option(help="The study file to write.")] = Path("study.toml"),
    label: Annotated[str | None, Option(help="The column to predict, for tables.")] = None,
    owner: Annotated[str | None, Option(help="Who the watermark names.")] = None,
    columns: Annotated[str | None, Option(help="Names for files with no header: a,b,c.")] = None,
    positive: Annotated[
        list[str] | None, Option(help="Labels that count as positive: 1,2.")
    ] = None,
    missing: Annotated[
        list[str] | None, Option(help="Codes that mean missing: -9, or chol=0 for one column.")
    ] = None,
    ignore: Annotated[list[str] | None, Option(help="Columns to leave out: a,b.")] = None,
    patient_id: Annotated[str | None, Option(help="The column that names the patient.")] = None,
    task: Annotated[str | None, Option(help="classification or regression.")] = None,
    decimal: Decimal = None,
    encoding: Encoding = None,
    min_sites: Annotated[int | None, Option(help="Accept sums over fewer than 3 sites.")] = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Look at the sites' files, and write a study that runs as it is."""
    codes: dict[str, list[str]] = {}
    for item in listed(missing):
        column, _, code = item.rpartition("=")
        codes.setdefault(column, []).append(code)
    names = listed([columns]) if columns else []
    draft = silomark.init(
        data,
        out,
        label=label,
        owner=owner,
        columns=names[0].split() if len(names) == 1 else names,
        positive=listed(positive),
        missing=codes.pop("", []),
        missing_in=codes,
        ignore=listed(ignore),
        patient_id=patient_id,
        task=task,
        decimal=decimal,
        encoding=encoding,
        min_sites=min_sites,
        force=force,
    )
    classes = f" into {', '.join(map(str, draft.classes))}" if draft.classes else ""
    lines = [
        f"Sites: {', '.join(f'{site} ({rows:,} rows)' for site, rows in draft.sites.items())}.",
        f"Task: {draft.task}{classes}. Model: {draft.model}.",
    ]
    for title, is_number in (("Numbers", True), ("Categories", False)):
        if chosen := [n for n, kind in draft.features.items() if (kind == "number") == is_number]:
            more = f" and {len(chosen) - 40:,} more" if len(chosen) > 40 else ""
            lines.append(f"{title}: {', '.join(chosen[:40])}{more}.")
    lines += [f"Left out '{name}': {why}." for name, why in draft.left_out.items()]
    lines += [*draft.notes, f"Wrote {out}. Next: {command('train', out, '--out', 'run')}"]
    show(draft.model_dump(mode="json"), lines, as_json=as_json)


def train(
    study: StudyFile,
    out: Annotated[Path | None, Option(help=_RUN_HELP)] = None,
    resume: Annotated[bool, Option("--resume", help="Carry on from the last round.")] = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Check the data, and say what would leave each site.")
    ] = False,
    key: Annotated[Path | None, Option(help="Repeat the study under an earlier run's key.")] = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Run a study's federation on this machine."""
    if dry_run:
        _rehearse(study, as_json=as_json)
        return
    if out is None:
        raise StudyError("Name a folder for the run with --out, or pass --dry-run.")
    with progress_bar("Training") as on_round:
        report = silomark.train(study, out, resume=resume, force=force, key=key, on_round=on_round)
    show(report.model_dump(mode="json"), _run_lines(report, out), as_json=as_json)


def _rehearse(study: Path, *, as_json: bool) -> None:
    from silomark.report.wording import duration, size

    plan = silomark.dry_run(study)
    lines = [
        *plan.notes,
        f"The data is in order: {sum(plan.sites.values()):,} training rows at {len(plan.sites)} "
        f"sites, for {plan.task} by {plan.model} with {plan.parameters:,} parameters.",
        "What would leave each site:",
        *(f"  {item}" for item in plan.leaves_each_site),
        "Who could see what:",
        *(f"  {party}: {sight}" for party, sight in plan.exposure.items()),
        f"Each round a site would send {size(plan.bytes_up)} and receive {size(plan.bytes_down)}.",
        f"The run would take roughly {duration(plan.seconds)} here. Nothing was written.",
    ]
    show(plan.model_dump(mode="json"), lines, as_json=as_json)
