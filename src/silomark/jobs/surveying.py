"""Joint statistics on a study's tables."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from silomark.analysis.columns import Columns
from silomark.analysis.results import Statistics
from silomark.analysis.survey import MAX_TERMS, Question, survey
from silomark.data.cells import column_key
from silomark.data.sites import read_sites
from silomark.errors import StudyError, nearest
from silomark.files import StrPath, refuse_existing, write_atomic
from silomark.jobs.computing import compute_jointly
from silomark.study.loading import load_study
from silomark.study.settings import Study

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
    columns = {site: Columns.of(rows.pop(site), schema) for site in study.sites}
    numbers = [*next(iter(columns.values())).numbers]
    outcome = _column(outcome or label, [*numbers, label], "The outcome is the label, or numbers.")
    others = [name for name in names if name != outcome]
    chosen = [
        _column(name, others, "Predictors are other inputs.") for name in predictors or others
    ]
    findings = compute_jointly(
        partial(survey, question=Question(outcome, [*dict.fromkeys(chosen)], smallest_cell)),
        columns,
        **study.aggregation.model_dump(include={"mode", "min_sites", "threshold"}),
    )
    if schema.data.patient_id:
        findings["notes"].append("Cells and tests count rows, and a patient may have several.")
    found = Statistics(
        owner=study.owner,
        mode=study.aggregation.mode,
        sites=[*study.sites],
        smallest_cell=smallest_cell,
        label=label,
        **findings,
    )
    if report is not None:
        from silomark.report.statistics import statistics_page  # Matplotlib is slow to import.

        write_atomic(Path(report), statistics_page(found).encode())
    return found


def _column(name: str, known: Sequence[str], rule: str) -> str:
    for candidate in known:
        if column_key(candidate) == column_key(name):
            return candidate
    raise StudyError(
        f"'{name}' is not a column that can be used here. {rule}{nearest(name, known)}"
    )
