"""`audit`, `drill`, `scan`, `sanitize` and `check-code`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

import silomark
from silomark.cli.keys import ask_passphrase
from silomark.cli.options import AnyModel, Builder, Force, Json, StudyFile, listed
from silomark.cli.output import NEGATIVE, progress_bar, show

if TYPE_CHECKING:
    from silomark.jobs.scanning import Scan

Reference = Annotated[Path | None, Option(help="A trusted model with the same tensors.")]


def audit(
    model: Annotated[Path, Argument(help="A site's copy, or an estimator saved by skops.")],
    members: Annotated[Path, Option(help="Rows that the model was trained on.")],
    non_members: Annotated[Path, Option(help="Rows like them that it never saw.")],
    out: Annotated[Path, Option(help="The folder for the report.")],
    label: Annotated[str | None, Option(help="The label's column, for an estimator.")] = None,
    sensitive: Annotated[list[str] | None, Option(help="Columns to try to infer: a,b.")] = None,
    shadows: Annotated[int, Option(help="How many shadow models to train.")] = 16,
    builder: Builder = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Attack a model's privacy, and say in plain words what it gives away."""
    with progress_bar("Training shadow models") as on_model:
        report = silomark.audit(
            *(model, members, non_members, out),
            label=label,
            sensitive=listed(sensitive),
            shadows=shadows,
            builder=builder,
            force=force,
            on_model=on_model,
        )
    found = report.membership
    lines = [
        f"{report.verdict} Risk: {report.risk}.",
        f"Membership AUC {found.auc:.3f} ({found.interval[0]:.2f} to {found.interval[1]:.2f}), by "
        f"{found.attack}.",
        report.mitigation,
        f"Report: {out / 'audit.html'}. Keep {out / 'exposed-rows.csv'} at the site.",
    ]
    show(report.model_dump(mode="json"), lines, as_json=as_json)


def drill(
    study: StudyFile,
    out: Annotated[Path, Option(help="The folder for the report.")],
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Plant payloads in the study's model, and measure what each defence leaves."""
    with progress_bar("Drilling") as on_step:
        report = silomark.drill(study, out, force=force, on_step=on_step)
    lines = [
        f"{name}: {one.capacity_bytes:,} bytes, chance {one.chance:.2f}. Recovered after "
        + ", ".join(f"{how} {left.recovered:.2f}" for how, left in one.defences.items())
        for name, one in report.channels.items()
    ]
    show(report.model_dump(mode="json"), [*lines, f"Report: {out / 'drill.html'}"], as_json=as_json)


def _show_scan(found: "Scan", *, as_json: bool) -> None:
    lines = [f"{one.kind}, {one.where}: {one.detail}" for one in found.findings]
    lines = [*(lines or ["Nothing found."]), found.cannot_see]
    show(found.model_dump(mode="json"), lines, as_json=as_json)
    if found.findings:
        raise Exit(NEGATIVE)


def scan(model: AnyModel, reference: Reference = None, as_json: Json = False) -> None:
    """Look for data hidden in a model. Exit 1 if anything is suspicious."""
    _show_scan(silomark.scan(model, reference=reference), as_json=as_json)


def check_code(
    path: Annotated[Path, Argument(help="A Python file or package.")], as_json: Json = False
) -> None:
    """List a model's network, process and file calls, without running it. Exit 1 if it has any."""
    _show_scan(silomark.check_code(path), as_json=as_json)


def sanitize(
    model: AnyModel,
    out: Annotated[Path, Option(help="Where to write the copy, in the same form.")],
    data: Annotated[Path | None, Option(help="Labelled rows to train on.")] = None,
    test: Annotated[Path | None, Option(help="Rows to measure on, else a fifth of those.")] = None,
    defence: Annotated[
        list[str] | None, Option(help="low-bits, random-bits, signs, fine-prune or distil.")
    ] = None,
    max_loss: Annotated[float, Option(help="The accuracy budget, in points.", min=0)] = 1.0,
    key: Annotated[Path | None, Option(help="The owner key, to put the marks back.")] = None,
    remove_mark: Annotated[bool, Option("--remove-mark", help="Accept losing the marks.")] = False,
    reference: Reference = None,
    builder: Builder = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Write a copy with hidden payloads destroyed."""
    passphrase = ask_passphrase(key) if key else None
    with progress_bar("Sanitising"):
        done = silomark.sanitize(
            *(model, out),
            data=data,
            test=test,
            defences=listed(defence),
            max_loss=max_loss,
            key=key,
            remove_mark=remove_mark,
            reference=reference,
            builder=builder,
            passphrase=passphrase,
            force=force,
        )
    lines = [f"Wrote {out}, without unknown metadata. Applied: {'; '.join(done.applied)}."]
    lines += [f"Dropped the spare tensor '{name}'." for name in done.dropped]
    lines += [f"Score: {done.before:.3f} before, {done.after:.3f} after."] if data else []
    lines += [
        f"{len(rows)} rows look poisoned ({how})."
        for how, rows in done.suspicious_rows.items()
        if rows
    ]
    show(done.model_dump(mode="json"), lines, as_json=as_json)
