"""Runs every site on this machine: in this process, or shared among worker processes."""

import os
import signal
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from typing import Any, cast

import cloudpickle
import loky
import loky.backend

from silomark.engines.pipes import Party, receive_frames, send_frames
from silomark.errors import SilomarkError
from silomark.federation.link import Transport

_THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


def cores() -> int:
    """The cores that this process may use, container limits included."""
    return int(loky.cpu_count())


@contextmanager
def local_engine(sites: Mapping[str, Party], workers: int) -> Iterator[Transport]:
    """Sites are dealt to the workers in order, so list the largest first."""
    if min(workers, len(sites)) <= 1:
        yield _InProcess(sites)
        return
    pool = _Pool()
    try:
        pool.start(sites, min(workers, len(sites)))
        yield pool
    finally:
        pool.stop()


class _AllHere:
    def reachable(self, sites: Sequence[str], *, patient: bool) -> list[str]:
        return list(sites)


class _InProcess(_AllHere):
    def __init__(self, sites: Mapping[str, Party]) -> None:
        self._sites = sites

    def exchange(
        self, sites: Sequence[str], request_for: Callable[[str], Iterable[bytes]]
    ) -> Iterator[tuple[str, Iterator[bytes]]]:
        for site in sites:
            yield site, self._sites[site].handle(request_for(site))


class _Pool(_AllHere):
    """Replies wait in the workers, so the coordinator holds one frame of them at a time.

    Only this program's own objects are pickled, between its own processes.
    """

    def __init__(self) -> None:
        self._processes: list[Any] = []
        self._homes: dict[str, Connection] = {}

    def start(self, sites: Mapping[str, Party], workers: int) -> None:
        # Unlike multiprocessing's, loky's processes do not run the user's script again.
        context = loky.backend.get_context("loky")
        limits = dict.fromkeys(_THREAD_LIMITS, str(max(1, cores() // workers)))
        pipes = []
        for _ in range(workers):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs,), env=limits, daemon=True)
            process.start()
            theirs.close()
            self._processes.append(process)
            pipes.append(ours)
        there_and_back = pipes + pipes[::-1]
        self._homes = {site: there_and_back[n % (2 * workers)] for n, site in enumerate(sites)}
        for pipe in pipes:
            own = {site: sites[site] for site, home in self._homes.items() if home is pipe}
            try:
                pickled = cloudpickle.dumps(own)
            except Exception as error:
                raise SilomarkError(
                    f"The model or a dataset cannot be sent to a worker process ({error}). "
                    "Set workers = 1 under [training]."
                ) from error
            with _alive():
                pipe.send_bytes(pickled)

    def stop(self) -> None:
        for process in self._processes:
            process.terminate()
        for process in self._processes:
            process.join()
        for pipe in self._homes.values():
            pipe.close()

    def exchange(
        self, sites: Sequence[str], request_for: Callable[[str], Iterable[bytes]]
    ) -> Iterator[tuple[str, Iterator[bytes]]]:
        queues: dict[Any, deque[str]] = {}
        for site in sites:
            queues.setdefault(self._homes[site], deque()).append(site)

        def ask(pipe: Connection) -> None:
            with _alive():
                pipe.send(queues[pipe][0])
                send_frames(pipe, request_for(queues[pipe][0]))

        for pipe in queues:
            ask(pipe)
        while busy := [pipe for pipe, queue in queues.items() if queue]:
            pipe = cast(Connection, wait(busy)[0])
            reply = _outcome(pipe)
            yield queues[pipe].popleft(), reply
            deque(reply, maxlen=0)  # What was left unread must not pass for the next reply.
            if queues[pipe]:
                ask(pipe)


@contextmanager
def _alive() -> Iterator[None]:
    try:
        yield
    except (EOFError, ConnectionError):
        raise SilomarkError(
            "A worker process died, perhaps for lack of memory. Lower 'workers' under "
            "[training], and carry on with --resume."
        ) from None


def _outcome(pipe: Connection) -> Iterator[bytes]:
    """The reply, or the site's error where a site in this process would raise it."""
    with _alive():
        if (failure := pipe.recv()) is not None:
            raise failure
        yield from receive_frames(pipe)


def _serve(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends its workers.
    with suppress(EOFError, ConnectionError, SilomarkError):
        sites: Mapping[str, Party] = cloudpickle.loads(pipe.recv_bytes())
        while True:
            site, request = pipe.recv(), list(receive_frames(pipe))
            try:
                reply = list(sites[site].handle(request))
            except SilomarkError as error:
                pipe.send(error)
            except Exception:
                pipe.send(RuntimeError(f"Site '{site}' failed:\n{traceback.format_exc()}"))
            else:
                pipe.send(None)
                send_frames(pipe, reply)
            request = reply = []
    os._exit(0)
