"""Atomic writes and bounded reads."""

import csv
import io
import os
import secrets
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from silomark.errors import FileError

StrPath = str | os.PathLike[str]

MAX_UNPACKED_BYTES = 16 << 30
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


def refuse_report(folder: Path, name: str, *, force: bool) -> None:
    for form in ("html", "json"):
        refuse_existing(folder / f"{name}.{form}", force=force)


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


def check_unpacked(path: Path, limit: int = MAX_UNPACKED_BYTES) -> None:
    """Refuse a zip archive that would swell past `limit`, before any of it is unpacked."""
    with zipfile.ZipFile(path) as archive:
        unpacked = sum(entry.file_size for entry in archive.infolist())
    if unpacked > max(limit, 2 * path.stat().st_size):
        raise FileError(
            f"{path} unpacks to over {limit >> 30} GB. Save it uncompressed, or in smaller parts."
        )


@contextmanager
def exclusive(lock_file: Path, guarded: str, *, wait: float = 0) -> Iterator[None]:
    from filelock import FileLock, Timeout  # Slow to import, and `verify` needs no lock.

    lock = FileLock(lock_file, timeout=wait)
    with explained("lock", lock_file):
        try:
            lock.acquire()
        except Timeout:
            raise FileError(f"Another run is using {guarded}. Wait for it, or end it.") from None
    try:
        yield
    finally:
        lock.release()


def read_bounded(path: Path, limit: int, kind: str) -> bytes:
    check_size(path, limit, kind)
    with explained("read", path), path.open("rb") as file:
        return file.read(limit)


def csv_text(rows: Iterable[Iterable[object]]) -> str:
    """With nothing in it that a spreadsheet would run as a formula."""

    def inert(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(inert, row) for row in rows)
    return text.getvalue()
