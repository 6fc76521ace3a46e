"""Messages between the processes of one machine: frames, and then an empty one."""

from collections.abc import Iterable, Iterator
from multiprocessing.connection import Connection
from typing import Protocol


class Party(Protocol):
    def handle(self, request: Iterable[bytes]) -> Iterator[bytes]: ...


def send_frames(pipe: Connection, frames: Iterable[bytes]) -> None:
    for frame in frames:
        pipe.send_bytes(frame)
    pipe.send_bytes(b"")


def receive_frames(pipe: Connection) -> Iterator[bytes]:
    return iter(pipe.recv_bytes, b"")
