"""`mark`, `verify`, `trace` and `stress`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

import silomark
from silomark.cli.keys import ask_passphrase
from silomark.cli.options import AnyModel, Builder, Force, Json
from silomark.cli.output import NEGATIVE, progress_bar, show
from silomark.cli.suspects import (
    ByQueries,
    IsAnswers,
    Rate,
    SendSamples,
    Suspect,
    Timeout,
    suspect_of,
)

_NOTICEABLE_CHANGE = 0.15

Key = Annotated[Path, Option(help="The owner key.")]
Reference = Annotated[
    Path | None,
    Option(help="The unmarked model that the key was made for. A run's is found beside its key."),
]
Sample = Annotated[Path | None, Option(help="Sample rows, which show the weights that matter.")]


def verdict_line(verdict: "silomark.Verdict") -> str:
    from silomark.report.wording import evidence

    finding = f"Marked by {verdict.owner}" if verdict.marked else "Not marked with this key"
    return f"{finding}: {evidence(verdict)}."


def _skipped(names: tuple[str, ...]) -> list[str]:
    return [f"Missing or reshaped, and skipped: {', '.join(names)}"] if names else []


def mark(
    model: AnyModel,
    key: Annotated[Path, Option(help="The owner key. It is created if missing.")],
    out: Annotated[Path, Option(help="Where to write the marked model, in the same form.")],
    owner: Annotated[str | None, Option(help="Who a new key names.")] = None,
    recipient: Annotated[str | None, Option(help="Fingerprint the copy for this name.")] = None,
    scheme: Annotated[
        str | None, Option(help="additive (the default), or any in docs/schemes.md.")
    ] = None,
    study: Annotated[Path | None, Option(help="The rows, for a scheme that trains.")] = None,
    size: Annotated[int | None, Option(help="Its triggers or bits.")] = None,
    from_scratch: Annotated[bool, Option("--from-scratch", help="Train afresh with it.")] = False,
    bits: Annotated[int | None, Option(help="The length of a projection mark.")] = None,
    tensor: Annotated[str | None, Option(help="The tensor for a projection mark.")] = None,
    strength: Annotated[float, Option(help="A multiplier on the mark's size.")] = 1.0,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Mark a finished model."""
    passphrase = ask_passphrase(key) if key.exists() else None
    with progress_bar("Marking"):
        done = silomark.mark(
            model,
            key,
            out,
            owner=owner,
            recipient=recipient,
            scheme=scheme,
            bits=bits,
            tensor=tensor,
            strength=strength,
            study=study,
            size=size,
            from_scratch=from_scratch,
            passphrase=passphrase,
            force=force,
        )
    effect = f"Its weights moved by {done.change or 0:.1%}."
    effect = (
        effect if done.cost is None else f"Its accuracy moved by {-100 * done.cost:+.1f} points."
    )
    lines = [f"Wrote {out}. {effect}", verdict_line(done.verdict)]
    if done.key_created:
        lines.append(f"Created {key}. Keep it secret and back it up: it cannot be made again.")
    elif recipient:
        lines.append(f"{key} now remembers {recipient}. Back it up again.")
    lines.append(f"Publish this commitment: {done.verdict.commitment}")
    small = "This mark is a large change for the model. Check its accuracy before you release it."
    fields = asdict(done.verdict) | {
        "out": str(out),
        "recipient": recipient,
        "change": done.change,
        "cost": done.cost,
        "key_created": done.key_created,
        "warnings": [small] * ((done.change or 0) > _NOTICEABLE_CHANGE or (done.cost or 0) > 0.02),
    }
    show(fields, lines, as_json=as_json)


def verify(
    model: Suspect,
    key: Key,
    reference: Reference = None,
    data: Sample = None,
    builder: Builder = None,
    answers: IsAnswers = False,
    by_queries: ByQueries = False,
    send_samples: SendSamples = False,
    timeout: Timeout = 30,
    rate: Rate = 5,
    report: Annotated[Path | None, Option(help="Write a page that a judge can check.")] = None,
    commitment: Annotated[
        Path | None, Option(help="The published commitment, which the key must match.")
    ] = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Is this model ours? Exit 0 if it is marked, 1 if not, and 2 if that cannot be told."""
    verdict = silomark.verify(
        suspect_of(model, answers=answers, timeout=timeout, rate=rate),
        key,
        by_queries=by_queries,
        send_samples=send_samples,
        reference=reference,
        data=data,
        builder=builder,
        report=report,
        commitment=commitment,
        passphrase=ask_passphrase(key),
        force=force,
    )
    lines = [
        verdict_line(verdict),
        f"A model counts as marked at {verdict.rule} ({verdict.evidence}).",
        f"The strongest view was: {verdict.view}.",
        *_skipped(verdict.skipped),
        f"Commitment: {verdict.commitment}",
    ]
    show(asdict(verdict), lines, as_json=as_json)
    if not verdict.marked:
        raise Exit(NEGATIVE)


def trace(
    model: Suspect,
    key: Key,
    reference: Reference = None,
    data: Sample = None,
    builder: Builder = None,
    answers: IsAnswers = False,
    by_queries: ByQueries = False,
    send_samples: SendSamples = False,
    timeout: Timeout = 30,
    rate: Rate = 5,
    as_json: Json = False,
) -> None:
    """Whose copy was it? Exit 0 if someone is named, and 1 if nobody is."""
    from silomark.report.wording import accusation

    passphrase = ask_passphrase(key)
    with progress_bar("Tracing"):
        found = silomark.trace(
            suspect_of(model, answers=answers, timeout=timeout, rate=rate),
            key,
            by_queries=by_queries,
            send_samples=send_samples,
            reference=reference,
            data=data,
            builder=builder,
            passphrase=passphrase,
        )
    lines = [accusation(evidence) for evidence in found.accused] or [
        "Nobody: the evidence is short."
    ]
    lines.append(f"Tried {found.recipients} recipients in {found.tests:,} tests, all allowed for.")
    show(asdict(found), lines + _skipped(found.skipped), as_json=as_json)
    if not found.accused:
        raise Exit(NEGATIVE)


def stress(
    model: AnyModel,
    key: Key,
    study: Annotated[Path, Option(help="The study, whose data the attacks use.")],
    out: Annotated[Path, Option(help="The folder for stress.html and stress.json.")],
    reference: Reference = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Attack a copy, and say which attacks win and what they cost."""
    from silomark.report.wording import stress_findings

    passphrase = ask_passphrase(key)
    with progress_bar("Attacking") as on_attack:
        report = silomark.stress(
            model,
            key,
            study,
            out,
            reference=reference,
            passphrase=passphrase,
            force=force,
            on_attack=on_attack,
        )
    lines = [
        *(finding.text for finding in stress_findings(report)),
        f"Report: {out / 'stress.html'}",
    ]
    show(report.model_dump(mode="json"), lines, as_json=as_json)
