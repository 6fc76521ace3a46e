"""`coordinator open`, `approve`, `remove`, `start` and `status`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import silomark
from silomark.cli.options import Force, Json, StudyFile
from silomark.cli.output import command, following_the_log, show, show_status
from silomark.cli.studies import run_summary

if TYPE_CHECKING:
    from silomark.jobs.deployed.convening import Issued

Folder = Annotated[Path, Argument(help="The coordinator's folder.")]


def open_(
    study: StudyFile,
    host: Annotated[str, Option(help="This machine's name or address, as the sites reach it.")],
    out: Annotated[Path, Option(help="A new folder for the coordinator's keys and results.")],
    port: Annotated[int, Option(help="The one port that sites connect to.")] = 8002,
    as_json: Json = False,
) -> None:
    """Open a study to sites on other machines."""
    invitation = silomark.open_study(study, out, host=host, port=port)
    joining = "site", "join", invitation.name, "--name", "NAME", "--data", "DATA", "--out", "site"
    lines = [
        f"Send {invitation} to each site. It holds no secret.",
        f"Each site runs: {command(*joining)}",
        f"When their requests are here: {command('coordinator', 'approve', out, 'REQUEST...')}",
    ]
    show({"invitation": str(invitation)}, lines, as_json=as_json)


def _show_issued(issued: "Issued", folder: Path, *, as_json: bool) -> None:
    lines = [
        *issued.notes,
        f"Fingerprint: {issued.fingerprint}",
        *(f"Send to {site}: {path}" for site, path in issued.approvals.items()),
        f"Each site runs: {command('site', 'accept', 'site', 'NAME.approval')}",
        f"Next: {command('coordinator', 'start', folder)}",
    ]
    show(issued.model_dump(mode="json"), lines, as_json=as_json)


def approve(
    folder: Folder,
    requests: Annotated[list[Path] | None, Argument(help="The sites' request files.")] = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Put sites on the roster, agree the schema, and write each site's approval."""
    issued = silomark.approve_sites(folder, requests or (), force=force)
    _show_issued(issued, folder, as_json=as_json)


def remove(
    folder: Folder, name: Annotated[str, Argument(help="The site.")], as_json: Json = False
) -> None:
    """Take a site off the roster. The others then change their common key."""
    _show_issued(silomark.remove_site(folder, name), folder, as_json=as_json)


def start(
    folder: Folder,
    deadline: Annotated[float, Option(help="Seconds to wait for a site at each step.")] = 1800,
    quorum: Annotated[
        int | None, Option(help="The fewest sites to go on with, if above min_sites.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Run the study, or carry it on."""
    with following_the_log():
        report = silomark.start_coordinator(folder, deadline=deadline, quorum=quorum)
    lines = run_summary(report, folder)
    if report.method is not None:
        key = folder / "coordinator" / "owner.key"
        lines.append(
            f"Back up {key}. If a copy turns up: {command('trace', 'MODEL', '--key', key)}"
        )
    show(report.model_dump(mode="json"), lines, as_json=as_json)


def status(folder: Folder, as_json: Json = False) -> None:
    """Say how far the study is, and who is taking part."""
    show_status(silomark.coordinator_status(folder), as_json=as_json)
