"""The engine's two ends in silomark's own processes: the coordinator's transport, and a site."""

import socket
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Listener, wait
from pathlib import Path
from queue import SimpleQueue
from time import monotonic, sleep
from typing import Any, cast

from silomark.engines.flare.kits import ADMIN, Kits, require_flare
from silomark.engines.flare.processes import running
from silomark.engines.pipes import Party, receive_frames, send_frames
from silomark.errors import NetworkError, ProtocolError
from silomark.federation.link import Transport

_APPS = "nvflare.private.fed.app"
_SETTINGS = "--set", "secure_train=true", "org=silomark", "config_folder=config"
_LAST_REPLY_SECONDS = 2.0


@contextmanager
def flare_transport(
    kits: Kits,
    address: tuple[str, int],
    names: Mapping[str, str],
    *,
    deadline: float,
    limit: int,
    log: Path,
) -> Iterator[Transport]:
    """Run FLARE's server. `names` has the name on each site's certificate."""
    require_flare()
    host, port = address
    try:
        socket.create_server(("", port)).close()
    except OSError as error:
        raise NetworkError(f"Cannot listen on port {port}: {error.strerror}. Free it.") from None
    workspace = kits.lock_down(host, is_server=True)
    server = f"{_APPS}.server.server_train", "-m", workspace, "-s", "fed_server.json", *_SETTINGS
    admin = "silomark.engines.flare.submitting", kits.workspace(ADMIN), *names.values()
    with running([server, admin], log, limit) as listener:
        yield _Relayed(listener, names, deadline)


def serve_site(
    kits: Kits, name: str, site: Party, is_done: Callable[[], bool], *, limit: int, log: Path
) -> None:
    """Run FLARE's client, and answer what it relays until `is_done`."""
    require_flare()
    workspace = kits.lock_down(name, is_server=False)
    client = f"{_APPS}.client.client_train", "-m", workspace, "-s", "fed_client.json", *_SETTINGS
    with running([(*client, f"uid={name}")], log, limit) as listener:
        while not is_done():
            with suppress(EOFError, ConnectionError), listener.accept() as pipe:
                request = list(receive_frames(pipe))
                send_frames(pipe, site.handle(request) if request else ())
            request = []
        sleep(_LAST_REPLY_SECONDS)


class _Relayed:
    """A site is reachable while its relay's pipe is open."""

    def __init__(self, listener: Listener, names: Mapping[str, str], deadline: float) -> None:
        self._sites = {name.encode(): site for site, name in names.items()}
        self._deadline = deadline
        self._pipes: dict[str, Connection] = {}
        self._arrivals: SimpleQueue[tuple[str, Connection]] = SimpleQueue()
        threading.Thread(target=self._accept, args=(listener,), daemon=True).start()

    def _accept(self, listener: Listener) -> None:
        with suppress(OSError):
            while pipe := listener.accept():
                with suppress(EOFError, KeyError):
                    self._arrivals.put((self._sites[pipe.recv_bytes()], pipe))

    def _drop(self, site: str) -> None:
        if site in self._pipes:
            self._pipes.pop(site).close()

    def _refresh(self) -> None:
        while not self._arrivals.empty():
            site, pipe = self._arrivals.get()
            self._drop(site)
            self._pipes[site] = pipe
        # Nothing was asked, so a pipe that can be read has ended.
        for site in [site for site, pipe in self._pipes.items() if pipe.poll()]:
            self._drop(site)

    def reachable(self, sites: Sequence[str], *, patient: bool) -> list[str]:
        until = monotonic() + self._deadline * patient
        self._refresh()
        while set(sites) - self._pipes.keys() and monotonic() < until:
            sleep(0.1)
            self._refresh()
        return [site for site in sites if site in self._pipes]

    def exchange(
        self, sites: Sequence[str], request_for: Callable[[str], Iterable[bytes]]
    ) -> Iterator[tuple[str, Iterator[bytes]]]:
        waiting: dict[Any, str] = {}
        for site in self.reachable(sites, patient=False):
            with suppress(ConnectionError):
                send_frames(self._pipes[site], request_for(site))
                waiting[self._pipes[site]] = site
        until = monotonic() + self._deadline
        while waiting and (ready := wait(list(waiting), max(0, until - monotonic()))):
            site, reply = waiting.pop(ready[0]), _reply(cast(Connection, ready[0]))
            yield site, reply
            with suppress(ProtocolError):
                deque(reply, maxlen=0)  # What was left unread must not pass for the next reply.
        for site in waiting.values():
            self._drop(site)


def _reply(pipe: Connection) -> Iterator[bytes]:
    try:
        yield from receive_frames(pipe)
    except (EOFError, OSError):
        raise ProtocolError("Its connection was lost.") from None
