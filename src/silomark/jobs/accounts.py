"""Readies each site's learner: its guard, its triggers, and its ledger's checks."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, cast

from silomark.errors import StudyError
from silomark.exfiltration.guard import Guard
from silomark.federation.site import Site
from silomark.federation.vault import Vault
from silomark.identity import Roster
from silomark.jobs.preparing import Prepared
from silomark.jobs.run_folder import RELEASED
from silomark.jobs.site_outputs import SiteOutputs
from silomark.privacy.ledger import Ledger, ledger_path
from silomark.training.learner import Learner
from silomark.watermark.key_file import load_key, save_key

if TYPE_CHECKING:
    from silomark.privacy.learner import PrivateLearner


def learners_of(prepared: Prepared) -> dict[str, Learner]:
    """The learners whose results leave their sites."""
    privacy, guard = prepared.study.privacy, prepared.study.guard
    learners = {
        site: prepared.private_learner(site, privacy) if privacy else prepared.learner(site)
        for site in prepared.holdings
    }
    for learner in learners.values():
        learner.guard = Guard(guard, prepared.layout) if guard.enabled else None
    return learners


def add_triggers(prepared: Prepared, learner: Learner, folder: Path) -> None:
    """A site's own triggers come from a key in its folder, which outlasts the run."""
    mark, path = prepared.study.watermark, folder / "local.key"
    if mark.triggers or mark.site_triggers:
        from silomark.schemes.embedding import study_lesson  # Slow to import.

        learner.teacher = study_lesson
    if mark.site_triggers:
        if not path.exists():
            save_key(prepared.local_key(learner.site), path)
        learner.own_triggers = load_key(path).trigger_seed()


def ledger_of(prepared: Prepared, site: str) -> Ledger | None:
    privacy = prepared.study.privacy
    if prepared.schema.form != "dataset" or (privacy and privacy.ledgers):
        return Ledger(ledger_path(prepared.study, site))
    if privacy:
        raise StudyError(
            "Datasets have no file to keep a ledger beside. Name a lasting folder for them: "
            'settings={"privacy": {..., "ledgers": "ledgers"}}.'
        )
    return None


def check_budget(learner: Learner, ledger: Ledger, vault: Vault | None) -> list[str]:
    """Refuse a study that does not fit the site's budget. A `vault` names the run to carry on."""
    if learner.study.privacy is None:
        ledger.refuse_unprotected()
        return []
    run = _run_of(vault) if vault else ""
    total = ledger.allow(run, _private(learner).planned)
    warning = f"With earlier studies, the data of '{learner.site}' comes to epsilon {total:.3g}."
    return [warning] if ledger.read().entries.keys() - {run} else []


def check_budgets(
    prepared: Prepared, learners: Mapping[str, Learner], vaults: Mapping[str, Vault]
) -> None:
    for site, learner in learners.items():
        if ledger := ledger_of(prepared, site):
            prepared.warnings += check_budget(learner, ledger, vaults.get(site))


def open_account(learner: Learner, ledger: Ledger | None, vault: Vault, folder: Path) -> None:
    if learner.study.privacy and ledger:
        _private(learner).account_in(ledger, _run_of(vault), folder / RELEASED)


def ready_site(
    prepared: Prepared, roster: Roster, vault: Vault, ledger: Ledger, folder: Path
) -> Site:
    """The one site on this machine, which keeps its files in `folder`."""
    (learner,) = learners_of(prepared).values()
    for warning in check_budget(learner, ledger, vault):
        logging.getLogger(__name__).warning("%s", warning)
    open_account(learner, ledger, vault, folder)
    add_triggers(prepared, learner, folder)
    keep = SiteOutputs(lambda _: folder, prepared.kind, prepared.start)
    return Site(prepared.plan(roster), vault, learner, prepared.start, keep)


def _run_of(vault: Vault) -> str:
    """A site has one identity for each run."""
    return vault.identity.public.fingerprint.hex()[:32]


def _private(learner: Learner) -> "PrivateLearner":
    return cast("PrivateLearner", learner)
