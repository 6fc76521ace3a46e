"""A site: it opens the model, tests and trains it on its own rows, and seals what it sends."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from silomark.aggregation.base import SiteSide
from silomark.aggregation.plain import PlainSite
from silomark.errors import ModelError, ProtocolError, RangeError
from silomark.federation import messages
from silomark.federation.costs import Stopwatch
from silomark.federation.messages import Header, expect_end, read_header
from silomark.federation.plan import Plan
from silomark.models.weights import Weights
from silomark.training.learner import Learner
from silomark.training.metrics import Metrics
from silomark.watermark.additive import Pilot


@dataclass(frozen=True, repr=False)
class Outcome:
    """What a site has when a study ends. None of it is sent anywhere."""

    learner: Learner
    weights: Weights
    commitment: str | None
    together: Metrics
    alone: Metrics | None


class Site:
    def __init__(
        self,
        plan: Plan,
        side: SiteSide,
        learner: Learner,
        start: Weights,
        keep: Callable[[Outcome], None],
    ) -> None:
        self._plan, self._side, self._learner = plan, side, learner
        self._start, self._keep = start, keep
        self._watch = Stopwatch()
        self._pilot: Pilot | None = None
        self._commitment: str | None = None
        self._has_statistics = False

    def handle(self, request: Iterable[bytes]) -> Iterator[bytes]:
        """Answer one request. Both are streams of frames."""
        frames = iter(request)
        match read_header(frames, Header):
            case messages.Open() as opening:
                yield from self._watch.stream("set up", self._join(opening))
            case messages.Statistics():
                self._adopt_statistics(frames)
                yield self._spent()
            case _ if not self._has_statistics:
                raise ProtocolError(
                    "The coordinator skipped the study's opening. Resume the study."
                )
            case messages.Train() as training:
                yield from self._train(training, frames)
            case messages.Finish():
                yield from self._finish(frames)
            case messages.Reveal(final=final):
                counts = self._plan.test_counts(final=final).open(self._side, frames)
                metrics = self._learner.summarise(self._plan.tally(final=final), counts)
                yield messages.Pooled(metrics=metrics if final else metrics.headline()).frame()
            case _:
                raise ProtocolError("A site was sent a message that only a coordinator takes.")
        expect_end(frames)

    def _join(self, opening: messages.Open) -> Iterator[bytes]:
        if opening.study != self._plan.study.digest():
            raise ProtocolError("The coordinator runs another study. Give both the same file.")
        self._pilot, self._commitment = opening.pilot, opening.commitment
        yield messages.Joined(rows=len(self._learner.holding.train)).frame()
        if opening.rotations:
            yield self._side.evaluation_keys(opening.rotations)
        if self._plan.statistics:
            yield from self._plan.statistics.seal(self._side, self._learner.statistics())

    def _adopt_statistics(self, frames: Iterator[bytes]) -> None:
        statistics = self._plan.statistics
        with self._watch.phase("set up"):
            self._learner.adopt(statistics.open(self._side, frames) if statistics else [])
        self._has_statistics = True

    def _receive(self, frames: Iterator[bytes], after_round: int) -> Weights:
        with self._watch.phase("download"):
            side = self._side if after_round else PlainSite()
            weights = self._plan.layout.unflatten(side.open(frames, self._plan.layout))
            expect_end(frames)
            self._learner.load(weights)
        return weights

    def _test(
        self, weights: Weights, after_round: int, *, final: bool
    ) -> tuple[list[int], list[bytes]]:
        with self._watch.phase("test"):
            pilot = self._pilot.read(weights) if self._pilot else None
            counts = self._learner.test(self._plan.tally(final=final))
            sealed = self._plan.test_counts(final=final).seal(self._side, counts)
            return counts, [messages.Tested(round=after_round, pilot=pilot).frame(), *sealed]

    def _train(self, request: messages.Train, frames: Iterator[bytes]) -> Iterator[bytes]:
        study, rows = self._plan.study, len(self._learner.holding.train)
        drawn = set(request.sites) & set(study.sites)
        fewest = study.aggregation.min_sites
        if len(drawn) < fewest or request.total_rows < rows + len(drawn) - 1:
            raise ProtocolError(
                f"The coordinator asked for a sum over fewer than {fewest} sites, which would not "
                "hide this one's update. Nothing was sent."
            )
        before = request.round - 1
        _, tested = self._test(self._receive(frames, before), before, final=False)
        with self._watch.phase("train"):
            self._learner.train(request.round)
        with self._watch.phase("upload"):
            try:
                share = rows / request.total_rows
                update = self._side.seal(self._learner.weights(), self._plan.layout, share)
            except RangeError as error:
                where = f"Site '{self._learner.site}', round {request.round}"
                raise RangeError(f"{where}: {error}") from None
        yield from tested
        yield from self._watch.stream("upload", update)
        yield self._spent()

    def _finish(self, frames: Iterator[bytes]) -> Iterator[bytes]:
        settings, tally = self._plan.study.training, self._plan.tally(final=True)
        weights = self._receive(frames, settings.rounds)
        counts, tested = self._test(weights, settings.rounds, final=True)
        together, alone = self._learner.summarise(tally, counts), None
        if settings.compare_alone and together.rows:
            # A site that diverges alone still gets its copy.
            with self._watch.phase("compare"), suppress(ModelError):
                alone = self._learner.alone(self._start, tally)
        with self._watch.phase("save"):
            self._keep(Outcome(self._learner, weights, self._commitment, together, alone))
        yield from tested
        yield self._spent()

    def _spent(self) -> bytes:
        return messages.Spent(seconds=self._watch.collect()).frame()
