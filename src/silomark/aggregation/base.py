"""The two halves of an aggregation mode."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

from pydantic import Field

from silomark.identity import Identity, Roster
from silomark.models.layout import Layout
from silomark.models.weights import Weights
from silomark.watermark.target import Markable
from silomark.wire import Header

Answer = TypeVar("Answer")
Steps = Generator[Iterable[bytes], Iterator[bytes], None]
"""A site's side of one attempt: it yields a reply, and is sent the next request."""


class Attempt(Header):
    """Asks the listed sites for their parts of a sum. What follows depends on the mode."""

    label: str = Field(max_length=100)
    """Which of the study's sums this is. Each is revealed over one set of sites at most."""
    key: str
    sites: tuple[str, ...]
    total_rows: int = Field(ge=1)


class Part(NamedTuple):
    """Tensors that a site adds to a sum: by its share of the rows, unless they are exact."""

    weights: Weights
    layout: Layout


@dataclass(frozen=True, repr=False)
class Turn:
    """What a site brings to one attempt."""

    attempt: Attempt
    name: str
    share: float
    parts: Sequence[Part]
    threshold: int
    identity: Identity
    roster: Roster
    fix: Callable[[Sequence[str]], None]
    """Records the sites in the sum on disk, and refuses if it holds others."""

    def shared(self) -> Iterator[tuple[Weights, Layout, float]]:
        for weights, layout in self.parts:
            yield weights, layout, 1.0 if layout.is_exact else self.share


class Ask(Protocol):
    def __call__(
        self,
        sites: Iterable[str],
        request_for: Callable[[str], Iterable[bytes]],
        read: Callable[[str, Iterator[bytes]], Answer],
    ) -> dict[str, Answer]:
        """What `read` made of each reply that came in time and whole, in the order asked."""


@dataclass(frozen=True, repr=False)
class Gathering:
    """What the coordinator brings to one attempt."""

    attempt: Attempt
    rows: dict[str, int]
    layouts: Sequence[Layout]
    threshold: int
    roster: Roster
    ask: Ask
    fix: Callable[[Sequence[str]], None]
    """Settles the sites in the sum. It must be called before anything that reveals the sum."""


class Spoilt(Exception):
    """An attempt cannot be finished. Another among the sites that remain may be."""


class Sum(Markable, Protocol):
    """A sum that the coordinator holds. Its size does not depend on the number of sites."""

    def export(self, offsets: Weights | None = None) -> Iterator[bytes]:
        """The frames that `SiteSide.open` reads, with `offsets` added to this copy alone."""


class SiteSide(Protocol):
    """Only this half may hold a secret that opens a sum."""

    def contribute(self, turn: Turn) -> Steps: ...

    def open(self, frames: Iterator[bytes], layout: Layout) -> Weights:
        """Take one sum's frames from the stream, and read them."""


class CoordinatorSide(Protocol):
    def gather(self, gathering: Gathering) -> Sequence[Sum]:
        """Make one attempt, and return a sum for each layout."""

    def restore(self, layout: Layout, exported: Iterator[bytes]) -> Sum:
        """The sum that was exported as these frames."""
