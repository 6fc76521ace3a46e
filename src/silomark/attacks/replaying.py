"""Runs a study again in the clear, with one site that keeps its copies and may cheat."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from silomark.attacks.insider import Hoard, reverse_idle
from silomark.attacks.thief import Thief
from silomark.engines.local import local_engine
from silomark.engines.pipes import Party
from silomark.federation import messages
from silomark.federation.coordinator import Coordinator
from silomark.federation.plan import Plan
from silomark.federation.site import Outcome, Site
from silomark.federation.vault import Vault, roster_of
from silomark.models.weights import Weights
from silomark.training.learner import Learner
from silomark.watermark.key import OwnerKey
from silomark.wire import header_name

_MOST_COLLUDERS = 3
_AMPLE_READING = 1e3


@dataclass(repr=False)
class _Watched(Learner):
    """A learner whose owner sees each model that arrives, and may change what goes back."""

    on_arrival: Callable[[Weights], None] = lambda _: None
    before_upload: Callable[[Weights], Weights] = lambda weights: weights

    def load(self, weights: Weights) -> None:
        self.on_arrival(weights)
        super().load(weights)

    def weights(self) -> Weights:
        return self.before_upload(super().weights())


class _LyingAboutThePilot:
    """Says that the mark is ample, so that the coordinator adds no more."""

    def __init__(self, site: Party) -> None:
        self._site = site

    def handle(self, request: Iterable[bytes]) -> Iterator[bytes]:
        for frame in self._site.handle(request):
            is_reading = header_name(frame) == messages.Tested.__name__
            yield messages.Tested(pilot=_AMPLE_READING).frame() if is_reading else frame


def replay(
    plan: Plan,
    learners: dict[str, Learner],
    start: Weights,
    key: OwnerKey,
    thief: Thief,
    *,
    cheating: bool,
) -> Hoard:
    """The same seed and key give the sites the same copies as in the real run."""
    study = plan.study.model_copy(
        update={
            "aggregation": plan.study.aggregation.model_copy(update={"mode": "plain"}),
            "training": plan.study.training.model_copy(update={"compare_alone": False}),
        }
    )
    vaults = {name: Vault() for name in learners}
    plan, own = replace(plan, study=study, roster=roster_of("", vaults)), thief.learner
    received: list[Weights] = []
    finals: dict[str, Weights] = {}
    share = len(own.holding.train) / sum(len(other.holding.train) for other in learners.values())

    def doctor(trained: Weights) -> Weights:
        # Overshoots by its own share, so that the average of all uploads resets the idle weights.
        trained = {name: array.copy() for name, array in trained.items()}
        doctored = reverse_idle(thief, trained, start, 0.3, 1 / share - 1)
        return thief.each_matrix(doctored, lambda _, w: np.clip(w, -100, 100))

    watched = _Watched(own.site, study, own.model, own.holding, on_arrival=received.append)
    if cheating:
        watched.before_upload = doctor

    def keep(outcome: Outcome) -> None:
        finals[outcome.learner.site] = start | outcome.weights

    sites: dict[str, Party] = {
        name: Site(plan, vaults[name], watched if name == own.site else learner, start, keep)
        for name, learner in learners.items()
    }
    if cheating:
        sites[own.site] = _LyingAboutThePilot(sites[own.site])
    with local_engine(sites, workers=1) as transport:
        coordinator = Coordinator(plan, start, key, transport)
        coordinator.run()
    got_the_start = own.site in coordinator.draw(1, study.sites)
    kept = [start | weights for weights in received[got_the_start:]]
    return Hoard(start, kept, [finals[site] for site in accomplices(list(learners), own.site)])


def accomplices(sites: list[str], thief: str) -> list[str]:
    return [thief, *(site for site in sites if site != thief)][:_MOST_COLLUDERS]
