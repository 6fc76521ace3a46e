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
from silomark.watermark.additive import AdditiveMarker, predicted_score
from silomark.watermark.key import OwnerKey
from silomark.watermark.projection import ProjectionMarker


class Coordinator:
    def __init__(
        self, plan: Plan, start: Weights, key: OwnerKey | None, checkpoint: Path | None = None
    ) -> None:
        """Carries on from `checkpoint` if that file exists. Without a key, nothing is marked."""
        self._plan, self._study, self._key, self._checkpoint = plan, plan.study, key, checkpoint
        self._side = coordinator_side(self._study.aggregation.mode)
        self._watch = Stopwatch()
        self._additive = self._projection = None
        mark = self._study.watermark
        if key is not None and key.method == "additive":
            rounds = self._study.training.rounds
            self._additive = AdditiveMarker(key, start, rounds=rounds, strength=mark.strength)
        elif key is not None:
            self._projection = ProjectionMarker(key, mark.projection, strength=mark.strength)
            start = self._projection.pre_embed(start)
        if checkpoint is not None and checkpoint.exists():
            self.progress, self._model = load_checkpoint(checkpoint)
        else:
            # The coordinator made the start, so there is nobody to hide it from.
            self.progress, self._model = Progress(), list(PlainSite().seal(start, plan.layout))

    def run(
        self, transport: Transport, on_round: Callable[[Progress], None] = lambda _: None
    ) -> Progress:
        self._transport = transport
        self._open()
        on_round(self.progress)
        while self.progress.rounds_done < self._study.training.rounds:
            self._round(self.progress.rounds_done + 1)
            on_round(self.progress)
        self._test(list(self._study.sites), messages.Finish(), updates=None)
        self._book(self._watch.collect())
        return self.progress

    def _open(self) -> None:
        sites, statistics = list(self._study.sites), self._plan.statistics
        bits = self._study.watermark.projection.bits
        rotations = tuple(self._side.rotations(bits)) if self._projection else ()

        def request_for(site: str) -> list[bytes]:
            opening = messages.Open(
                study=self._study.digest(),
                commitment=self._key.commitment_text() if self._key else None,
                pilot=self._additive.pilot if self._additive else None,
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

    def _round(self, number: int) -> None:
        """FedAvg (McMahan et al. 2017). Each site weighs its own update before sealing it."""
        sites = self._draw(number)
        rows = [self.progress.rows[site] for site in sites]
        updates = self._side.new_sum(self._plan.layout)
        request = messages.Train(round=number, sites=tuple(sites), total_rows=sum(rows))
        received = self._test(sites, request, updates)
        self._model = []  # Freed before the next one is made.
        with self._watch.phase("mark"):
            if self._projection:
                self._projection.remark(updates)
            if self._additive:
                kept = [self._study.training.shrinkage(number, count) for count in rows]
                self.progress.boost = self._additive.remark(
                    updates,
                    number,
                    shrinkage=float(np.average(kept, weights=rows)),
                    boost=self.progress.boost,
                    predicted=received.predicted_score,
                )
        with self._watch.phase("aggregate"):
            self._model = list(updates.export())
        self.progress.rounds_done = number
        self.progress.download_bytes = sum(map(len, self._model))
        self._book(self._watch.collect())
        if self._checkpoint is not None:
            with self._watch.phase("save"):
                save_checkpoint(self._checkpoint, self.progress, self._model)

    def _download(self, site: str) -> Iterable[bytes]:
        """The copy that `site` receives. All copies are alike."""
        return self._model

    def _test(self, sites: Sequence[str], request: Header, updates: Sum | None) -> RoundRecord:
        """Hand out the model, pool what sites measure on it, and sum their updates if any."""
        final = updates is None
        counts, pilots = self._side.new_sum(self._plan.test_counts(final=final).layout), []

        def request_for(site: str) -> Iterable[bytes]:
            return chain([request.frame()], self._download(site))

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
