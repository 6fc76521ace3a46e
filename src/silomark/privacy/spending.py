"""How a study's epsilon is shared among all that a site releases."""

import math
from dataclasses import dataclass
from typing import Self

from silomark.privacy.accounting import noise_for
from silomark.privacy.events import Event, merged
from silomark.privacy.mechanisms import gaussian_multiplier
from silomark.study.settings import PrivacySettings, Study

# Shares of the budget, as Gaussian mechanisms add up. Training gets the rest.
_FOR_SCALING, _FOR_METRICS = 0.2, 0.08
_WANDER = 0.25
"""Without a stated clip, noise may move each weight about this far in a whole study."""
_MOST_CLIP = 1.0


@dataclass(frozen=True)
class Spending:
    scaling: tuple[Event, ...]
    """Empty where nothing about the scaling comes from the data."""
    each_round: Event
    metrics: Event
    rounds: int
    clip: float
    own_share: float
    """The part of each noise's deviation that one site adds."""

    @classmethod
    def of(
        cls, study: Study, privacy: PrivacySettings, rows: int, units: int, *, scales: bool
    ) -> Self:
        training, whole = study.training, gaussian_multiplier(privacy.epsilon, privacy.delta)
        scaling = (Event(noise_multiplier=whole / math.sqrt(_FOR_SCALING)),) * scales
        metrics = Event(noise_multiplier=whole / math.sqrt(_FOR_METRICS))
        if privacy.level == "site":
            # No credit for `fraction`: the coordinator knows who was drawn.
            rate, steps, own_share = 1.0, 1, 1 / math.sqrt(study.honest_sites)
        else:
            rate, own_share = 1 / training.batches(rows), 1.0
            steps = training.local_epochs * training.batches(rows)
        multiplier = noise_for(
            privacy.epsilon, privacy.delta, rate, steps * training.rounds, [*scaling, metrics]
        )
        each_round = Event(noise_multiplier=multiplier, sample_rate=rate, steps=steps)
        # How far the noise moves a weight for each unit of the clip.
        wander = multiplier * own_share * math.sqrt(steps * training.rounds / study.sites_per_round)
        if privacy.level == "record":
            rates = [training.rate(number) for number in range(1, training.rounds + 1)]
            typical = math.sqrt(sum(r * r for r in rates) / len(rates)) / (1 - training.momentum)
            wander *= typical / (rate * units) * (training.optimizer == "sgd")
        clip = privacy.clip or _WANDER / max(wander, _WANDER / _MOST_CLIP)
        return cls(scaling, each_round, metrics, training.rounds, clip, own_share)

    @property
    def events(self) -> tuple[Event, ...]:
        return merged([*self.scaling, *[self.each_round] * self.rounds, self.metrics])
