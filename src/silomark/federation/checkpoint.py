"""The coordinator's state after a round: public figures, and the sums as they were exported."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from silomark.errors import FileError, ProtocolError
from silomark.federation.costs import Costs
from silomark.files import explained, write_atomic
from silomark.training.metrics import Metrics
from silomark.wire import packed, unpacked

_MAGIC = b"silomark checkpoint 1\n"


class RoundRecord(BaseModel):
    """The model after a round, as measured by the sites that next received it."""

    round: int
    sites: int
    metrics: Metrics
    predicted_score: float | None


class Progress(BaseModel):
    model_config = ConfigDict(extra="forbid")

    rounds_done: int = 0
    last_sum: int = 0
    """The latest round that was not skipped."""
    skipped: list[int] = []
    short: list[int] = []
    """Rounds that went ahead with fewer sites than planned."""
    uploads: dict[str, int] = {}
    """How many rounds each site was in."""
    sent: dict[str, int] = {}
    boost: float = 0.0
    """How much the pilot has added to the mark, as a share of its full amplitude."""
    download_bytes: int = 0
    """The size of the latest model, as one site downloads it."""
    rows: dict[str, int] = {}
    history: list[RoundRecord] = []
    costs: Costs = Costs()


def save_checkpoint(path: Path, progress: Progress, sums: Iterable[bytes]) -> None:
    def frames() -> Iterator[bytes]:
        checksum = hashlib.sha256()
        for frame in chain([progress.model_dump_json().encode()], sums):
            checksum.update(frame)
            yield frame
        yield checksum.digest()

    write_atomic(path, chain([_MAGIC], packed(frames())), private=True)


def load_checkpoint(path: Path) -> tuple[Progress, list[bytes]]:
    with explained("read", path):
        content, checksum = path.read_bytes(), hashlib.sha256()
    with suppress(ProtocolError, ValueError):
        progress, *sums, stated = unpacked(content, len(_MAGIC))
        for frame in (progress, *sums):
            checksum.update(frame)
        if content.startswith(_MAGIC) and checksum.digest() == stated:
            return Progress.model_validate_json(progress), sums
    raise FileError(
        f"{path} is damaged, or comes from a newer silomark. Restore it from a backup, or delete "
        "it and pass --resume to train again from round 1 with the same key."
    )
