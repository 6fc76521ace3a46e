"""`site join`, `accept`, `start` and `status`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import silomark
from silomark.cli.options import Decimal, Encoding, Json
from silomark.cli.output import NEGATIVE, command, following_the_log, show, show_status

Folder = Annotated[Path, Argument(help="The site's folder.")]


def join(
    invitation: Annotated[Path, Argument(help="The coordinator's invitation.json.")],
    name: Annotated[str, Option(help="The site's name.")],
    data: Annotated[Path, Option(help="Its table, arrays or folder of images.")],
    out: Annotated[Path, Option(help="A new folder for the site's keys and results.")],
    encoding: Encoding = None,
    decimal: Decimal = None,
    as_json: Json = False,
) -> None:
    """Make this site's keys, and a request to join."""
    asked = silomark.join_study(
        invitation, out, name=name, data=data, encoding=encoding, decimal=decimal
    )
    lines = [
        *asked.notes,
        f"Read {asked.request}, and send it to the coordinator. It holds public keys, and the "
        "names of columns, categories and classes.",
        f"{out / 'site.toml'} says what this site will agree to.",
        f"When the approval is here: {command('site', 'accept', out, f'{name}.approval')}",
    ]
    show(asked.model_dump(mode="json"), lines, as_json=as_json)


def accept(
    folder: Folder,
    approval: Annotated[Path, Argument(help="This site's approval, from the coordinator.")],
    fingerprint: Annotated[
        str | None, Option(help="As the other sites read it out. Without it, only look.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Look at the study and its roster, and pin them by their fingerprint."""
    review = silomark.accept_study(folder, approval, fingerprint=fingerprint)
    lines = [
        f"{review.owner}: {review.model} for {review.rounds} rounds in mode {review.mode}, at "
        f"{', '.join(review.sites)}.",
        f"The study is in {review.study} (SHA-256 {review.study_hash}).",
        f"This site's policy allows it, and its {review.rows:,} rows fit.",
        f"Fingerprint: {review.fingerprint}",
        f"Accepted. Next: {command('site', 'start', folder)}"
        if review.accepted
        else "Not accepted yet. Read the study, and ask every other site for its fingerprint, not "
        "through the coordinator. If all agree: "
        + command("site", "accept", folder, approval, "--fingerprint", "THEIRS"),
    ]
    show(review.model_dump(mode="json"), lines, as_json=as_json)
    if not review.accepted:
        raise Exit(NEGATIVE)


def start(folder: Folder, as_json: Json = False) -> None:
    """Take part in the study, or rejoin it, until it ends."""
    with following_the_log():
        model = silomark.start_site(folder)
    lines = [f"Results: {folder / 'report.html'}", f"Next: {command('predict', model, 'DATA')}"]
    show({"model": str(model)}, lines, as_json=as_json)


def status(folder: Folder, as_json: Json = False) -> None:
    """Say how far this site is."""
    show_status(silomark.site_status(folder), as_json=as_json)
