"""Frames that wait on disk, so that the coordinator's memory does not grow with the sites."""

import tempfile
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from silomark.files import explained


class Spool:
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._end = file, 0
        self._places: dict[Hashable, list[tuple[int, int]]] = defaultdict(list)

    def put(self, key: Hashable, frame: bytes) -> None:
        self._places[key].append((self._end, len(frame)))
        with explained("write to", Path(tempfile.gettempdir())):
            self._file.seek(self._end)
            self._end += self._file.write(frame)

    def frames(self, key: Hashable) -> Iterator[bytes]:
        for start, length in self._places[key]:
            self._file.seek(start)
            yield self._file.read(length)


@contextmanager
def spool() -> Iterator[Spool]:
    with tempfile.SpooledTemporaryFile(64 << 20) as file:
        yield Spool(file)
