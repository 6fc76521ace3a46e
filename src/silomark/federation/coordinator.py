"""The coordinator: it draws sites, sums their sealed updates and marks the sum, reading none."""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

from silomark.aggregation.ckks.summing import CkksCoordinator
from silomark.aggregation.plain import PlainSite
from silomark.errors import QuorumError
from silomark.federation import messages
from silomark.federation.checkpoint import Progress, RoundRecord, load_checkpoint, save_checkpoint
from silomark.federation.convener import Abandoned, Convener, Held
from silomark.federation.costs import Stopwatch
from silomark.federation.link import Link, Transport, no_answer
from silomark.federation.plan import Plan
from silomark.federation.recipients import Recipients
from silomark.models.layout import Layout
from silomark.models.weights import Weights
from silomark.training.metrics import Metrics
from silomark.watermark.additive import predicted_score
from silomark.watermark.key import OwnerKey
from silomark.watermark.study_marks import StudyMarks
from silomark.wire import Header, next_frame, read_header

_log = logging.getLogger(__name__)


def copies(model: Held, marks: StudyMarks | None, after: int) -> Callable[[str], Iterable[bytes]]:
    """What gives each site its copy of the model after a round. Equal copies are made once."""
    if marks is not None and marks.fingerprints is not None:
        return lambda site: model.export(marks.fingerprint(site, after))
    chunks = list(model.export())
    return lambda _: chunks


def clear_start(start: Weights, layout: Layout) -> Iterable[bytes]:
    """The coordinator made the start, so there is nobody to hide it from."""
    return chain([messages.Under(key=None).frame()], PlainSite().seal(start, layout))


def _give_up(error: QuorumError) -> None:
    raise error


@dataclass(frozen=True)
class Duties:
    """What the coordinator's host does for it."""

    checkpoint: Path | None = None
    """The run carries on from this file if it exists."""
    fixed: Path | None = None
    """Holds the sites in the latest sum, from before anybody can see that sum."""
    keep_key: Callable[[OwnerKey], None] = lambda _: None
    """Gets the key whenever its recipients change, before their copies are sent."""
    quorum: int = 1
    wait: Callable[[QuorumError], None] = _give_up
    """Called when too few sites are present. If it returns, the step is tried again."""


