"""`budget`, `ledger` and `privatize`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import silomark
from silomark.cli.options import Force, Json
from silomark.cli.output import show


def budget(
    sample_rate: Annotated[float, Option(help="The chance that a row is in a batch.")],
    steps: Annotated[int, Option(help="Batches in all.")],
    delta: Annotated[float, Option(help="The chance that epsilon does not hold.")] = 1e-5,
    noise_multiplier: Annotated[float | None, Option(help="The noise, in clips.")] = None,
    epsilon: Annotated[float | None, Option(help="Find the noise for this instead.")] = None,
    plot: Annotated[Path | None, Option(help="Draw epsilon by step: .png, .svg or .pdf.")] = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Epsilon for a plan of DP-SGD, or the noise for an epsilon."""
    found = silomark.budget(
        sample_rate=sample_rate,
        steps=steps,
        delta=delta,
        noise_multiplier=noise_multiplier,
        epsilon=epsilon,
        plot=plot,
        force=force,
    )
    line = (
        f"A noise multiplier of {found.noise_multiplier:.4g} gives epsilon {found.epsilon:.4g} at "
        f"delta {found.delta:g} ({found.rdp_epsilon:.4g} by Rényi accounting)."
    )
    show(found.model_dump(mode="json"), [line], as_json=as_json)


def ledger(
    data: Annotated[Path, Argument(help="A site's data, or its .ledger file.")],
    budget: Annotated[float | None, Option(help="Set the most epsilon it may ever spend.")] = None,
    delta: Annotated[float | None, Option(help="The budget's delta.")] = None,
    as_json: Json = False,
) -> None:
    """Show the privacy that a site's data has spent, or set its budget."""
    found = silomark.ledger(data, budget=budget, delta=delta)
    limit = "No budget is set." if found.budget is None else f"The budget is {found.budget:g}."
    total = f"Spent for each {found.unit}: epsilon {found.epsilon:.3g} at delta {found.delta:g}."
    show(found.model_dump(mode="json"), [*found.studies, f"{total} {limit}"], as_json=as_json)


def privatize(
    model: Annotated[Path, Argument(help="A model file or folder, in any form.")],
    epsilon: Annotated[float, Option(help="The privacy to reach.")],
    clip: Annotated[float, Option(help="The norm that the whole model is cut to.")],
    out: Annotated[Path, Option(help="The safetensors file to write.")],
    mechanism: Annotated[str | None, Option(help="laplace (L1 norm) or gaussian (L2).")] = None,
    delta: Annotated[float | None, Option(help="For gaussian, which it also selects.")] = None,
    reference: Annotated[
        Path | None, Option(help="A public model. Only the change from it is clipped.")
    ] = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Clip a finished model and add noise, and say what that guarantees."""
    found = silomark.privatize(
        model,
        out,
        epsilon=epsilon,
        clip=clip,
        mechanism=mechanism,
        delta=delta,
        reference=reference,
        force=force,
    )
    done = f"Wrote {out}: {found.kept:.1%} of the length kept, noise of {found.noise:.3g} a weight."
    show(found.model_dump(mode="json"), [done, found.guarantee], as_json=as_json)
