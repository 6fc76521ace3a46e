"""Joint statistics on a study's tables."""

import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from silomark.analysis.columns import Columns
from silomark.analysis.noisy import noisy_survey
from silomark.analysis.results import Statistics
from silomark.analysis.survey import MAX_TERMS, Question, survey
from silomark.data.cells import column_key
from silomark.data.schema import Rows
from silomark.data.sites import read_sites
from silomark.data.splitting import units_of
from silomark.errors import StudyError, nearest
from silomark.federation.joint import Program
from silomark.files import StrPath, refuse_existing, write_atomic
from silomark.jobs.computing import compute_jointly
from silomark.privacy.events import Event
from silomark.privacy.ledger import Entry, Ledger, Unit, ledger_path
from silomark.privacy.mechanisms import gaussian_multiplier
from silomark.study.loading import load_study
from silomark.study.settings import PrivacySettings, Study

_LEAST_CELL = 3


def stats(
    study: Study | StrPath,
    *,
    outcome: str | None = None,
    predictors: Sequence[str] | None = None,
    smallest_cell: int = 10,
    report: StrPath | None = None,
    force: bool = False,
) -> Statistics:
    """Describe all sites' labelled rows together, from sums made under the study's mode.

    The regression explains `outcome`, which is the label or a column of numbers.
    """
    if smallest_cell < _LEAST_CELL:
        raise StudyError(f"A cell of under {_LEAST_CELL} rows would show a patient. Raise it.")
    if report is not None:
        refuse_existing(Path(report), force=force)
    study = study if isinstance(study, Study) else load_study(study)
    agreement, rows = read_sites(study)
    schema = agreement.schema
    names, label = [*(schema.data.features or {})], str(schema.data.label)
    if not 0 < len(names) <= MAX_TERMS:
        raise StudyError(
            f"stats takes tables of up to {MAX_TERMS} columns. List fewer under [data.features]."
        )
    columns = {site: Columns.of(rows[site], schema) for site in study.sites}
    ledgers = {site: Ledger(ledger_path(study, site)) for site in study.sites}
    if study.privacy is None:
        for ledger in ledgers.values():
            ledger.refuse_unprotected()
        numbers = [*next(iter(columns.values())).numbers]
        question = _question(outcome or label, predictors, names, [*numbers, label], smallest_cell)
        programs = {site: survey(own, question) for site, own in columns.items()}
    elif outcome or predictors:
        raise StudyError("Under [privacy] there is no regression. Use silomark.estimators for one.")
    else:
        programs = _noisy_programs(study, study.privacy, columns, rows, ledgers)
    settings = study.aggregation.model_dump(include={"mode", "min_sites", "threshold"})
    findings = compute_jointly(lambda program: program, programs, **settings)
    if schema.data.patient_id and not study.privacy:
        findings["notes"].append("Cells and tests count rows, and a patient may have several.")
    found = Statistics(
        owner=study.owner,
        mode=study.aggregation.mode,
        sites=[*study.sites],
        smallest_cell=smallest_cell,
        label=label,
        epsilon=study.privacy.epsilon if study.privacy else None,
        **findings,
    )
    if report is not None:
        from silomark.report.statistics import statistics_page  # Matplotlib is slow to import.

        write_atomic(Path(report), statistics_page(found).encode())
    return found


def _noisy_programs(
    study: Study,
    privacy: PrivacySettings,
    columns: dict[str, Columns],
    rows: dict[str, Rows],
    ledgers: dict[str, Ledger],
) -> dict[str, Program[dict[str, Any]]]:
    """Spends the study's epsilon once more at every site, or at none."""
    multiplier, run = gaussian_multiplier(privacy.epsilon, privacy.delta), secrets.token_hex(16)
    has_patients = next(iter(rows.values())).patients is not None
    unit: Unit = "site" if privacy.level == "site" else "patient" if has_patients else "row"
    events = (Event(noise_multiplier=multiplier),)
    entry = Entry(purpose=f"stats: {study.owner}", unit=unit, events=events)
    for ledger in ledgers.values():
        ledger.allow(run, entry)
    programs = {}
    for site, own in rows.items():
        ledgers[site].record(run, entry, 0, events)
        names = own.patients if own.patients is not None else np.arange(len(own.x))
        weights = units_of(0 * names if unit == "site" else names)[1]
        share = study.honest_sites**-0.5 if unit == "site" else 1.0
        programs[site] = noisy_survey(columns[site], weights, privacy.bounds, multiplier * share)
    return programs


def _question(
    outcome: str,
    predictors: Sequence[str] | None,
    inputs: list[str],
    outcomes: list[str],
    smallest: int,
) -> Question:
    outcome = _column(outcome, outcomes, "The outcome is the label, or numbers.")
    others = [name for name in inputs if name != outcome]
    chosen = [
        _column(name, others, "Predictors are other inputs.") for name in predictors or others
    ]
    return Question(outcome, [*dict.fromkeys(chosen)], smallest)


def _column(name: str, known: Sequence[str], rule: str) -> str:
    for candidate in known:
        if column_key(candidate) == column_key(name):
            return candidate
    raise StudyError(
        f"'{name}' is not a column that can be used here. {rule}{nearest(name, known)}"
    )
