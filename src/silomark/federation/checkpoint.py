"""The coordinator's state after a round: public figures, and the sums as they were exported."""

import hashlib
import struct
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from silomark.errors import FileError
from silomark.federation.costs import Costs
from silomark.files import explained, write_atomic
from silomark.training.metrics import Metrics

_MAGIC = b"silomark checkpoint 1\n"
_LENGTH = struct.Struct("<Q")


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
    def parts() -> Iterator[bytes]:
        checksum = hashlib.sha256()
        yield _MAGIC
        for frame in chain([progress.model_dump_json().encode()], sums):
            checksum.update(frame)
            yield from (_LENGTH.pack(len(frame)), frame)
        yield from (_LENGTH.pack(checksum.digest_size), checksum.digest())

    write_atomic(path, parts(), private=True)


def load_checkpoint(path: Path) -> tuple[Progress, list[bytes]]:
    frames, checksum = [], hashlib.sha256()
    try:
        with explained("read", path), path.open("rb") as file:
            size, is_ours = path.stat().st_size, file.read(len(_MAGIC)) == _MAGIC
            while is_ours and (prefix := file.read(_LENGTH.size)):
                frames.append(file.read(min(_LENGTH.unpack(prefix)[0], size)))
        progress, *sums, stated = frames
        for frame in (progress, *sums):
            checksum.update(frame)
        if checksum.digest() == stated:
            return Progress.model_validate_json(progress), sums
    except (struct.error, ValueError):
        pass
    raise FileError(
        f"{path} is damaged, or comes from a newer silomark. Restore it from a backup, or delete "
        "it and pass --resume to train again from round 1 with the same key."
    )
