"""The coordinator's end of the wire: it asks, checks each reply, and counts time and bytes."""

import logging
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Protocol

from silomark.aggregation.base import Answer
from silomark.errors import ProtocolError
from silomark.federation.costs import Costs, Phase, Stopwatch
from silomark.federation.messages import Refused, Spent, Ticket
from silomark.wire import expect_end, read_header

_log = logging.getLogger(__name__)


class Transport(Protocol):
    def exchange(
        self, sites: Sequence[str], request_for: Callable[[str], Iterable[bytes]]
    ) -> Iterator[tuple[str, Iterator[bytes]]]:
        """Send each site its own request, and yield the replies that come in time, in any order.

        No frame is empty. A reply can be read only until the next one is asked for.
        """

    def reachable(self, sites: Sequence[str], *, patient: bool) -> list[str]:
        """Those that can be asked now. If `patient`, wait for all of them up to the deadline."""


class Link:
    def __init__(self, transport: Transport, costs: Costs, watch: Stopwatch) -> None:
        self.transport, self._costs, self._watch = transport, costs, watch
        self.present: dict[str, int] = {}
        """The training rows of each site that has not failed since it last joined."""
        self.faults: dict[str, str] = {}
        """Why each absent site last failed."""
        self.sent: dict[str, int] = {}
        """The bytes that each site has sent."""

    def ask(
        self,
        sites: Iterable[str],
        request_for: Callable[[str], Iterable[bytes]],
        read: Callable[[str, Iterator[bytes]], Answer],
        phase: Phase = "set up",
    ) -> dict[str, Answer]:
        """A site that gives no good answer is absent from then on, until it joins again."""
        ticket, cost = Ticket(id=secrets.token_hex(16)), self._costs.of(phase)
        faults = dict.fromkeys(sites, "It did not answer in time.")
        asked, unread, answers = list(faults), set(faults), {}

        def sent(site: str) -> Iterator[bytes]:
            for frame in chain([ticket.frame()], request_for(site)):
                cost.bytes_down += len(frame)
                yield frame

        def received(site: str, frames: Iterator[bytes]) -> Iterator[bytes]:
            for frame in self._watch.stream(None, frames):
                cost.bytes_up += len(frame)
                self.sent[site] = self.sent.get(site, 0) + len(frame)
                yield frame

        with self._watch.phase(None):
            for site, frames in self.transport.exchange(asked, sent):
                try:
                    if site in unread and _is_for(ticket, reply := received(site, frames)):
                        unread.remove(site)
                        with self._watch.phase("aggregate"):
                            answer = read(site, reply)
                        self._costs.book(read_header(reply, Spent).seconds)
                        expect_end(reply)
                        answers[site] = answer
                except ProtocolError as error:
                    faults[site] = str(error)
        for site in (site for site in asked if site not in answers):
            if self.present.pop(site, None) or self.faults.get(site) != faults[site]:
                _log.warning("Site '%s' is left out for now. %s", site, faults[site])
            self.faults[site] = faults[site]
        return {site: answers[site] for site in asked if site in answers}


def _is_for(ticket: Ticket, reply: Iterator[bytes]) -> bool:
    first = read_header(reply, Ticket, Refused)
    if isinstance(first, Refused):
        raise ProtocolError("It refused, and its own log says why.")
    return first == ticket


def no_answer(site: str, reply: Iterator[bytes]) -> None:
    """Reads a reply that only acknowledges."""