class Coordinator:
    def __init__(
        self,
        plan: Plan,
        start: Weights,
        key: OwnerKey | None,
        transport: Transport,
        duties: Duties | None = None,
    ) -> None:
        """Without a key, nothing is marked."""
        self._plan, self._study, self._duties = plan, plan.study, duties or Duties()
        self._marks = StudyMarks(self._study, key, start) if key else None
        self._start = self._marks.start if self._marks else start
        saved, self._watch = self._duties.checkpoint, Stopwatch()
        self.progress, frames = (
            load_checkpoint(saved) if saved and saved.exists() else (Progress(), [])
        )
        self._link = Link(transport, self.progress.costs, self._watch)
        self._link.sent = self.progress.sent
        self._convener = Convener(
            self._study.summing,
            plan.roster,
            self._link,
            quorum=self._duties.quorum,
            fixed=self._duties.fixed,
        )
        restore = partial(Held.restore, self._convener.side, frames=iter(frames))
        self._statistics = restore(plan.statistics.layout) if frames and plan.statistics else None
        self._model = restore(plan.layout) if self.progress.last_sum else None
        self._recipients = Recipients(key, self._study, self.draw, self._duties.keep_key)
        self._briefed: set[str] = set()
        self._delivered: set[str] = set()
        self._rotating_under = ""

    def run(self, on_round: Callable[[Progress], None] = lambda _: None) -> Progress:
        self._persist(lambda: None, patient=True)
        on_round(self.progress)
        while self.progress.rounds_done < self._study.training.rounds:
            self._persist(self._round)
            on_round(self.progress)
        if self._model is None:
            raise QuorumError("Sites dropped out of every round. Start the study again.")
        self._persist(self._finish, patient=True)
        self.progress.costs.book(self._watch.collect())
        return self.progress

    @property
    def present(self) -> list[str]:
        return list(self._link.present)

    def deliver(self) -> None:
        """Wait until the sites that missed the end have their copies too."""
        while late := [site for site in self._study.sites if site not in self._delivered]:
            self._duties.wait(QuorumError(f"{', '.join(late)} must still collect the final model."))
            self._persist(lambda: self._hand_out_final(set(self._link.present) - self._delivered))

    def close(self) -> None:
        self._link.ask([*self._link.present], lambda _: [messages.Close().frame()], no_answer)

    def _persist(self, step: Callable[[], object], *, patient: bool = False) -> None:
        while True:
            try:
                self._welcome(patient=patient)
                step()
                return
            except QuorumError as error:
                self._duties.wait(error)
                patient = False

    def _welcome(self, *, patient: bool) -> None:
        """Bring every site that can be reached up to date."""
        link, marks, pooled = self._link, self._marks, self._plan.statistics
        self._briefed &= set(link.present)
        needed = [held.key for held in (self._statistics, self._model) if held]
        self._convener.admit(needed, patient=patient)
        self.progress.rows |= link.present
        if marks and marks.projection and self._rotating_under != self._convener.key:
            self._fetch_rotation_keys()
        if pooled and self._statistics is None:
            sites = [*link.present]
            (self._statistics,) = self._convener.sum(
                messages.STATISTICS, sites, [pooled.layout], "set up"
            )[1]
            self._save()
        if new := [site for site in link.present if site not in self._briefed]:
            brief = messages.Brief(
                commitment=marks.key.commitment_text() if marks else None,
                pilot=marks.additive.pilot if marks and marks.additive else None,
                triggers=marks.key.trigger_seed() if marks and marks.key.kit else None,
            )
            frames = [brief.frame(), *(self._statistics.export() if self._statistics else ())]
            self._briefed |= set(link.ask(new, lambda _: frames, no_answer))

    def _fetch_rotation_keys(self) -> None:
        side, key = self._convener.side, self._convener.key
        if not isinstance(side, CkksCoordinator):
            return
        steps = tuple(side.rotations(self._study.watermark.projection.bits))
        request = messages.Rotate(key=key, steps=steps).frame()
        while not self._link.ask(
            [*self._link.present][:1],
            lambda _: [request],
            lambda _, reply: side.accept_evaluation_keys(next_frame(reply)),
        ):
            self._convener.require(self._link.present)
        self._rotating_under = key

    def draw(self, round_number: int, among: Collection[str]) -> list[str]:
        sites = list(self._study.sites)
        order = np.random.default_rng([self._study.seed, round_number]).permutation(len(sites))
        wanted = max(self._study.sites_per_round, self._duties.quorum)
        drawn = [index for index in order if sites[index] in among][:wanted]
        return [sites[index] for index in sorted(drawn)]

    def _round(self) -> None:
        """FedAvg (McMahan et al. 2017). Each site weighs its own update before sealing it."""
        progress, number = self.progress, self.progress.rounds_done + 1
        label = messages.round_label(number)
        layouts = [self._plan.test_counts(final=False).layout, self._plan.layout]
        try:
            drawn = self._convener.fixed_sites(label) or self.draw(number, self._link.present)
            self._convener.require(drawn)
            readings = self._hand_out(drawn, messages.Train(round=number))
            with self._watch.phase("aggregate"):
                rows, (counts, model) = self._convener.sum(label, readings, layouts, "upload")
        except Abandoned as error:
            _log.warning("Round %d is skipped. %s", number, error)
            progress.skipped.append(number)
        else:
            predicted = self._record(readings, rows, counts, final=False)
            if self._marks:
                with self._watch.phase("mark"):
                    progress.boost = self._marks.remark(
                        model.total,
                        number,
                        rows,
                        last_marked=progress.last_sum,
                        boost=progress.boost,
                        predicted=predicted,
                    )
            self._model, progress.last_sum = model, number
            progress.uploads |= {site: progress.uploads.get(site, 0) + 1 for site in rows}
            progress.short += [number] * (len(rows) < self._study.sites_per_round)
            _log.info("Round %d of %d: %d sites.", number, self._study.training.rounds, len(rows))
        progress.rounds_done = number
        self._save()

    def _finish(self) -> None:
        readings = self._hand_out_final(self._link.present)
        layouts = [self._plan.test_counts(final=True).layout]
        try:
            rows, (counts,) = self._convener.sum(messages.FINAL, readings, layouts, "test")
        except Abandoned as error:
            _log.warning("The final model goes without pooled metrics. %s", error)
            self._record(readings, {}, None, final=True)
        else:
            self._record(readings, rows, counts, final=True)

    def _hand_out_final(self, sites: Collection[str]) -> dict[str, float | None]:
        readings = self._hand_out(list(sites), messages.Finish())
        self._delivered |= set(readings)
        return readings

    def _hand_out(self, sites: Collection[str], request: Header) -> dict[str, float | None]:
        """Send each site its copy of the model, and return the pilot readings."""
        if self._model is not None:
            self._recipients.note(sites, self.progress.rounds_done, self.progress.rows)
        download = self._downloads()
        return self._link.ask(
            sites,
            lambda site: chain([request.frame()], download(site)),
            lambda _, reply: read_header(reply, messages.Tested).pilot,
            "download",
        )

    def _downloads(self) -> Callable[[str], Iterable[bytes]]:
        if self._model is None:
            return lambda _: clear_start(self._start, self._plan.layout)
        with self._watch.phase("copy"):
            copy_for = copies(self._model, self._marks, self.progress.rounds_done)

        def download(site: str) -> Iterator[bytes]:
            with self._watch.phase("copy"):
                chunks = copy_for(site)
            self.progress.download_bytes = 0
            for chunk in self._watch.stream("copy", chunks):
                self.progress.download_bytes += len(chunk)
                yield chunk

        return download

    def _record(
        self,
        readings: dict[str, float | None],
        rows: dict[str, int],
        counts: Held | None,
        *,
        final: bool,
    ) -> float | None:
        """Note what sites measured on the model. Returns the score that the pilot predicts."""
        pooled: dict[str, Metrics] = {}
        reveal = [messages.Reveal(final=final).frame(), *(counts.export() if counts else ())]
        for site in (site for site in rows if site in self._link.present and not pooled):
            pooled = self._link.ask(
                [site],
                lambda _: reveal,
                lambda _, reply: read_header(reply, messages.Pooled).metrics,
                "test",
            )
        record = RoundRecord(
            round=self.progress.rounds_done,
            sites=len(rows),
            metrics=next(iter(pooled.values()), Metrics()),
            predicted_score=predicted_score([r for r in readings.values() if r is not None]),
        )
        self.progress.history.append(record)
        return record.predicted_score

    def _save(self) -> None:
        self.progress.costs.book(self._watch.collect())
        if self._duties.checkpoint is not None:
            with self._watch.phase("save"):
                held = (one.export() for one in (self._statistics, self._model) if one)
                save_checkpoint(self._duties.checkpoint, self.progress, chain.from_iterable(held))
