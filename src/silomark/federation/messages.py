"""The messages of a study.

A message is a stream of frames. A header frame is a magic number, a version and JSON. Frames
of encoded tensors follow it, and the layout says how many.
"""

from collections.abc import Iterator
from typing import Annotated, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from silomark.aggregation.base import next_chunk
from silomark.errors import ProtocolError
from silomark.federation.costs import Phase
from silomark.training.metrics import Metrics
from silomark.watermark.additive import Pilot

MAGIC = b"SMRK"
VERSION = 1
MAX_HEADER_BYTES = 16 << 20


class Header(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def frame(self) -> bytes:
        return MAGIC + bytes([VERSION]) + self.model_dump_json().encode()


class Open(Header):
    """Starts or resumes a study. The site answers `Joined`."""

    kind: Literal["open"] = "open"
    study: str
    commitment: str | None
    pilot: Pilot | None
    rotations: tuple[int, ...]


class Joined(Header):
    """Followed by evaluation keys if they were asked for, and then by sealed statistics."""

    kind: Literal["joined"] = "joined"
    rows: int = Field(ge=1)


class Statistics(Header):
    """Followed by the sum of all sites' statistics. The site answers `Spent`."""

    kind: Literal["statistics"] = "statistics"


class Train(Header):
    """Followed by the model. The site answers `Tested`, its sealed update, and `Spent`."""

    kind: Literal["train"] = "train"
    round: int = Field(ge=1)
    sites: tuple[str, ...]
    total_rows: int = Field(ge=1)


class Finish(Header):
    """Followed by the final model. The site answers `Tested` and `Spent`."""

    kind: Literal["finish"] = "finish"


class Tested(Header):
    """About the model as the site received it. Followed by sealed test counts."""

    kind: Literal["tested"] = "tested"
    round: int = Field(ge=0)
    pilot: float | None


class Reveal(Header):
    """Followed by the sum of test counts. The site answers `Pooled`."""

    kind: Literal["reveal"] = "reveal"
    final: bool


class Pooled(Header):
    kind: Literal["pooled"] = "pooled"
    metrics: Metrics


class Spent(Header):
    kind: Literal["spent"] = "spent"
    seconds: dict[Phase, float]


Request = Open | Statistics | Train | Finish | Reveal
_ANY: TypeAdapter[Header] = TypeAdapter(
    Annotated[Request | Joined | Tested | Pooled | Spent, Field(discriminator="kind")]
)
Expected = TypeVar("Expected", bound=Header)


def read_header(frames: Iterator[bytes], expected: type[Expected]) -> Expected:
    frame = next_chunk(frames)
    if not frame.startswith(MAGIC) or not len(MAGIC) < len(frame) <= MAX_HEADER_BYTES:
        raise ProtocolError("A message has no valid header. Check that the studies match.")
    if (version := frame[len(MAGIC)]) != VERSION:
        raise ProtocolError(
            f"A message is in version {version}, and this party speaks {VERSION}. "
            "Install the same release of silomark everywhere."
        )
    try:
        header = _ANY.validate_json(frame[len(MAGIC) + 1 :])
    except ValidationError:
        raise ProtocolError("A message's header is malformed. Nothing in it was used.") from None
    if not isinstance(header, expected):
        raise ProtocolError(f"Expected a '{expected.__name__}' message, and got another.")
    return header


def expect_end(frames: Iterator[bytes]) -> None:
    if next(frames, None) is not None:
        raise ProtocolError("A message is longer than it should be. Check that the studies match.")
