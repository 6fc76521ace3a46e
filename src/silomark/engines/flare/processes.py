"""Starts FLARE's processes, restarts them when they die, and never lets them outlive silomark."""

import logging
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Listener
from pathlib import Path

PIPE_VARIABLE, LIMIT_VARIABLE = "SILOMARK_PIPE", "SILOMARK_MESSAGE_LIMIT"
_RESTART_SECONDS = 3.0
_log = logging.getLogger(__name__)


@contextmanager
def running(commands: Sequence[Sequence[object]], log: Path, limit: int) -> Iterator[Listener]:
    """Run each module with its arguments. Relays call the listener, which only this user can."""
    stopping = threading.Event()
    with tempfile.TemporaryDirectory() as private, Listener(f"{private}/relay") as listener:
        environment = os.environ | {PIPE_VARIABLE: listener.address, LIMIT_VARIABLE: str(limit)}
        # FLARE passes pieces between many threads, whose freed memory glibc would otherwise keep.
        environment |= {"MALLOC_ARENA_MAX": "2", "MALLOC_MMAP_THRESHOLD_": str(1 << 20)}
        for secret in ("SILOMARK_PASSPHRASE", "SILOMARK_NEW_PASSPHRASE"):
            environment.pop(secret, None)
        threads = [
            threading.Thread(target=_keep_running, args=(command, environment, log, stopping))
            for command in commands
        ]
        try:
            for thread in threads:
                thread.start()
            yield listener
        finally:
            stopping.set()
            for thread in threads:
                thread.join()


def _keep_running(
    command: Sequence[object], environment: dict[str, str], log: Path, stopping: threading.Event
) -> None:
    words = [sys.executable, "-P", "-m", __name__, *map(str, command)]
    while not stopping.is_set():
        with (
            log.open("ab") as output,
            subprocess.Popen(
                words,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=environment,
                start_new_session=True,
            ) as process,
        ):
            while process.poll() is None and not stopping.wait(0.2):
                pass
        if not stopping.wait(_RESTART_SECONDS):
            _log.warning("FLARE stopped, and is started again. %s says why.", log)


def _end_with_the_parent() -> None:
    import psutil

    os.read(0, 1)  # Returns when the parent closes the pipe or dies, even by kill -9.
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            child.kill()
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    threading.Thread(target=_end_with_the_parent, daemon=True).start()
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
