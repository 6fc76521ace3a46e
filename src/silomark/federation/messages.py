"""The messages that every mode has. Those of one mode lie with that mode.

Each request starts with a `Ticket`. Its reply starts with the same, and ends with `Spent`.
"""

from pydantic import Field

from silomark.federation.costs import Phase
from silomark.identity import Bytes32
from silomark.study.settings import MAX_SITES
from silomark.training.metrics import Metrics
from silomark.watermark.additive import Pilot
from silomark.wire import Header

STATISTICS, FINAL = "statistics", "final"


def round_label(number: int) -> str:
    return f"round {number}"


class Ticket(Header):
    """Ties a reply to its request, so that a late or repeated one is never counted."""

    id: str = Field(max_length=64)


class Refused(Header):
    """A whole reply. Why stays at the site."""


class Spent(Header):
    seconds: dict[Phase, float]


class Open(Header):
    """Invites a site, at the start and after any absence. It answers `Joined`."""

    roster: str


class Joined(Header):
    rows: int = Field(ge=1, le=1 << 48)
    keys: tuple[str, ...] = Field(max_length=100_000)
    """The ids of the common keys that the site holds."""
    current: str | None
    """The one among them that was made for this roster."""


class Deal(Header):
    """The site makes a key for this roster if it has none, and answers `Dealt`."""

    to: tuple[str, ...] = Field(max_length=MAX_SITES)


class Dealt(Header):
    """Followed, for each receiver, by the site's keys sealed to it and by a signature."""

    current: str


class Adopt(Header):
    """Followed by the sealed keys and their signature."""

    dealer: str


class Under(Header):
    """Comes before each sum, and names the key that opens it. None is for the starting model."""

    key: str | None


class Rotate(Header):
    """The site answers with the evaluation keys that a projection mark needs."""

    key: str
    steps: tuple[int, ...]


class Brief(Header):
    """Followed by the pooled statistics, if the study has any."""

    commitment: str | None
    pilot: Pilot | None
    triggers: Bytes32 | None = Field(default=None, repr=False)


class Train(Header):
    """Followed by the model. The site answers `Tested`, and holds its update for an attempt."""

    round: int = Field(ge=1)


class Finish(Header):
    """Followed by the final model. The site answers `Tested`, and holds its test counts."""


class Tested(Header):
    """About the model as the site received it."""

    pilot: float | None


class Reveal(Header):
    """Followed by the sum of test counts. The site answers `Pooled`."""

    final: bool


class Pooled(Header):
    metrics: Metrics


class Close(Header):
    """Every site has its copy, and may forget the common keys."""
