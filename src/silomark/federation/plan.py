"""What every party knows before a study starts, and how bytes get between them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from silomark.aggregation.exact import Integers
from silomark.models.layout import Layout
from silomark.study.settings import Study
from silomark.training.metrics import TALLY_BITS, Tally


@dataclass(frozen=True)
class Plan:
    study: Study
    layout: Layout
    statistics: Integers | None
    classes: int
    """0 for a regression."""

    def tally(self, *, final: bool) -> Tally:
        return Tally.with_auc(self.classes) if final else Tally(self.classes)

    def test_counts(self, *, final: bool) -> Integers:
        return Integers(self.tally(final=final).length, TALLY_BITS)


class Transport(Protocol):
    def exchange(
        self, sites: Sequence[str], request_for: Callable[[str], Iterable[bytes]]
    ) -> Iterator[tuple[str, Iterator[bytes]]]:
        """Send each site its own request, and yield the replies one at a time, in any order.

        No frame is empty. A reply can be read only until the next one is asked for.
        """
