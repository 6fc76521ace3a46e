"""The coordinator: it draws sites, sums their sealed updates and marks the sum, reading none."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from silomark.aggregation.base import Sum, next_chunk
from silomark.aggregation.modes import coordinator_side
from silomark.aggregation.plain import PlainSite
from silomark.errors import ProtocolError
from silomark.federation import messages
from silomark.federation.checkpoint import Progress, RoundRecord, load_checkpoint, save_checkpoint
from silomark.federation.costs import Phase, Stopwatch
from silomark.federation.messages import Header, expect_end, read_header
from silomark.federation.plan import Plan, Transport
from silomark.models.weights import Weights
from silomark.watermark.additive import predicted_score
from silomark.watermark.key import OwnerKey, Recipient
from silomark.watermark.study_marks import StudyMarks


def copies(model: Sum, marks: StudyMarks | None, after: int) -> Callable[[str], Iterable[bytes]]:
    """What gives each site its copy of the model after a round. Equal copies are made once."""
    if marks is not None and marks.fingerprints is not None:
        return lambda site: model.export(marks.fingerprint(site, after))
    chunks = list(model.export())
    return lambda _: chunks


class Coordinator:
    def __init__(
        self,
        plan: Plan,
        start: Weights,
        key: OwnerKey | None,
        *,
        checkpoint: Path | None = None,
        keep_key: Callable[[OwnerKey], None] = lambda _: None,
    ) -> None:
        """Carries on from `checkpoint` if that file exists. Without a key, nothing is marked.

        `keep_key` gets the key once it knows its recipients, before any copy is sent.
        """
        self._plan, self._study = plan, plan.study
        self._checkpoint, self._keep_key = checkpoint, keep_key
        self._side = coordinator_side(self._study.aggregation.mode)
        self._watch = Stopwatch()
        self._marks = StudyMarks(self._study, key, start) if key else None
        self._start = self._marks.start if self._marks else start
        self._model: Sum | None = None
        self.progress = Progress()
        if checkpoint is not None and checkpoint.exists():
            self.progress, exported = load_checkpoint(checkpoint)
            self._model = self._side.restore(plan.layout, iter(exported))

    def run(
        self, transport: Transport, on_round: Callable[[Progress], None] = lambda _: None
    ) -> Progress:
        self._transport = transport
        self._open()
        if self._marks and self._marks.fingerprints:
            self._keep_key(self._marks.key.remembering(self.recipients()))
        on_round(self.progress)
        while self.progress.rounds_done < self._study.training.rounds:
            self._round(self.progress.rounds_done + 1)
            on_round(self.progress)
        self._test(list(self._study.sites), messages.Finish(), updates=None)
        self._book(self._watch.collect())
        return self.progress

    def _open(self) -> None:
        sites, statistics = list(self._study.sites), self._plan.statistics
        marks, bits = self._marks, self._study.watermark.projection.bits
        rotations = tuple(self._side.rotations(bits)) if marks and marks.projection else ()

        def request_for(site: str) -> list[bytes]:
            opening = messages.Open(
                study=self._study.digest(),
                commitment=marks.key.commitment_text() if marks else None,
                pilot=marks.additive.pilot if marks and marks.additive else None,
                rotations=rotations if site == sites[0] else (),
            )
            return [opening.frame()]

        total = self._side.new_sum(statistics.layout) if statistics else None
        for site, reply in self._exchange(sites, request_for, "set up", "set up"):
            self.progress.rows[site] = read_header(reply, messages.Joined).rows
            if rotations and site == sites[0]:
                self._side.accept_evaluation_keys(next_chunk(reply))
            if total is not None:
                total.include(reply)
        pooled = [messages.Statistics().frame(), *(total.export() if total else ())]
        for _, reply in self._exchange(sites, lambda _: pooled, "set up", "set up"):
            self._book(read_header(reply, messages.Spent).seconds)

    def _draw(self, round_number: int) -> list[str]:
        sites = list(self._study.sites)
        order = np.random.default_rng([self._study.seed, round_number]).permutation(len(sites))
        return [sites[index] for index in sorted(order[: self._study.sites_per_round])]

    def recipients(self) -> list[Recipient]:
        """A site gets a round's model if it is drawn for the next round, and the final one."""
        later = [set(self._draw(n)) for n in range(2, self._study.training.rounds + 1)]
        return [
            Recipient(
                name=site,
                copies="".join("01"[site in drawn] for drawn in later) + "1",
                rows=self.progress.rows[site],
            )
            for site in self._study.sites
        ]

    def _round(self, number: int) -> None:
        """FedAvg (McMahan et al. 2017). Each site weighs its own update before sealing it."""
        rows = {site: self.progress.rows[site] for site in self._draw(number)}
        updates = self._side.new_sum(self._plan.layout)
        request = messages.Train(round=number, sites=tuple(rows), total_rows=sum(rows.values()))
        predicted = self._test(list(rows), request, updates).predicted_score
        self._model, self.progress.rounds_done = updates, number
        if self._marks:
            with self._watch.phase("mark"):
                self.progress.boost = self._marks.remark(
                    updates, number, rows, boost=self.progress.boost, predicted=predicted
                )
        self._book(self._watch.collect())
        if self._checkpoint is not None:
            with self._watch.phase("save"):
                save_checkpoint(self._checkpoint, self.progress, updates.export())

    def _downloads(self) -> Callable[[str], Iterable[bytes]]:
        if self._model is None:
            # The coordinator made the start, so there is nobody to hide it from.
            return lambda _: PlainSite().seal(self._start, self._plan.layout)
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

    def _test(self, sites: Sequence[str], request: Header, updates: Sum | None) -> RoundRecord:
        """Hand out the model, pool what sites measure on it, and sum their updates if any."""
        final, download = updates is None, self._downloads()
        counts, pilots = self._side.new_sum(self._plan.test_counts(final=final).layout), []

        def request_for(site: str) -> Iterable[bytes]:
            return chain([request.frame()], download(site))

        up: Phase = "test" if final else "upload"
        for site, reply in self._exchange(sites, request_for, "download", up):
            tested = read_header(reply, messages.Tested)
            if tested.round != self.progress.rounds_done:
                raise ProtocolError(f"Site '{site}' answered for another round. Resume the study.")
            pilots += [] if tested.pilot is None else [tested.pilot]
            with self._watch.phase("aggregate"):
                counts.include(reply)
                if updates is not None:
                    updates.include(reply)
            self._book(read_header(reply, messages.Spent).seconds)
        reveal = [messages.Reveal(final=final).frame(), *counts.export()]
        for _, reply in self._exchange(sites[:1], lambda _: reveal, "test", "test"):
            metrics = read_header(reply, messages.Pooled).metrics
        record = RoundRecord(
            round=self.progress.rounds_done,
            sites=len(sites),
            metrics=metrics,
            predicted_score=predicted_score(pilots),
        )
        self.progress.history.append(record)
        return record

    def _exchange(
        self,
        sites: Sequence[str],
        request_for: Callable[[str], Iterable[bytes]],
        down: Phase,
        up: Phase,
    ) -> Iterator[tuple[str, Iterator[bytes]]]:
        """Exchange with `sites`, counting the bytes each way under the given phases."""

        def sent(site: str) -> Iterator[bytes]:
            for frame in request_for(site):
                self.progress.cost(down).bytes_down += len(frame)
                yield frame

        def received(frames: Iterator[bytes]) -> Iterator[bytes]:
            for frame in self._watch.stream(None, frames):
                self.progress.cost(up).bytes_up += len(frame)
                yield frame

        for site, frames in self._transport.exchange(sites, sent):
            reply = received(frames)
            yield site, reply
            expect_end(reply)

    def _book(self, seconds: dict[Phase, float]) -> None:
        for phase, spent in seconds.items():
            self.progress.cost(phase).seconds += spent
