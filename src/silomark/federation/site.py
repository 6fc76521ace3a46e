"""A site: it opens the model, tests and trains it on its own rows, and seals what it sends."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from silomark.aggregation.base import Part
from silomark.aggregation.ckks.secret import SiteKey
from silomark.errors import ModelError, ProtocolError, RangeError, StudyError
from silomark.federation import messages
from silomark.federation.member import Member
from silomark.federation.plan import Plan
from silomark.federation.vault import Vault
from silomark.models.weights import Weights
from silomark.training.learner import Learner
from silomark.training.metrics import Metrics, Tally
from silomark.wire import Header, expect_end

_log = logging.getLogger(__name__)


@dataclass(frozen=True, repr=False)
class Outcome:
    """What a site has when a study ends. None of it is sent anywhere."""

    learner: Learner
    weights: Weights
    commitment: str | None
    together: Metrics
    alone: Metrics | None


@dataclass(frozen=True, repr=False)
class _Ready:
    """Kept until the next round, so that no repeated attempt needs training again."""

    label: str
    parts: Sequence[Part]
    tested: messages.Tested


def copied(weights: Weights) -> Weights:
    return {name: np.array(array) for name, array in weights.items()}


class Site(Member):
    requests = (messages.Rotate, messages.Brief, messages.Train, messages.Finish, messages.Reveal)

    def __init__(
        self,
        plan: Plan,
        vault: Vault,
        learner: Learner,
        start: Weights,
        keep: Callable[[Outcome], None],
        hold: Callable[[Weights], Weights] = copied,
    ) -> None:
        """`hold` puts an update aside, since the learner's model may be another site's too."""
        super().__init__(learner.site, learner.rows, plan.study.summing, plan.roster, vault)
        self.tells_timings = plan.study.privacy is None  # They would show each batch's size.
        self._plan, self._learner, self._start = plan, learner, start
        self._keep, self._hold = keep, hold
        self._brief: messages.Brief | None = None
        self._ready: _Ready | None = None

    def handle(self, request: Iterable[bytes]) -> Iterator[bytes]:
        guard = self._plan.study.guard
        room = budget = guard.max_bytes or self._plan.message_limit
        for frame in super().handle(request):
            if (room := room - len(frame)) < 0 and guard.enabled:
                raise StudyError(
                    f"Site '{self.name}' would send over {budget:,} bytes in one message, and "
                    "stopped. Raise max_bytes under [guard], or freeze some layers."
                )
            yield frame

    def parts(self, label: str) -> Sequence[Part]:
        if label == messages.STATISTICS and self._plan.statistics:
            with self.watch.phase("set up"):
                return [self._plan.statistics.part(self._learner.statistics())]
        if self._ready is None or self._ready.label != label:
            raise ProtocolError("The coordinator asked for a sum that this site has no part in.")
        return self._ready.parts

    def answer(self, request: Header, frames: Iterator[bytes]) -> Iterable[bytes]:
        match request:
            case messages.Rotate() if isinstance(side := self.side(request.key), SiteKey):
                return [side.evaluation_keys(request.steps)]
            case messages.Brief():
                self._adopt_statistics(frames)
                self._learner.rehearse(
                    request.triggers if self._plan.study.watermark.triggers else None
                )
                self._brief = request
                return []
            case messages.Train() if self._brief and request.round <= self._rounds:
                return [self._train(request.round, self._receive(frames)).frame()]
            case messages.Finish() if self._brief:
                return [self._finish(self._receive(frames)).frame()]
            case messages.Reveal(final=final) if self._brief:
                counts = self._plan.test_counts(final=final).open(self.side_for(frames), frames)
                metrics = self._learner.pooled_metrics(
                    self._plan.tally(final=final), counts, final=final
                )
                return [messages.Pooled(metrics=metrics).frame()]
        raise ProtocolError("The coordinator sent a message out of turn. It was not used.")

    def close(self) -> None:
        if self._ready is None or self._ready.label != messages.FINAL:
            raise ProtocolError("The coordinator closed the study before this site had its copy.")
        super().close()

    @property
    def _rounds(self) -> int:
        return self._plan.study.training.rounds

    def _adopt_statistics(self, frames: Iterator[bytes]) -> None:
        pooled = self._plan.statistics
        with self.watch.phase("set up"):
            self._learner.adopt(pooled.open(self.side_for(frames), frames) if pooled else [])

    def _receive(self, frames: Iterator[bytes]) -> Weights:
        with self.watch.phase("download"):
            weights = self.side_for(frames).open(frames, self._plan.layout)
            expect_end(frames)
            self._learner.load(weights)
        return weights

    def _test(self, weights: Weights, *, final: bool) -> tuple[list[int], messages.Tested]:
        with self.watch.phase("test"):
            pilot = self._brief.pilot if self._brief else None
            tested = messages.Tested(pilot=pilot.read(weights) if pilot else None)
            return self._learner.released_counts(self._plan.tally(final=final), final=final), tested

    def _train(self, number: int, weights: Weights) -> messages.Tested:
        label, layout = messages.round_label(number), self._plan.layout
        if self._ready is None or self._ready.label != label:
            self._ready = None
            counts, tested = self._test(weights, final=False)
            with self.watch.phase("train"):
                self._learner.train(number)
            trained = self._learner.weights()
            try:
                layout.check(trained)
            except RangeError as error:
                raise RangeError(f"Site '{self.name}', round {number}: {error}") from None
            update = Part(self._hold({name: trained[name] for name in layout.spans}), layout)
            parts = [self._plan.test_counts(final=False).part(counts), update]
            self._ready = _Ready(label, parts, tested)
            _log.info("Trained round %d of %d.", number, self._rounds)
        return self._ready.tested

    def _finish(self, weights: Weights) -> messages.Tested:
        if self._ready is None or self._ready.label != messages.FINAL:
            settings, tally = self._plan.study.training, Tally.with_auc(self._plan.classes)
            counts, tested = self._test(weights, final=True)
            own = self._learner.test(tally) if self._plan.study.privacy else counts
            together, alone = self._learner.summarise(tally, own), None
            if settings.compare_alone and together.rows:
                # A site that diverges alone still gets its copy.
                with self.watch.phase("compare"), suppress(ModelError):
                    alone = self._learner.alone(self._start, tally)
            commitment = self._brief.commitment if self._brief else None
            with self.watch.phase("save"):
                self._keep(Outcome(self._learner, weights, commitment, together, alone))
            parts = [self._plan.test_counts(final=True).part(counts)]
            self._ready = _Ready(messages.FINAL, parts, tested)
            _log.info("Saved the final model.")
        return self._ready.tested
