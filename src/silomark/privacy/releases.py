"""Lets each step of a study out once. Asked again, even after a crash, it gives the same."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from silomark.errors import PrivacyError
from silomark.models.weights import Weights, read_model, write_model
from silomark.privacy.events import Event
from silomark.privacy.ledger import Entry, Ledger


@dataclass(frozen=True, repr=False)
class Releases:
    ledger: Ledger
    run: str
    planned: Entry
    latest: Path
    """Holds the latest release, noise and all."""

    def once(self, step: int, event: Sequence[Event], make: Callable[[], Weights]) -> Weights:
        stamp = {"run": self.run, "step": str(step)}
        stored, stamped = read_model(self.latest) if self.latest.exists() else ({}, {})
        if stamped != stamp:
            if step <= self.ledger.last_step(self.run):
                raise PrivacyError(
                    "This step of the study was released before, and a second release would spend "
                    f"more than its epsilon. Restore {self.latest} and the latest checkpoint, or "
                    "start a new study."
                )
            stored = make()
            # Saved first: a crash in between then costs nothing, and still releases nothing.
            write_model(self.latest, stored, stamp, private=True)
        self.ledger.record(self.run, self.planned, step, event)
        return stored
