"""What every party knows before a study starts."""

from dataclasses import dataclass

from silomark.aggregation.exact import Integers
from silomark.identity import Roster
from silomark.models.layout import Layout
from silomark.study.settings import Study
from silomark.training.metrics import TALLY_BITS, Tally


@dataclass(frozen=True)
class Plan:
    study: Study
    roster: Roster
    layout: Layout
    statistics: Integers | None
    classes: int
    """0 for a regression."""

    def tally(self, *, final: bool) -> Tally:
        return (
            Tally.with_auc(self.classes)
            if final and not self.study.privacy
            else Tally(self.classes)
        )

    def test_counts(self, *, final: bool) -> Integers:
        return Integers(self.tally(final=final).length, TALLY_BITS)

    @property
    def message_limit(self) -> int:
        """Above the largest message of an honest party: a few encrypted models, and keys."""
        layouts = [self.layout, self.test_counts(final=True).layout]
        layouts += [self.statistics.layout] if self.statistics else []
        relayed = len(self.roster.members) if self.study.aggregation.mode == "shares" else 0
        keys = 128 << 20 if self.study.aggregation.mode == "ckks" else 8 << 20
        return keys + (32 + 12 * relayed) * sum(layout.size for layout in layouts)
