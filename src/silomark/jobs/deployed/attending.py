"""A site takes part in a study across machines."""

import hashlib
import json
import logging
import os
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path

from silomark.engines.flare.ends import serve_site
from silomark.errors import FileError, StudyError, without_values
from silomark.federation.messages import Refused
from silomark.federation.site import Site
from silomark.federation.vault import Vault
from silomark.files import StrPath, explained, sweep_partials, write_atomic
from silomark.jobs.accounts import ready_site
from silomark.jobs.deployed.joining import SiteFolder
from silomark.jobs.deployed.papers import Approval, certificate_name, spoken
from silomark.jobs.deployed.party import Status
from silomark.jobs.preparing import prepare_built
from silomark.jobs.rehearsing import threads_for
from silomark.jobs.run_folder import RELEASED
from silomark.training.holdings import RowHolding
from silomark.wire import header_name, header_text

_log = logging.getLogger(__name__)


class _Guarded:
    """Keeps the site's errors at the site, and writes down each reply before it leaves."""

    def __init__(self, site: Site, record: Path) -> None:
        self._site, self._record, self._last_fault = site, record, ""

    def handle(self, request: Iterable[bytes]) -> Iterator[bytes]:
        frames = list(request)
        try:
            reply = list(self._site.handle(frames))
        except Exception as error:
            reply, fault = [Refused().frame()], without_values(error)
            if fault != self._last_fault:
                _log.warning("Refused. %s", fault)
            self._last_fault = fault
        texts = list(map(header_text, reply))
        checksum = hashlib.sha256()
        for frame in reply:
            checksum.update(frame)
        entry = {
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
            "asked": header_name(frames[1]) if len(frames) > 1 else None,
            "clear": [text for text in texts if text],
            "other_bytes": sum(len(f) for f, text in zip(reply, texts, strict=True) if not text),
            "sha256": checksum.hexdigest(),
        }
        with explained("write", self._record), self._record.open("a", encoding="utf-8") as file:
            print(json.dumps(entry), file=file, flush=True)
            os.fsync(file.fileno())
        return iter(reply)


def start_site(folder: StrPath) -> Path:
    """Take part until the study is closed, and return the site's copy of the model."""
    home = SiteFolder(Path(folder).absolute())
    home.settings()
    if not home.accepted.exists():
        raise StudyError("This site has accepted no study yet. Run: silomark site accept")
    with home.locked(), home.logging():
        if not _is_over(home):
            sweep_partials(home.root)
            _attend(home)
    return Path(folder, "model.safetensors")


def _is_over(home: SiteFolder) -> bool:
    return (home.root / "model.safetensors").exists() and not Vault(home.vault_file).keys


def _attend(home: SiteFolder) -> None:
    settings, charter = home.settings(), Approval.open(home.accepted)[0].charter
    name, terms, schema = settings.name, charter.terms, charter.terms.data_schema
    holding = RowHolding(name, home.rows(terms), schema, terms.study.seed)
    vault = Vault(home.vault_file)
    _pin(home.root / "inputs.sha256", holding.digest(), has_taken_part=bool(vault.keys))
    training = terms.study.training.model_copy(update={"device": settings.device})
    study = terms.study.starting_from(home.accepted).model_copy(update={"training": training})
    prepared = prepare_built(study, schema, {name: holding})
    site = ready_site(prepared, charter.roster, vault, home.ledger(), home.root)
    plan = prepared.plan(charter.roster)
    invitation = home.invitation()
    _log.info("Connecting to %s:%d, for as long as it takes.", invitation.host, invitation.port)
    with threads_for(plan.layout.size):
        serve_site(
            home.kits,
            certificate_name(vault.identity.public),
            _Guarded(site, home.root / "sent.jsonl"),
            lambda: site.is_closed,
            limit=plan.message_limit,
            log=home.flare_log,
        )
    (home.root / RELEASED).unlink(missing_ok=True)
    _log.info("The study is closed, and its common keys are forgotten.")


def _pin(path: Path, digest: str, *, has_taken_part: bool) -> None:
    """A repeated sum over changed rows would show the others what had changed."""
    if has_taken_part and path.exists() and path.read_bytes() != digest.encode():
        raise FileError("The data has changed since this site began to take part. Restore it.")
    write_atomic(path, digest.encode())


def site_status(folder: StrPath) -> Status:
    home = SiteFolder(Path(folder))
    name, running = home.settings().name, home.is_running()
    if not home.accepted.exists():
        words = ["site", "accept", str(folder), f"{name}.approval"]
        return Status(running=running, stage="Waiting for the approval.", next=words, log=[])
    roster, is_over = Approval.open(home.accepted)[0].charter.roster, _is_over(home)
    return Status(
        running=running,
        stage="Finished." if is_over else "Taking part." if running else "Accepted.",
        next=None if running or is_over else ["site", "start", str(folder)],
        fingerprint=spoken(roster.fingerprint),
        log=home.last_lines(),
    )
