"""silomark's frames inside Flower's messages, as one packed array: many small ones are slow."""

from collections.abc import Iterable, Iterator

from flwr.app import Array, ArrayRecord, RecordDict
from pydantic import Field

from silomark.errors import ProtocolError
from silomark.identity import PublicIdentity, Roster
from silomark.models.layout import Layout
from silomark.models.weights import Weights
from silomark.study.settings import SiteName
from silomark.watermark.additive import Pilot
from silomark.wire import Header, packed, unpacked

RECORD = "silomark"


class Hello(Header):
    """Comes with the starting model. The node answers `Here`."""


class Here(Header):
    name: SiteName
    identity: PublicIdentity


class Terms(Header):
    """Comes before every later request, since a node is a new process each time."""

    roster: Roster
    pilot: Pilot | None
    arrays: str
    rows: str
    """What the app calls its model's record, and its number of examples."""


class Copy(Header):
    """Followed by the model, which is for the app or, if `final`, for keeping."""

    round: int = Field(ge=0)
    final: bool = False


def as_record(frames: Iterable[bytes]) -> ArrayRecord:
    data = b"".join(packed(frames))
    return ArrayRecord({"frames": Array(dtype="uint8", shape=(len(data),), stype="raw", data=data)})


def frames_in(content: RecordDict) -> Iterator[bytes]:
    record = content.array_records.get(RECORD)
    if record is None or "frames" not in record:
        raise ProtocolError("Use silomark's strategy and its mod together.")
    return unpacked(record["frames"].data)


def weights_of(record: ArrayRecord) -> Weights:
    return {name: array.numpy() for name, array in record.items()}


def layout_of(start: Weights) -> Layout:
    return Layout.of(dict(sorted(start.items())))
