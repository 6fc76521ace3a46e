"""How messages are written.

A message is a stream of frames. A header frame is a magic number, a version, the header's name
and JSON. Frames of bytes may follow it, and both parties know how many.
"""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Self, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from silomark.errors import FileError, ProtocolError
from silomark.files import read_bounded

VERSION = 1
MAX_HEADER_BYTES = 16 << 20
_MAX_FILE_BYTES = 256 << 20
_HEADER = re.compile(rb"SMRK(.)([A-Za-z]{1,40}) ", re.DOTALL)


class Record(BaseModel):
    """Checked once, and then frozen. Bytes are hexadecimal in JSON."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        hide_input_in_errors=True,
        ser_json_bytes="hex",
        val_json_bytes="hex",
    )

    @classmethod
    def read(cls, path: Path, kind: str) -> Self:
        try:
            return cls.model_validate_json(read_bounded(path, _MAX_FILE_BYTES, kind))
        except ValidationError:
            raise FileError(
                f"{path} is not {kind}: it is another file, is damaged, or comes from a newer "
                "silomark. Check the path, or restore it from a backup."
            ) from None


class Header(Record):
    """Its class's name is part of the format."""

    def frame(self) -> bytes:
        return b"SMRK%c%s %s" % (
            VERSION,
            type(self).__name__.encode(),
            self.model_dump_json().encode(),
        )


Expected = TypeVar("Expected", bound=Header)


def header_name(frame: bytes) -> str | None:
    found = _HEADER.match(frame)
    return found[2].decode() if found else None


def header_text(frame: bytes) -> str | None:
    """A header as people can read it. None for any other frame."""
    found = _HEADER.match(frame)
    return frame[found.start(2) :].decode(errors="replace") if found else None


def read_header(frames: Iterator[bytes], *expected: type[Expected]) -> Expected:
    frame = next_frame(frames)
    if not (found := _HEADER.match(frame)) or len(frame) > MAX_HEADER_BYTES:
        raise ProtocolError("A message has no valid header. Check that the studies match.")
    if (version := ord(found[1])) != VERSION:
        raise ProtocolError(
            f"A message is in version {version}, and this party speaks {VERSION}. "
            "Install the same release of silomark everywhere."
        )
    for kind in expected:
        if kind.__name__ == header_name(frame):
            try:
                return kind.model_validate_json(frame[found.end() :])
            except ValidationError:
                raise ProtocolError("A message's header is malformed. It was not used.") from None
    raise ProtocolError(f"A '{header_name(frame)}' message came out of turn. It was not used.")


def next_frame(frames: Iterable[bytes], length: int | None = None) -> bytes:
    for frame in frames:
        if length not in (None, len(frame)):
            raise ProtocolError("A frame has the wrong length. Check that the studies match.")
        return frame
    raise ProtocolError("A message ended early. Check that every party runs the same study.")


def expect_end(frames: Iterator[bytes]) -> None:
    if next(frames, None) is not None:
        raise ProtocolError("A message is longer than it should be. Check that the studies match.")


def packed(frames: Iterable[bytes]) -> Iterator[bytes]:
    """For engines that carry a message as one string: each frame after its length."""
    for frame in frames:
        yield from (len(frame).to_bytes(8, "little"), frame)


def unpacked(content: bytes, start: int = 0) -> Iterator[bytes]:
    while start < len(content):
        end = start + 8 + int.from_bytes(content[start : start + 8], "little")
        if end > len(content):
            raise ProtocolError("A message was cut short. It was not used.")
        yield content[start + 8 : end]
        start = end
