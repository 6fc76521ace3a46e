"""All of silomark that runs inside FLARE: two components that pass frames on.

The controller pushes a request in pieces, and then pulls the reply in pieces. Each piece has a
time limit, so a lost site shows long before the round's deadline.
"""

import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from multiprocessing.connection import Client
from typing import Any

from nvflare.apis.controller_spec import Task, TaskCompletionStatus
from nvflare.apis.event_type import EventType
from nvflare.apis.executor import Executor
from nvflare.apis.fl_constant import ReturnCode
from nvflare.apis.impl.controller import Controller
from nvflare.apis.shareable import Shareable, make_reply

from silomark.engines.flare.kits import GREETING
from silomark.engines.flare.processes import LIMIT_VARIABLE, PIPE_VARIABLE
from silomark.engines.pipes import receive_frames, send_frames

_TOPIC = "silomark"
_PIECE_BYTES = 4 << 20
_PIECE_SECONDS = 30.0
_GREETING_SECONDS = 60
_POLL_SECONDS = 2.0


def _take_piece(frames: deque[bytes]) -> Shareable:
    piece, size = [], 0
    while frames and size < _PIECE_BYTES:
        piece.append(frames.popleft())
        size += len(piece[-1])
    return Shareable({"frames": piece, "last": not frames})


class _Inbox:
    """Gathers pieces, and refuses a message that is larger than any the study has."""

    def __init__(self) -> None:
        self.frames: list[bytes] = []
        self._room = int(os.environ[LIMIT_VARIABLE])

    def take(self, piece: Shareable) -> bool:
        """Returns whether the message is whole."""
        frames = piece.get("frames", [])
        if not isinstance(frames, list) or not all(isinstance(f, bytes) and f for f in frames):
            raise ConnectionError("A message is malformed.")
        self._room -= sum(len(frame) + 64 for frame in frames)
        if self._room < 0:
            raise ConnectionError("A message is too large.")
        self.frames += frames
        return piece.get("last") is True


class RelayController(Controller):  # type: ignore[misc]
    def __init__(self, site: str) -> None:
        super().__init__()
        self._site = site

    def control_flow(self, abort_signal: Any, fl_ctx: Any) -> None:
        greeting = Task(GREETING, Shareable(), timeout=_GREETING_SECONDS)
        self.broadcast_and_wait(greeting, fl_ctx, [self._site], abort_signal=abort_signal)
        if greeting.completion_status != TaskCompletionStatus.OK:
            return
        with suppress(EOFError, OSError):
            # An empty message comes back once the site's own process is free.
            self._ask(deque(), fl_ctx, lambda: abort_signal.triggered)
            with Client(os.environ[PIPE_VARIABLE]) as pipe:
                pipe.send_bytes(self._site.encode())
                while not abort_signal.triggered:
                    if pipe.poll(_POLL_SECONDS):
                        # The coordinator closes the pipe when it stops waiting.
                        send_frames(pipe, self._ask(deque(receive_frames(pipe)), fl_ctx, pipe.poll))
                    else:
                        self._call(Shareable(), fl_ctx)

    def _ask(
        self, request: deque[bytes], fl_ctx: Any, is_unwanted: Callable[[], bool]
    ) -> list[bytes]:
        reply, piece = _Inbox(), _take_piece(request)
        while not reply.take(self._call(piece, fl_ctx)):
            if is_unwanted():
                raise EOFError
            piece = _take_piece(request) if request else Shareable()
        return reply.frames

    def _call(self, piece: Shareable, fl_ctx: Any) -> Shareable:
        engine = fl_ctx.get_engine()
        replies = engine.send_aux_request([self._site], _TOPIC, piece, _PIECE_SECONDS, fl_ctx)
        reply = (replies or {}).get(self._site)
        if not isinstance(reply, Shareable) or reply.get_return_code() != ReturnCode.OK:
            raise ConnectionError("The site is gone.")
        return reply

    def start_controller(self, fl_ctx: Any) -> None:
        """FLARE requires this. There is nothing to set up."""

    def stop_controller(self, fl_ctx: Any) -> None:
        """FLARE requires this. There is nothing to tear down."""


class RelayExecutor(Executor):  # type: ignore[misc]
    """Takes no arguments, since they would come from the server."""

    def __init__(self) -> None:
        super().__init__()
        self._request, self._thread = _Inbox(), ThreadPoolExecutor(1)
        self._reply: Future[deque[bytes]] | None = None

    def handle_event(self, event_type: str, fl_ctx: Any) -> None:
        if event_type == EventType.START_RUN:
            fl_ctx.get_engine().register_aux_message_handler(_TOPIC, self._answer)

    def _answer(self, topic: str, request: Shareable, fl_ctx: Any) -> Shareable:
        try:
            if self._request.take(request):
                self._reply = self._thread.submit(_ask_the_site, self._request.frames)
                self._request = _Inbox()
            if self._reply is None or not wait([self._reply], _POLL_SECONDS).done:
                return Shareable()
            piece = _take_piece(self._reply.result())
        except (EOFError, OSError):
            return make_reply(ReturnCode.EXECUTION_EXCEPTION)
        if piece["last"]:
            self._reply = None
        return piece

    def execute(self, task_name: str, shareable: Any, fl_ctx: Any, abort_signal: Any) -> Shareable:
        """The job's one task, which tells the controller that this end is up."""
        return make_reply(ReturnCode.OK)


def _ask_the_site(request: list[bytes]) -> deque[bytes]:
    with Client(os.environ[PIPE_VARIABLE]) as pipe:
        send_frames(pipe, request)
        return deque(receive_frames(pipe))
