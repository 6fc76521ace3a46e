"""The coordinator runs a study across machines."""

import logging
from dataclasses import replace
from pathlib import Path
from time import perf_counter, sleep

from silomark.engines.flare.ends import flare_transport
from silomark.errors import QuorumError, StudyError
from silomark.federation.coordinator import Coordinator
from silomark.files import StrPath, sweep_partials, write_atomic
from silomark.jobs.deployed.convening import CoordinatorFolder
from silomark.jobs.deployed.papers import Charter, certificate_name, spoken
from silomark.jobs.deployed.party import Status
from silomark.jobs.preparing import prepare_built
from silomark.jobs.running import settle_start_and_key
from silomark.jobs.summarising import read_report, summarise, write_report
from silomark.report.results import RunReport
from silomark.wire import Record

_log = logging.getLogger(__name__)
_RETRY_SECONDS = 2.0


class _Seen(Record):
    rounds_done: int = 0
    present: tuple[str, ...] = ()


def start_coordinator(
    folder: StrPath, *, deadline: float = 1800, quorum: int | None = None
) -> RunReport:
    """Run the study, or carry it on, until every site on the roster has its copy.

    Each step waits `deadline` seconds for a site. A round needs `quorum` sites, or `min_sites`.
    """
    home = CoordinatorFolder(Path(folder).absolute())
    home.register()
    with home.locked(), home.logging():
        if (charter := home.register().charter) is None:
            raise StudyError("No site is approved yet. Run: silomark coordinator approve")
        if not deadline > 0 or not 0 < (quorum or 1) <= len(charter.roster.members):
            raise StudyError("Give a deadline above 0, and a quorum no larger than the roster.")
        if home.run.checkpoint.exists() or not home.run.report.exists():
            sweep_partials(home.root)
            _coordinate(home, charter, deadline, quorum or 1)
        return read_report(home.run)


def _coordinate(home: CoordinatorFolder, charter: Charter, deadline: float, quorum: int) -> None:
    began, terms, invitation = perf_counter(), charter.terms, home.invitation()
    prepared = prepare_built(terms.study.starting_from(home.run.start), terms.data_schema, {})
    key = settle_start_and_key(home.run, prepared, prepared.new_key())
    plan, reasons = prepared.plan(charter.roster), [""]

    def note(_: object = None) -> None:
        seen = _Seen(rounds_done=coordinator.progress.rounds_done, present=(*coordinator.present,))
        write_atomic(home.root / "status.json", seen.model_dump_json().encode())

    def wait(error: QuorumError) -> None:
        if str(error) != reasons[-1]:
            reasons[-1] = str(error)
            _log.warning("Waiting. %s", error)
        note()
        sleep(_RETRY_SECONDS)

    with flare_transport(
        home.kits,
        (invitation.host, invitation.port),
        {site: certificate_name(identity) for site, identity in charter.roster.members.items()},
        deadline=deadline,
        limit=plan.message_limit,
        log=home.flare_log,
    ) as transport:
        duties = replace(home.run.duties(), quorum=quorum, wait=wait)
        coordinator = Coordinator(plan, prepared.start, key, transport, duties)
        note()
        _log.info(
            "Listening on port %d, and waiting up to %g s for: %s.",
            *(invitation.port, deadline, ", ".join(charter.roster.members)),
        )
        progress = coordinator.run(note)
        if not home.run.report.exists():
            write_report(home.run, summarise(prepared, key, progress, perf_counter() - began, None))
            _log.info("Wrote %s.", home.run.page)
        coordinator.deliver()
        note()
        home.run.forget_secrets()
        coordinator.close()
        _log.info("Every site has its copy.")


def coordinator_status(folder: StrPath) -> Status:
    home = CoordinatorFolder(Path(folder))
    charter, running = home.register().charter, home.is_running()
    if charter is None:
        words = ["coordinator", "approve", str(folder), "REQUEST..."]
        return Status(running=running, stage="Waiting for requests.", next=words, log=[])
    path = home.root / "status.json"
    seen = _Seen.read(path, "a study's status") if path.exists() else _Seen()
    is_trained = home.run.report.exists()
    is_over = is_trained and not home.run.checkpoint.exists()
    stage = "Training." if home.has_begun else "Approved, and waiting for the sites."
    if is_trained:
        stage = "Finished." if is_over else "Trained. A site must still collect its copy."
    return Status(
        running=running,
        stage=stage,
        next=None if running or is_over else ["coordinator", "start", str(folder)],
        fingerprint=spoken(charter.roster.fingerprint),
        rounds_done=seen.rounds_done,
        rounds=charter.terms.study.training.rounds,
        sites={site: site in seen.present for site in charter.roster.members},
        log=home.last_lines(),
    )
