"""A site's record of all the privacy that its data has spent, and its limit."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from pydantic import Field

from silomark.errors import PrivacyError
from silomark.files import exclusive, explained, write_atomic
from silomark.privacy.events import Event, merged
from silomark.study.settings import DEFAULT_DELTA, Study
from silomark.wire import Record

SUFFIX = ".ledger"
Unit = Literal["row", "patient", "site"]


class Entry(Record):
    """One run of a study."""

    purpose: str
    unit: Unit
    began: str = Field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    last_step: int = -1
    events: tuple[Event, ...] = ()


class Pages(Record):
    ledger: Literal[1] = 1
    budget: float | None = Field(default=None, gt=0)
    delta: float = Field(default=DEFAULT_DELTA, gt=0, lt=1)
    entries: dict[str, Entry] = Field(default={})

    @property
    def unit(self) -> Unit:
        """The largest that every entry protects."""
        units = {entry.unit for entry in self.entries.values()}
        return "row" if "row" in units or not units else "patient" if "patient" in units else "site"

    @property
    def spent(self) -> float:
        from silomark.privacy.accounting import epsilon_of  # Slow, and few runs need it.

        # One patient can move a site's clipped update from one side of its ball to the other.
        events = [
            event.model_copy(update={"noise_multiplier": event.noise_multiplier / 2})
            if entry.unit == "site" != self.unit
            else event
            for entry in self.entries.values()
            for event in entry.events
        ]
        return epsilon_of(events, self.delta)

    def with_entry(self, run: str, entry: Entry) -> "Pages":
        return self.model_copy(update={"entries": self.entries | {run: entry}})


def beside(data: Path) -> Path:
    return data if data.suffix == SUFFIX else data.with_name(data.name + SUFFIX)


def ledger_path(study: Study, site: str) -> Path:
    folder = study.privacy.ledgers if study.privacy else None
    return folder / f"{site}{SUFFIX}" if folder else beside(study.sites[site])


class Ledger:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._allowed: tuple[object, ...] = ()

    def read(self) -> Pages:
        return Pages.read(self.path, "a privacy ledger") if self.path.exists() else Pages()

    @contextmanager
    def _locked(self) -> Iterator[Pages]:
        with explained("write", self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
        with exclusive(self.path.with_name(f".{self.path.name}.lock"), str(self.path), wait=60):
            yield self.read()

    def _write(self, pages: Pages) -> None:
        write_atomic(self.path, pages.model_dump_json(indent=1).encode())

    def set_budget(self, epsilon: float, delta: float | None) -> None:
        with self._locked() as pages:
            self._write(Pages(budget=epsilon, delta=delta or pages.delta, entries=pages.entries))

    def refuse_unprotected(self) -> None:
        if self.read().budget is not None:
            raise PrivacyError(
                f"{self.path} sets a privacy budget, and a study without [privacy] has no bound "
                "at all. Add that section."
            )

    def allow(self, run: str, planned: Entry, pages: Pages | None = None) -> float:
        """Refuse a run whose whole plan would pass the budget. Returns the total after it."""
        pages = pages or self.read()
        total = pages.with_entry(run, planned).spent
        if pages.budget is not None and total > pages.budget * (1 + 1e-9):
            raise PrivacyError(
                f"This would bring {self.path} to epsilon {total:.3g}, and its budget is "
                f"{pages.budget:g}, of which {pages.spent:.3g} is spent. Nothing was released. "
                "Lower epsilon, or have the site raise its budget."
            )
        return total

    def last_step(self, run: str) -> int:
        entry = self.read().entries.get(run)
        return entry.last_step if entry else -1

    def record(self, run: str, planned: Entry, step: int, events: Sequence[Event]) -> None:
        """Write a release down, once, before it leaves."""
        with self._locked() as pages:
            entry = pages.entries.get(run, planned.model_copy(update={"events": ()}))
            if step <= entry.last_step:
                return
            others = pages.budget, pages.delta, pages.with_entry(run, planned).entries
            if pages.budget is not None and others != self._allowed:
                self.allow(run, planned, pages)
                self._allowed = others
            spent = {"last_step": step, "events": merged([*entry.events, *events])}
            self._write(pages.with_entry(run, entry.model_copy(update=spent)))
