"""A site's part in any joint job: it holds the common keys, and adds to sums."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import ClassVar

from silomark.aggregation.base import Attempt, Part, SiteSide, Steps, Turn
from silomark.aggregation.keyring import CommonKey, new_common_key
from silomark.aggregation.plain import PlainSite
from silomark.errors import ProtocolError
from silomark.federation import messages
from silomark.federation.costs import Stopwatch
from silomark.federation.vault import Vault
from silomark.identity import Roster, digest_of
from silomark.study.settings import AggregationSettings
from silomark.wire import Header, Record, expect_end, header_name, next_frame, read_header

_log = logging.getLogger(__name__)
_COMMON: tuple[type[Header], ...] = (
    messages.Open,
    messages.Deal,
    messages.Adopt,
    messages.Close,
    Attempt,
)


class _Parcel(Record):
    keys: tuple[CommonKey, ...]


class Member(ABC):
    requests: ClassVar[tuple[type[Header], ...]]
    """The job's own requests, which go to `answer`."""

    def __init__(
        self, name: str, rows: int, settings: AggregationSettings, roster: Roster, vault: Vault
    ) -> None:
        self.name, self._rows, self._settings = name, rows, settings
        self._roster, self._vault = roster, vault
        self._sides: dict[str, SiteSide] = {}
        self._steps: Steps | None = None
        self.watch = Stopwatch()
        self.is_closed, self.tells_timings = False, True

    @abstractmethod
    def answer(self, request: Header, frames: Iterator[bytes]) -> Iterable[bytes]:
        """Read the rest of the request at once, and give the reply."""

    @abstractmethod
    def parts(self, label: str) -> Sequence[Part]:
        """What this site adds to the sum of that name."""

    def handle(self, request: Iterable[bytes]) -> Iterator[bytes]:
        """Answer one request. Both are streams of frames."""
        frames = iter(request)
        ticket, first = read_header(frames, messages.Ticket), next_frame(frames)
        frames, known = chain([first], frames), _COMMON + self.requests
        # Whatever goes wrong from here ends the attempt, so no step can be answered twice.
        steps, self._steps = self._steps, None
        with self.watch.phase("upload"):
            if steps is None or header_name(first) in [kind.__name__ for kind in known]:
                reply = self._answer(read_header(frames, *known), frames)
            else:
                reply = self._step(steps, frames)
            expect_end(frames)
        yield ticket.frame()
        yield from self.watch.stream("upload", reply)
        yield messages.Spent(seconds=self.watch.collect() if self.tells_timings else {}).frame()

    def _answer(self, request: Header, frames: Iterator[bytes]) -> Iterable[bytes]:
        match request:
            case messages.Open():
                return [self._join(request).frame()]
            case messages.Deal():
                return self._deal(request.to)
            case messages.Adopt():
                self._adopt(request.dealer, frames)
            case messages.Close():
                self.close()
            case Attempt():
                return self._attempt(request)
            case _:
                return self.answer(request, frames)
        return []

    def _current(self) -> str | None:
        keys, roster = self._vault.keys.values(), self._roster.fingerprint
        return next((key.id for key in keys if key.roster == roster), None)

    def _join(self, opening: messages.Open) -> messages.Joined:
        if opening.roster != self._roster.fingerprint:
            raise ProtocolError(
                "The coordinator runs another study or roster than this site accepted. Ask for "
                "the new approval, and compare its fingerprint with the other sites."
            )
        _log.info("Joined the study.")
        return messages.Joined(rows=self._rows, keys=(*self._vault.keys,), current=self._current())

    def _context(self, dealer: str, receiver: str) -> bytes:
        return digest_of("common keys", self._roster.fingerprint, dealer, receiver)

    def _deal(self, receivers: Sequence[str]) -> list[bytes]:
        if self._current() is None:
            self._vault.keep([new_common_key(self._settings.mode, self._roster.fingerprint)])
        parcel = _Parcel(keys=(*self._vault.keys.values(),)).model_dump_json().encode()
        reply, identity = (
            [messages.Dealt(current=self._current() or "").frame()],
            self._vault.identity,
        )
        for receiver in receivers:
            context = self._context(self.name, receiver)
            sealed = self._roster.member(receiver).seal(parcel, context)
            reply += [sealed, identity.sign(digest_of("parcel", context, sealed))]
        return reply

    def _adopt(self, dealer: str, frames: Iterator[bytes]) -> None:
        sealed, context = next_frame(frames), self._context(dealer, self.name)
        self._roster.member(dealer).verify(next_frame(frames), digest_of("parcel", context, sealed))
        try:
            keys = _Parcel.model_validate_json(self._vault.identity.unseal(sealed, context)).keys
        except ValueError:
            keys = ()
        if {key.mode for key in keys} != {self._settings.mode}:
            raise ProtocolError(f"Site '{dealer}' sent keys that do not fit the study.")
        self._vault.keep(keys)

    def close(self) -> None:
        self._vault.forget_keys()
        self._sides, self.is_closed = {}, True

    def side(self, key: str) -> SiteSide:
        if key not in self._sides:
            if key not in self._vault.keys:
                raise ProtocolError("The coordinator named a key that this site does not hold.")
            self._sides[key] = self._vault.keys[key].side()
        return self._sides[key]

    def side_for(self, frames: Iterator[bytes]) -> SiteSide:
        """What opens the sum that comes next."""
        key = read_header(frames, messages.Under).key
        return PlainSite() if key is None else self.side(key)

    def _attempt(self, attempt: Attempt) -> Iterable[bytes]:
        asked, fewest = set(attempt.sites) & set(self._roster.members), self._settings.min_sites
        is_sound = self.name in asked and fewest <= len(asked) == len(attempt.sites)
        if not is_sound or attempt.total_rows < self._rows + len(asked) - 1:
            raise ProtocolError(
                f"The coordinator asked for a sum over fewer than {fewest} sites, which would not "
                "hide this one's part. Nothing was sent."
            )
        side = self.side(attempt.key)
        if self._vault.keys[attempt.key].roster != self._roster.fingerprint:
            raise ProtocolError("The coordinator asked for a key that a former site may hold.")
        turn = Turn(
            attempt,
            self.name,
            self._rows / attempt.total_rows,
            self.parts(attempt.label),
            self._settings.threshold_among(len(asked)),
            self._vault.identity,
            self._roster,
            partial(self._vault.fix, attempt.label),
        )
        steps = side.contribute(turn)
        reply, self._steps = next(steps), steps
        return reply

    def _step(self, steps: Steps, frames: Iterator[bytes]) -> Iterable[bytes]:
        try:
            reply, self._steps = steps.send(frames), steps
        except StopIteration:
            raise ProtocolError("The coordinator asked for more than the protocol has.") from None
        return reply
