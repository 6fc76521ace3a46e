"""What a coordinator's folder and a site's have in common: a lock, a log, and FLARE's files."""

import logging
import shutil
import tempfile
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from logging.handlers import RotatingFileHandler
from pathlib import Path

from pydantic import BaseModel

from silomark.engines.flare.kits import Kits
from silomark.errors import FileError
from silomark.files import exclusive, explained
from silomark.jobs.deployed.papers import Invitation

_LOG_LINES = 10


class Status(BaseModel):
    running: bool
    stage: str
    next: list[str] | None
    """The words of the command to run next, after `silomark`."""
    fingerprint: str | None = None
    rounds_done: int | None = None
    rounds: int | None = None
    sites: dict[str, bool] = {}
    """Whether each site on the roster took part when the coordinator last looked."""
    log: list[str]


@dataclass(frozen=True)
class PartyFolder:
    root: Path

    @property
    def kits(self) -> Kits:
        return Kits(self.root / "flare")

    @property
    def invitation_file(self) -> Path:
        return self.root / "invitation.json"

    @property
    def log(self) -> Path:
        return self.root / "silomark.log"

    @property
    def flare_log(self) -> Path:
        return self.root / "flare.log"

    def invitation(self) -> Invitation:
        return Invitation.read(self.invitation_file, "an invitation")

    @contextmanager
    def locked(self) -> Iterator[None]:
        with exclusive(self.root / ".lock", str(self.root), wait=1):
            yield

    def is_running(self) -> bool:
        try:
            with exclusive(self.root / ".lock", str(self.root)):
                return False
        except FileError:
            return True

    @contextmanager
    def logging(self) -> Iterator[None]:
        logger = logging.getLogger("silomark")
        with explained("write", self.log):
            handler = RotatingFileHandler(self.log, "a", 10 << 20, 3, "utf-8")
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
        before = logger.level
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
        try:
            yield
        finally:
            logger.removeHandler(handler)
            logger.setLevel(before)
            handler.close()

    def last_lines(self) -> list[str]:
        if not self.log.exists():
            return []
        with explained("read", self.log), self.log.open(encoding="utf-8") as file:
            return [line.rstrip() for line in deque(file, _LOG_LINES)]


@contextmanager
def new_folder(out: Path) -> Iterator[Path]:
    """A private folder that takes the name `out` only once it is whole."""
    with explained("write", out):
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise FileError(f"{out} already exists, and may hold keys. Choose a new folder.")
        out.parent.mkdir(parents=True, exist_ok=True)
        partial = Path(tempfile.mkdtemp(prefix=f".{out.name}-", dir=out.parent))
    try:
        yield partial
        with explained("write", out):
            partial.rename(out)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
