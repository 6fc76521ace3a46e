"""The additive mark: 256 bits over the whole model, and the pilot that shows its strength."""

import math
import statistics
from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from silomark import keystream
from silomark.models.weights import Weights
from silomark.watermark.key import Carrier, OwnerKey
from silomark.watermark.pattern import LANES, Pattern
from silomark.watermark.views import Views

PILOT_SHARE = 0.25
WEAK_SCORE = 13.1
"""Below this score the p-value is above 2^-128, which a dispute needs."""

# A cheating site can move the pilot, so what it can buy is capped, as shares of full amplitude.
_BOOST_PER_ROUND = 0.05
_BOOST_IN_TOTAL = 0.5
_AMPLE_SCORE = 90.0
_TOLERATED_SHARE = 0.75


def full_amplitude(key: OwnerKey) -> float:
    """The grown mark's size in a study, in the carriers' units."""
    return min(0.7, 190 / math.sqrt(key.size))


class AdditiveMark:
    def __init__(self, key: OwnerKey) -> None:
        seed = key.seed("mark")
        self.pattern = Pattern(seed, key.carriers)
        self.bits = keystream.signs(keystream.derive(seed, "bits"), LANES)


class Pilot(BaseModel):
    """A second pattern, which sites know. It tells nothing about the mark's own."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    seed: str = Field(repr=False, pattern=r"^[0-9a-f]{64}$")
    carriers: tuple[Carrier, ...]
    baseline: float
    """What the unmarked start holds of the pattern by chance."""

    def read(self, weights: Weights) -> float:
        """The one rounded number that a site reports about the copy it received."""
        pattern = Pattern(bytes.fromhex(self.seed), self.carriers)
        correlation = pattern.correlate(Views.raw(self.carriers, weights))
        return round(float(correlation.scores(baseline=self.baseline)[0]), 1)


def predicted_score(readings: Sequence[float]) -> float | None:
    """The mark's score, as the pilot predicts it. The median resists a lying minority."""
    return statistics.median(readings) / PILOT_SHARE if readings else None


class AdditiveMarker:
    """Grows mark and pilot over the first third of a study, and keeps them up."""

    def __init__(self, key: OwnerKey, start: Weights, *, rounds: int, strength: float) -> None:
        self._mark = AdditiveMark(key)
        self._pilot_pattern = Pattern(key.seed("pilot"), key.carriers)
        self._size = key.size
        self._full = strength * full_amplitude(key)
        # Grown over all rounds, the mark could be cancelled by extrapolating from two copies.
        self._growing_rounds = math.ceil(rounds / 3)
        chance = float(np.sum(self._pilot_pattern.correlate(Views.raw(key.carriers, start)).lanes))
        self.pilot = Pilot(seed=key.seed("pilot").hex(), carriers=key.carriers, baseline=chance)

    def _scheduled(self, round_number: int) -> float:
        return min(1.0, round_number / self._growing_rounds)

    def add_to(
        self,
        offsets: Weights,
        round_number: int,
        *,
        last_marked: int,
        shrinkage: float,
        boost: float,
        predicted: float | None,
    ) -> float:
        """Add what brings a round's aggregate up to the schedule. Returns the boost so far.

        `predicted` is the score of the copy that the sites trained from, and `shrinkage` is
        what weight decay has left of it since.
        """
        before = self._scheduled(last_marked)
        raised = min(_BOOST_IN_TOTAL, boost + self._shortfall(before, predicted))
        wanted = self._scheduled(round_number) + raised
        if amplitude := self._full * (wanted - shrinkage * (before + boost)):
            self._mark.pattern.add_to(offsets, self._mark.bits * amplitude)
            self._pilot_pattern.add_to(offsets, PILOT_SHARE * amplitude)
        return raised

    def _shortfall(self, scheduled: float, predicted: float | None) -> float:
        if predicted is None:
            return 0.0
        amplitude = self._full * scheduled
        untrained_score = amplitude * math.sqrt(self._size / (1 + amplitude**2))
        goal = min(_TOLERATED_SHARE * untrained_score, _AMPLE_SCORE * scheduled)
        return min(_BOOST_PER_ROUND, max(0.0, scheduled * (goal / max(predicted, 1.0) - 1)))
