"""A site's own file: where its data is, and what it is willing to run."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from silomark.errors import StudyError
from silomark.study.settings import (
    BUILT_IN_MODELS,
    DataSettings,
    Device,
    Names,
    Section,
    SiteName,
    Study,
)


class SiteSettings(Section):
    name: SiteName
    """The site's name on the roster."""
    data: Path
    """Its table, arrays or folder of images, relative to this file."""
    encoding: str | None = None
    """The table's encoding, where it is not the study's."""
    decimal: Literal[".", ","] | None = None
    """The table's decimal mark, where it is not the study's."""
    device: Device = "auto"
    """`auto`, `cpu`, `cuda` or `cuda:N`."""
    ledger: Path | None = None
    """Its privacy ledger, if that is not to lie beside the data."""
    min_sites: Annotated[int, Field(ge=1)] = 3
    """Refuse a study that may sum over fewer sites than this."""
    allow_plain: bool = False
    """Whether to run mode `plain`, which shows this site's updates to the coordinator."""
    allow_unguarded: bool = False
    """Whether to run a study that switches off the guard on this site's updates."""
    allow_builders: Names = ()
    """Installed model builders that a study may name, such as `my_package.models:build`."""

    def reading(self, shared: DataSettings) -> DataSettings:
        own = self.model_dump(include={"encoding", "decimal"}, exclude_none=True)
        return shared.model_copy(update=own)

    def check(self, study: Study, source: Path) -> None:
        """Refuse a study that the policy does not allow, before any of it is built."""
        aggregation, kind, faults = study.aggregation, study.model.kind, []
        if aggregation.mode == "plain" and not self.allow_plain:
            faults.append("It shows updates to the coordinator (allow_plain = true).")
        if not study.guard.enabled and not self.allow_unguarded:
            faults.append("It switches off the guard on updates (allow_unguarded = true).")
        if kind not in (*BUILT_IN_MODELS, *self.allow_builders):
            faults.append(f'It runs a model builder (allow_builders = ["{kind}"]).')
        if (fewest := aggregation.min_sites) < self.min_sites:
            faults.append(f"It may sum over only {fewest} site(s) (min_sites = {fewest}).")
        if study.model.weights or (study.privacy and study.privacy.ledgers):
            raise StudyError("The study names a file on this machine. Ask for a new approval.")
        if faults:
            raise StudyError(
                f"This site's policy refuses the study. {' '.join(faults)} Ask the coordinator to "
                f"change it, or allow it by setting what is in brackets in {source}."
            )
