"""A file to pass bytes through, since SEAL's bindings save and load by path only."""

import io
import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_of_thread = threading.local()


@contextmanager
def scratch_file() -> Iterator[tuple[io.FileIO, str]]:
    """Yield an open file and its path. Where the system can, it never touches a disk."""
    if not hasattr(os, "memfd_create"):
        with tempfile.TemporaryDirectory() as folder, io.FileIO(Path(folder, "item"), "w+") as file:
            yield file, str(file.name)
        return
    # Reused, because a round passes thousands of chunks; but never shared with a forked child.
    if getattr(_of_thread, "process", None) != os.getpid():
        _of_thread.file = io.FileIO(os.memfd_create("silomark"), "w+")
        _of_thread.process = os.getpid()
    _of_thread.file.seek(0)
    yield _of_thread.file, f"/proc/self/fd/{_of_thread.file.fileno()}"
