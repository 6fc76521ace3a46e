"""Runs one program at every site, which sees its own data and sums over all sites.

The program is a generator: it yields its site's numbers, and is sent their sum over the sites.
The coordinator learns how many sums there are, and how long each is.
"""

import math
from collections.abc import Generator, Iterable, Iterator, Sequence
from itertools import count
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field

from silomark.aggregation.base import Part
from silomark.aggregation.exact import Integers
from silomark.errors import ProtocolError, QuorumError, RangeError
from silomark.federation.convener import Convener
from silomark.federation.link import Link
from silomark.federation.member import Member
from silomark.federation.vault import Vault
from silomark.identity import Roster
from silomark.models.weights import Array
from silomark.study.settings import AggregationSettings
from silomark.wire import Header, read_header

Result = TypeVar("Result")
Program = Generator[ArrayLike, Array, Result]

MAX_VALUES = 10_000_000
_FRACTION_BITS = 128
_BITS = 287
_LARGEST = 1e40


class Proceed(Header):
    """Followed by the last sum, if there was one. The site answers `Next`."""


class Next(Header):
    values: int = Field(ge=0, le=MAX_VALUES)
    """The length of the next sum. 0 when the program has ended."""


class JointSite(Member, Generic[Result]):
    requests = (Proceed,)
    result: Result

    def __init__(
        self,
        name: str,
        program: Program[Result],
        settings: AggregationSettings,
        roster: Roster,
        vault: Vault,
    ) -> None:
        super().__init__(name, 1, settings, roster, vault)
        self._program, self._sums = program, 0
        self._own: Array | None = None

    def answer(self, request: Header, frames: Iterator[bytes]) -> Iterable[bytes]:
        pooled: Any = None
        if self._own is not None:
            totals = Integers(self._own.size, _BITS).open(self.side_for(frames), frames)
            pooled = np.reshape([total / 2**_FRACTION_BITS for total in totals], self._own.shape)
        try:
            self._own = np.asarray(self._program.send(pooled), np.float64)
        except StopIteration as end:
            self._own, self.result = None, end.value
            return [Next(values=0).frame()]
        if not 0 < self._own.size <= MAX_VALUES or not np.abs(self._own).max() <= _LARGEST:
            raise RangeError(
                f"Site '{self.name}': a sum takes 1 to {MAX_VALUES:,} numbers within "
                f"±{_LARGEST:g}, and no NaN. Nothing was sent."
            )
        self._sums += 1
        return [Next(values=self._own.size).frame()]

    def parts(self, label: str) -> Sequence[Part]:
        if self._own is None or label != f"sum {self._sums}":
            raise ProtocolError("The coordinator asked for a sum that this site has no part in.")
        fixed = [round(math.ldexp(value, _FRACTION_BITS)) for value in self._own.ravel().tolist()]
        return [Integers(len(fixed), _BITS).part(fixed)]


def convene(settings: AggregationSettings, roster: Roster, link: Link) -> None:
    """Make the sums that the sites' program asks for, each over all of them."""
    sites = list(roster.members)
    convener, request = Convener(settings, roster, link, quorum=len(sites)), [Proceed().frame()]
    convener.admit(patient=True)

    def lengths(request: list[bytes]) -> dict[str, int]:
        return link.ask(sites, lambda _: request, lambda _, reply: read_header(reply, Next).values)

    for number in count(1):
        wanted = lengths(request)
        convener.require(wanted)
        length, *others = set(wanted.values())
        if others:
            raise QuorumError("The sites' numbers differ in length. Give each the same shape.")
        if not length:
            return
        layouts = [Integers(length, _BITS).layout]
        (total,) = convener.sum(f"sum {number}", sites, layouts, "upload")[1]
        request = [Proceed().frame(), *total.export()]
