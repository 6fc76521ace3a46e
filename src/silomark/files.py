"""Atomic writes and bounded reads."""

import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from silomark.errors import FileError

StrPath = str | os.PathLike[str]

_PARTIAL = ".silomark-partial"


@contextmanager
def explained(action: str, path: Path) -> Iterator[None]:
    """Turn an operating system error into one that names the file and the fix."""
    try:
        yield
    except OSError as error:
        raise FileError(
            f"Cannot {action} {path}: {error.strerror or error}. "
            "Check the path, its permissions and the free disk space."
        ) from None


def refuse_existing(path: Path, *, force: bool) -> None:
    if path.exists() and not force:
        raise FileError(f"{path} already exists. Choose another path, or pass --force.")


def write_atomic(
    path: Path, content: bytes | Iterable[bytes], *, private: bool = False, replace: bool = True
) -> None:
    """Write `path` whole or not at all. A private file is never readable by others."""
    partial = path.with_name(f".{secrets.token_hex(8)}{_PARTIAL}")
    mode = 0o600 if private else 0o666
    with explained("write", path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                file.writelines([content] if isinstance(content, bytes) else content)
                file.flush()
                os.fsync(file.fileno())
            if replace:
                partial.replace(path)
            else:
                os.link(partial, path)  # Fails if the name is taken, with no race.
            _sync_folder(path.parent)
        finally:
            partial.unlink(missing_ok=True)


def _sync_folder(folder: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def sweep_partials(folder: Path) -> None:
    """Remove what writes that were killed left under `folder`."""
    for partial in folder.rglob(f".*{_PARTIAL}"):
        partial.unlink(missing_ok=True)


def check_size(path: Path, limit: int, kind: str) -> None:
    with explained("read", path):
        size = path.stat().st_size
    if size > limit:
        raise FileError(
            f"{path} has {size:,} bytes, and {kind} may have {limit:,}. Is it the right file?"
        )


def read_bounded(path: Path, limit: int, kind: str) -> bytes:
    check_size(path, limit, kind)
    with explained("read", path), path.open("rb") as file:
        return file.read(limit)
