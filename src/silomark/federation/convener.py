"""The coordinator's part in any joint job: it admits sites, and makes sums over those present."""

import logging
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Literal

from silomark.aggregation.base import Attempt, CoordinatorSide, Gathering, Spoilt, Sum
from silomark.aggregation.modes import coordinator_side
from silomark.errors import QuorumError
from silomark.federation import messages
from silomark.federation.costs import Phase
from silomark.federation.link import Link, no_answer
from silomark.files import write_atomic
from silomark.identity import Roster
from silomark.models.layout import Layout
from silomark.models.weights import Weights
from silomark.study.settings import AggregationSettings
from silomark.wire import Record, next_frame, read_header

_log = logging.getLogger(__name__)


class Abandoned(QuorumError):
    """A sum's sites were fixed, and it cannot be finished with them."""


@dataclass(frozen=True, repr=False)
class Held:
    """A sum, and the id of the common key that opens it."""

    key: str
    total: Sum

    def export(self, offsets: Weights | None = None) -> Iterator[bytes]:
        return chain([messages.Under(key=self.key).frame()], self.total.export(offsets))

    @classmethod
    def restore(cls, side: CoordinatorSide, layout: Layout, frames: Iterator[bytes]) -> "Held":
        return cls(read_header(frames, messages.Under).key or "", side.restore(layout, frames))


class _Fixed(Record):
    """The sites in the latest sum that anybody could have seen."""

    version: Literal[1] = 1
    label: str
    sites: tuple[str, ...]


class Convener:
    def __init__(
        self,
        settings: AggregationSettings,
        roster: Roster,
        link: Link,
        *,
        quorum: int = 1,
        fixed: Path | None = None,
    ) -> None:
        self._settings, self._roster, self._link = settings, roster, link
        self._quorum, self._fixed_path = max(quorum, settings.min_sites), fixed
        self._fixed = _Fixed.read(fixed, "a round's sites") if fixed and fixed.exists() else None
        self._joined: dict[str, messages.Joined] = {}
        self.side = coordinator_side(settings.mode)
        self.key = ""
        """The id of the common key that new sums are made under."""

    def admit(self, needed: Collection[str] = (), *, patient: bool = False) -> None:
        """Invite the absent, and see that all hold the current key and the `needed` ones."""
        link, opening = self._link, messages.Open(roster=self._roster.fingerprint).frame()
        absent = [site for site in self._roster.members if site not in link.present]
        came = link.ask(
            link.transport.reachable(absent, patient=patient),
            lambda _: [opening],
            lambda _, reply: read_header(reply, messages.Joined),
        )
        self._joined |= came
        link.present |= {site: joined.rows for site, joined in came.items()}
        for site in came:
            _log.info("Site '%s' has joined.", site)
        self.require(link.present)
        self._spread_keys({*needed, self.key} - {""})

    def require(self, sites: Collection[str]) -> None:
        if len(sites) < self._quorum:
            absent = [site for site in self._roster.members if site not in self._link.present]
            why = (f"'{s}': {self._link.faults.get(s, 'It is not connected.')}" for s in absent[:5])
            raise QuorumError(
                f"Only {len(sites)} site(s) can take part, and a sum needs {self._quorum}. "
                + " ".join(why)
            )

    def _spread_keys(self, needed: set[str]) -> None:
        """One site seals its keys to each of the others. They pass through here unopened."""
        link, joined = self._link, self._joined
        able = [site for site in link.present if needed <= set(joined[site].keys)]
        if not able:
            raise QuorumError(
                "No site that is present holds the key to the saved sums. Start one that took "
                "part before, or restore its site.key."
            )
        dealer = max(able, key=lambda site: joined[site].current is not None)
        key = self.key or joined[dealer].current
        lacking = [s for s in link.present if s != dealer and {key, *needed} - set(joined[s].keys)]
        if key is not None and not lacking:
            self.key = key
            return

        def read(_: str, reply: Iterator[bytes]) -> tuple[str, dict[str, list[bytes]]]:
            current = read_header(reply, messages.Dealt).current
            return current, {site: [next_frame(reply), next_frame(reply)] for site in lacking}

        request = messages.Deal(to=tuple(lacking)).frame()
        if not (dealt := link.ask([dealer], lambda _: [request], read)):
            self._spread_keys(needed)  # The dealer is absent now, so another is chosen.
            return
        current, parcels = dealt[dealer]
        self.key, adopt = key or current, messages.Adopt(dealer=dealer).frame()
        for site in (dealer, *link.ask(lacking, lambda site: [adopt, *parcels[site]], no_answer)):
            joined[site] = joined[site].model_copy(update={"keys": (*needed, self.key)})

    def fixed_sites(self, label: str) -> tuple[str, ...] | None:
        """The only sites that this sum may still be made over, if that is settled."""
        if self._fixed is None or self._fixed.label != label:
            return None
        if missing := [site for site in self._fixed.sites if site not in self._link.present]:
            raise Abandoned(
                f"The sum '{label}' cannot be finished without {', '.join(missing)}: one over "
                "other sites would expose them."
            )
        return self._fixed.sites

    def _fix(self, label: str, sites: Sequence[str]) -> None:
        settled = self._fixed.sites if self._fixed and self._fixed.label == label else sites
        if len(sites) < self._quorum or set(settled) != set(sites):
            raise Spoilt
        fixed = _Fixed(label=label, sites=tuple(sites))
        if self._fixed_path is not None:
            write_atomic(self._fixed_path, fixed.model_dump_json().encode())
        self._fixed = fixed

    def sum(
        self, label: str, sites: Collection[str], layouts: Sequence[Layout], phase: Phase
    ) -> tuple[dict[str, int], list[Held]]:
        """Sum what the sites hold ready. Returns the rows of those in the sum, and the sums."""
        present = self._link.present
        while True:
            rows = {s: present[s] for s in self.fixed_sites(label) or sites if s in present}
            self.require(rows)
            gathering = Gathering(
                Attempt(label=label, key=self.key, sites=(*rows,), total_rows=sum(rows.values())),
                rows,
                layouts,
                self._settings.threshold_among(len(rows)),
                self._roster,
                partial(self._link.ask, phase=phase),
                partial(self._fix, label),
            )
            try:
                sums = self.side.gather(gathering)
            except Spoilt:
                if rows.keys() <= present.keys():
                    raise Abandoned(f"A site sent a wrong share for the sum '{label}'.") from None
                continue
            included = self._fixed.sites if self._fixed else ()
            return {site: rows[site] for site in included}, [Held(self.key, one) for one in sums]
