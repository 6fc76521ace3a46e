"""How a suspect is named on the command line, and `queries` and `compare`."""

import os
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import silomark
from silomark.cli.keys import KeyFile, ask_passphrase
from silomark.cli.options import Force, Json, StudyFile, listed
from silomark.cli.output import command, progress_bar, show

Suspect = Annotated[
    str, Argument(metavar="MODEL", help="A model's file or folder, an http(s) address, or answers.")
]
IsAnswers = Annotated[bool, Option("--answers", help="MODEL is a table that answers `queries`.")]
ByQueries = Annotated[
    bool, Option("--by-queries", help="Read a study's triggers, not its weights.")
]
SendSamples = Annotated[
    bool, Option("--send-samples", help="Let triggers made from real images leave this machine.")
]
Timeout = Annotated[float, Option(help="Seconds to wait for an endpoint.")]
Rate = Annotated[float, Option(help="Requests a second to an endpoint, at most.")]


def suspect_of(model: str, *, answers: bool, timeout: float, rate: float) -> Any:
    if not model.lower().startswith(("http://", "https://")):
        return silomark.Answers(model) if answers else Path(model)
    # Not an option, since others could read it there.
    token = os.environ.get("SILOMARK_AUTHORIZATION")
    return silomark.Endpoint(model, {"Authorization": token} if token else {}, timeout, rate=rate)


def queries(
    key: KeyFile,
    out: Annotated[Path, Option(help="CSV for a table, and otherwise .npz.")],
    data: Annotated[Path | None, Option(help="Ordinary rows to hide the triggers among.")] = None,
    reference: Annotated[Path | None, Option(help="For a study's key, any site's copy.")] = None,
    send_samples: SendSamples = False,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Export a black-box mark's queries, to be put to a suspect by hand."""
    count = silomark.export_queries(
        *(key, out),
        data=data,
        reference=reference,
        send_samples=send_samples,
        passphrase=ask_passphrase(key),
        force=force,
    )
    lines = [
        f"Wrote {count:,} queries to {out}. Put the answers, in order, in a column 'prediction'.",
        f"Next: {command('verify', 'answers.csv', '--answers', '--key', key)}",
    ]
    show({"queries": count, "out": str(out)}, lines, as_json=as_json)


def compare(
    study: StudyFile,
    out: Annotated[Path, Option(help="The folder for the report.")],
    scheme: Annotated[list[str] | None, Option(help="Only these schemes: a,b.")] = None,
    model: Annotated[list[str] | None, Option(help="Model kinds, or mlp widths as 64x32.")] = None,
    size: Annotated[list[float] | None, Option(help="Triggers, as a share of the rows.")] = None,
    from_scratch: Annotated[bool, Option("--from-scratch", help="Also try that.")] = False,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Try the watermark schemes on a study's model and rows, and recommend one."""
    with progress_bar("Comparing") as on_trial:
        report = silomark.compare(
            *(study, out),
            schemes=listed(scheme),
            models=listed(model),
            sizes=size or (),
            from_scratch=from_scratch,
            force=force,
            on_trial=on_trial,
        )
    lines = [f"To verify by {access}: {name}." for access, name in report.recommended.items()]
    show(
        report.model_dump(mode="json"), [*lines, f"Report: {out / 'compare.html'}"], as_json=as_json
    )
