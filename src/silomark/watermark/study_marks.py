"""All that a coordinator adds to a study's model: mark, pilot and fingerprints."""

from collections.abc import Mapping

from silomark.models.weights import Weights
from silomark.study.settings import Study
from silomark.watermark.additive import AdditiveMarker
from silomark.watermark.fingerprints import Fingerprints
from silomark.watermark.key import OwnerKey
from silomark.watermark.pattern import zeros
from silomark.watermark.projection import ProjectionMarker
from silomark.watermark.shaping import neuron_gains, shaped
from silomark.watermark.target import Markable


class StudyMarks:
    def __init__(self, study: Study, key: OwnerKey, start: Weights) -> None:
        settings, self._training = study.watermark, study.training
        self.key, self._strength = key, settings.strength
        self.additive = self.projection = self.fingerprints = None
        self._gains = neuron_gains(start, key)
        self.start = start
        """The model that round 1 hands out."""
        rounds = study.training.rounds
        if key.method == "additive":
            self.additive = AdditiveMarker(key, start, rounds=rounds, strength=settings.strength)
        else:
            self.projection = ProjectionMarker(key, settings.projection, strength=settings.strength)
            self.start = self.projection.pre_embed(start)
        if settings.fingerprints:
            self.fingerprints = Fingerprints(key, rounds)

    def fingerprint(self, site: str, round_number: int) -> Weights | None:
        """What to add to the copy that `site` receives after a round."""
        if self.fingerprints is None:
            return None
        offsets = zeros(self.key.carriers)
        return shaped(
            self.fingerprints.add_to(offsets, site, round_number, self._strength), self._gains
        )

    def remark(
        self,
        aggregate: Markable,
        round_number: int,
        rows: Mapping[str, int],
        *,
        last_marked: int,
        boost: float,
        predicted: float | None,
    ) -> float:
        """Mark the average of the sites in `rows`. Returns the pilot's boost so far."""
        total, offsets = sum(rows.values()), zeros(self.key.carriers)
        # How much of the copy that each site trained from is in the average.
        kept = {
            site: count / total * self._training.shrinkage(round_number, count)
            for site, count in rows.items()
        }
        if self.fingerprints and last_marked:
            for site, share in kept.items():
                self.fingerprints.add_to(offsets, site, round_number - 1, -share * self._strength)
        if self.additive:
            boost = self.additive.add_to(
                offsets,
                round_number,
                last_marked=last_marked,
                shrinkage=sum(kept.values()),
                boost=boost,
                predicted=predicted,
            )
        aggregate.add(shaped(offsets, self._gains))
        if self.projection:
            self.projection.remark(aggregate)
        return boost
