"""`stats`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import silomark
from silomark.cli.options import Force, Json, StudyFile, listed
from silomark.cli.output import show


def stats(
    study: StudyFile,
    outcome: Annotated[
        str | None, Option(help="What the regression explains, if not the label.")
    ] = None,
    predictors: Annotated[list[str] | None, Option(help="The regression's inputs: a,b.")] = None,
    smallest_cell: Annotated[int, Option(help="Show nothing about fewer rows than this.")] = 10,
    report: Annotated[Path | None, Option(help="Also write a page with plots.")] = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Describe all sites' rows together, with no site's rows shown."""
    from silomark.report.statistics_tables import aligned, text_tables

    found = silomark.stats(
        study,
        outcome=outcome,
        predictors=listed(predictors),
        smallest_cell=smallest_cell,
        report=report,
        force=force,
    )
    lines = [f"{found.rows:,} rows at {len(found.sites)} sites, summed in mode {found.mode}.", ""]
    lines += [line for table in text_tables(found) for line in aligned(table)]
    more = f"Page: {report}" if report else "Add --report PAGE for histograms and correlations."
    show(found.model_dump(mode="json"), [*lines, *found.notes, more], as_json=as_json)
