"""FeatureCloud's app protocol, version 1.1: the controller polls for data, and relays it."""

import json
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from queue import Empty, Queue
from typing import Any
from urllib.parse import parse_qs, urlsplit

from pydantic import BaseModel

from silomark.errors import NetworkError
from silomark.wire import packed, unpacked

MAX_BODY_BYTES = 8 << 30


class Setup(BaseModel):
    id: str
    coordinator: bool
    clients: list[str]


class Relay:
    """What an app sees of the platform. `message` is shown to the whole project."""

    setup: Setup

    def __init__(self) -> None:
        self.outgoing: deque[tuple[str | None, bytes]] = deque()
        self.incoming: Queue[tuple[str, bytes]] = Queue()
        self.message, self.progress, self.outcome = "Waiting", 0.0, ""

    def send(self, frames: Iterable[bytes], to: str | None = None) -> None:
        """Without `to`, from a participant to the coordinator."""
        self.outgoing.append((to, b"".join(packed(frames))))

    def receive(self, seconds: float | None = None) -> tuple[str, Iterator[bytes]]:
        try:
            sender, data = self.incoming.get(timeout=seconds)
        except Empty:
            raise NetworkError("A participant did not answer in time.") from None
        return sender, unpacked(data)

    def status(self) -> dict[str, Any]:
        outcome, waiting = (
            self.outcome,
            list(self.outgoing),
        )  # In this order, or data could be lost.
        return {
            "available": bool(waiting),
            "finished": outcome == "finished" and not waiting,
            "message": self.message,
            "progress": self.progress,
            "state": "error" if outcome == "error" else "running",
        } | ({"destination": waiting[0][0]} if waiting and waiting[0][0] else {})


def server(address: tuple[str, int], app: Callable[[Relay], None]) -> ThreadingHTTPServer:
    relay, started = Relay(), threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        def _reply(self, code: int, content: bytes = b"", kind: str = "application/json") -> None:
            self.send_response(code)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        def do_GET(self) -> None:
            match urlsplit(self.path).path.removeprefix("/api").rstrip("/"):
                case "/status" | "/web":
                    self._reply(200, json.dumps(relay.status()).encode())
                case "/data" if relay.outgoing:
                    self._reply(200, relay.outgoing.popleft()[1], "application/octet-stream")
                case _:
                    self._reply(404)

        def do_POST(self) -> None:
            url, length = urlsplit(self.path), self.headers.get("Content-Length", "")
            if not length.isdigit() or int(length) > MAX_BODY_BYTES:
                self._reply(413 if length.isdigit() else 411)
                return
            body, sender = self.rfile.read(int(length)), parse_qs(url.query).get("client")
            self._reply(_accept(url.path.removeprefix("/api"), body, sender))

        def log_message(self, *_: Any) -> None:
            """The controller polls all the time."""

    def _accept(path: str, body: bytes, sender: list[str] | None) -> int:
        if path == "/data" and sender:
            relay.incoming.put((sender[0], body))
            return 200
        try:
            setup = Setup.model_validate_json(body if path == "/setup" else b"")
        except ValueError:
            return 400
        if started.acquire(blocking=False):
            relay.setup = setup
            threading.Thread(target=app, args=(relay,), daemon=True).start()
        return 200

    return ThreadingHTTPServer(address, Handler)
