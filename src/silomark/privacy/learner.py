"""A learner whose every release is differentially private, and written in the ledger first."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import nn

from silomark.data.schema import Array
from silomark.models.weights import Weights
from silomark.privacy import noise
from silomark.privacy.histograms import PrivateScaling
from silomark.privacy.ledger import Entry, Ledger, Unit
from silomark.privacy.releases import Releases
from silomark.privacy.sgd import PrivateDescent, with_noise
from silomark.privacy.spending import Spending
from silomark.study.settings import PrivacySettings, Study
from silomark.training.holdings import Holding, RowHolding
from silomark.training.learner import Learner, stated_class_weights
from silomark.training.metrics import Metrics, Tally

_FIXED = 1 << 16  # Noisy figures travel as integers.
_WORST_ERROR = 4.0
"""A regression's squared error counts up to this, in variances of the label."""


class PrivateLearner(Learner):
    def __init__(
        self, site: str, study: Study, model: nn.Module, holding: Holding, privacy: PrivacySettings
    ) -> None:
        super().__init__(site, study, model, holding)
        self._privacy, self._per_site = privacy, privacy.level == "site"
        self._scaler = PrivateScaling(holding.schema, privacy.bounds)
        units = int(holding.units(holding.train)[0].max()) + 1
        self.spending = Spending.of(
            study, privacy, len(holding.train), units, scales=bool(self._scaler.unknown)
        )
        unit: Unit = "site" if self._per_site else "row" if holding.patients is None else "patient"
        self.planned = Entry(
            purpose=f"train: {study.owner}", unit=unit, events=self.spending.events
        )
        self._buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}

    def account_in(self, ledger: Ledger, run: str, latest: Path) -> None:
        """Nothing can be released before this."""
        self._releases = Releases(ledger, run, self.planned, latest)

    @property
    def rows(self) -> int:
        return 1 if self._per_site else super().rows

    def _unit_weights(self, positions: Array) -> Array:
        """The rows of one unit add up to 1."""
        if self._per_site:
            return np.full(len(positions), 1 / max(1, len(positions)))
        return self.holding.units(positions)[1]

    def _scaling_noise(self) -> float:
        multiplier = sum(event.noise_multiplier for event in self.spending.scaling)
        return multiplier * math.sqrt(len(self._scaler.unknown)) * self.spending.own_share

    def statistics(self) -> list[int]:
        def noisy() -> Weights:
            assert isinstance(self.holding, RowHolding)
            rows, deviation = self.holding.train, self._scaling_noise()
            exact = self._scaler.histograms(*self.holding.raw(rows), self._unit_weights(rows))
            return {"counts": noise.add_gaussian(exact, deviation)}

        counts = self._releases.once(0, self.spending.scaling, noisy)["counts"]
        return [_FIXED, *np.rint(counts.ravel() * _FIXED).astype(np.int64).tolist()]

    def adopt(self, statistics: Sequence[int]) -> None:
        sites, *counts = np.array([*statistics] or [_FIXED]) / _FIXED
        deviation = self._scaling_noise() * math.sqrt(sites)
        self.scaling, self.unscaled = self._scaler.scaling(np.array(counts), deviation)
        self.class_weights = stated_class_weights(self.holding.schema, self.study.training)

    def load(self, weights: Weights) -> None:
        super().load(weights)
        # Buffers never travel, and must not carry one site's data into another's release.
        for name, buffer in self.model.named_buffers():
            buffer.copy_(self._buffers[name])

    def train(self, round_number: int) -> None:
        def noisy() -> Weights:
            (self._averaging_round if self._per_site else self._descent_round)(round_number)
            trained = {name for name, p in self.model.named_parameters() if p.requires_grad}
            return {name: array for name, array in self.weights().items() if name in trained}

        self.load(self._releases.once(round_number, [self.spending.each_round], noisy))

    def _descent_round(self, round_number: int) -> None:
        descent = PrivateDescent(
            self.model,
            self.holding,
            self.scaling,
            self.class_weights,
            steps=self.study.training.batches(len(self.holding.train)),
            clip=self.spending.clip,
            multiplier=self.spending.each_round.noise_multiplier,
        )
        self.descend(round_number, descent)

    def _averaging_round(self, round_number: int) -> None:
        """DP-FedAvg (McMahan et al. 2018), with each site adding its share of the noise."""
        trained = [p for p in self.model.parameters() if p.requires_grad]
        received, clip = [p.detach().clone() for p in trained], self.spending.clip
        self.descend(round_number)
        with torch.no_grad():
            changes = [(p - r).nan_to_num(0, 0, 0) for p, r in zip(trained, received, strict=True)]
            length = math.hypot(*(float(change.double().norm()) for change in changes))
            factor = clip / max(clip, length)
            clipped = [r + factor * change for r, change in zip(received, changes, strict=True)]
            # Rounding a site's share can move each weight by one more step of the encoding.
            step = 2e-9 * self.study.aggregation.weight_limit * self.study.sites_per_round
            sensitivity = clip + step * math.sqrt(sum(p.numel() for p in trained))
            multiplier = self.spending.each_round.noise_multiplier * self.spending.own_share
            for parameter, noisy in zip(
                trained, with_noise(clipped, sensitivity * multiplier), strict=True
            ):
                parameter.copy_(noisy)

    def released_counts(self, tally: Tally, *, final: bool) -> list[int]:
        """Only the final model's accuracy or error, with noise."""
        if not final:
            return [0] * tally.length
        weights = self._unit_weights(self.holding.test)

        def noisy() -> Weights:
            outputs, y = self.predictions(classifies=bool(tally.classes))
            if tally.classes:
                scores = outputs.reshape(len(y), tally.classes).argmax(axis=1) == y
            else:
                scores = np.fmin((outputs - y) ** 2 / _WORST_ERROR, 1)
            # Centred, a unit moves the sum by a half at most.
            deviation = self.spending.metrics.noise_multiplier * self.spending.own_share / 2
            return {"score": noise.add_gaussian([weights @ (scores - 0.5)], deviation)}

        step = self.spending.rounds + 1
        (score,) = self._releases.once(step, [self.spending.metrics], noisy)["score"]
        units = 1 if self._per_site else round(weights.sum())
        return [units, round(score * _FIXED)] + [0] * (tally.length - 2)

    def pooled_metrics(self, tally: Tally, counts: Sequence[int], *, final: bool) -> Metrics:
        units, score = counts[:2]
        if not units:
            return Metrics()
        mean = min(1.0, max(0.0, 0.5 + score / _FIXED / units))
        if tally.classes:
            return Metrics(rows=units, accuracy=round(mean, 4))
        deviation = self.scaling.target_deviation if self.scaling else 1.0
        return Metrics(rows=units, rmse=float(f"{deviation * math.sqrt(_WORST_ERROR * mean):.5g}"))
