"""`mark` and `verify`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

import silomark
from silomark.cli.options import Force, Json, Model
from silomark.cli.output import NEGATIVE, progress_bar, show

_NOTICEABLE_CHANGE = 0.15


def verdict_line(verdict: "silomark.Verdict") -> str:
    from silomark.report.wording import evidence

    finding = f"Marked by {verdict.owner}" if verdict.marked else "Not marked with this key"
    return f"{finding}: {evidence(verdict)}."


def mark(
    model: Model,
    key: Annotated[Path, Option(help="The owner key. It is created if missing.")],
    out: Annotated[Path, Option(help="Where to write the marked model.")],
    owner: Annotated[str | None, Option(help="Who a new key names.")] = None,
    scheme: Annotated[str | None, Option(help="additive (the default) or projection.")] = None,
    bits: Annotated[int | None, Option(help="The length of a projection mark.")] = None,
    tensor: Annotated[str | None, Option(help="The tensor for a projection mark.")] = None,
    strength: Annotated[float, Option(help="A multiplier on the mark's size.")] = 1.0,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Mark a finished model."""
    with progress_bar("Marking"):
        done = silomark.mark(
            model,
            key,
            out,
            owner=owner,
            scheme=scheme,
            bits=bits,
            tensor=tensor,
            strength=strength,
            force=force,
        )
    lines = [
        f"Wrote {out}. Its marked tensors moved by {done.change:.1%}.",
        verdict_line(done.verdict),
    ]
    if done.key_created:
        lines.append(f"Created {key}. Keep it secret and back it up: it cannot be made again.")
    lines.append(f"Publish this commitment: {done.verdict.commitment}")
    small = "A model this small takes a large change. Check its accuracy before you release it."
    fields = asdict(done.verdict) | {
        "out": str(out),
        "change": done.change,
        "key_created": done.key_created,
        "warnings": [small] if done.change > _NOTICEABLE_CHANGE else [],
    }
    show(fields, lines, as_json=as_json)


def verify(
    model: Model, key: Annotated[Path, Option(help="The owner key.")], as_json: Json = False
) -> None:
    """Is this model ours? Exit 0 if it is marked, 1 if not, and 2 if that cannot be told."""
    verdict = silomark.verify(model, key)
    lines = [verdict_line(verdict), f"A model counts as marked at {verdict.rule}."]
    if verdict.skipped:
        lines.append(f"Missing or reshaped, and skipped: {', '.join(verdict.skipped)}")
    show(asdict(verdict), [*lines, f"Commitment: {verdict.commitment}"], as_json=as_json)
    if not verdict.marked:
        raise Exit(NEGATIVE)
