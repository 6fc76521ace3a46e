"""Time and bytes by phase."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import Literal

from pydantic import BaseModel, RootModel

Phase = Literal[
    "set up", "download", "test", "train", "upload", "aggregate", "mark", "copy", "compare", "save"
]


class Cost(BaseModel):
    """Summed over all parties."""

    seconds: float = 0.0
    bytes_up: int = 0
    bytes_down: int = 0


class Costs(RootModel[dict[Phase, Cost]]):
    root: dict[Phase, Cost] = {}

    def of(self, phase: Phase) -> Cost:
        return self.root.setdefault(phase, Cost())

    def book(self, seconds: dict[Phase, float]) -> None:
        for phase, spent in seconds.items():
            self.of(phase).seconds += spent


class Stopwatch:
    """Charges each moment to the innermost phase, or to none while another party works."""

    def __init__(self) -> None:
        self._seconds: dict[Phase, float] = {}
        self._current: Phase | None = None
        self._since = perf_counter()

    def _switch(self, phase: Phase | None) -> Phase | None:
        now, before = perf_counter(), self._current
        if before is not None:
            self._seconds[before] = self._seconds.get(before, 0.0) + now - self._since
        self._current, self._since = phase, now
        return before

    @contextmanager
    def phase(self, phase: Phase | None) -> Iterator[None]:
        outer = self._switch(phase)
        try:
            yield
        finally:
            self._switch(outer)

    def stream(self, phase: Phase | None, frames: Iterable[bytes]) -> Iterator[bytes]:
        """Charge the time that each frame takes to make, and not what its reader does with it."""
        remaining = iter(frames)
        while True:
            with self.phase(phase):
                frame = next(remaining, None)
            if frame is None:
                return
            yield frame

    def collect(self) -> dict[Phase, float]:
        seconds, self._seconds = self._seconds, {}
        return seconds
