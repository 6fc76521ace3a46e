"""A model together with one site's data: it trains, and is tested, there."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from silomark.data.cells import meaning
from silomark.data.scaling import Scaling, moment_count
from silomark.data.schema import Array, Schema
from silomark.data.splitting import site_generator
from silomark.errors import StudyError
from silomark.models.weights import Weights, read_model, to_state_dict
from silomark.study.settings import Study, TrainingSettings
from silomark.training.holdings import Holding
from silomark.training.loop import (
    Descent,
    Lesson,
    choose_device,
    infer,
    scoring_batches,
    train_round,
)
from silomark.training.metrics import Metrics, Tally


def statistics_count(schema: Schema, settings: TrainingSettings) -> int:
    """How many integers each site adds to the pooled statistics."""
    return moment_count(schema) + schema.outputs * (settings.class_weights == "balanced")


def summed(counts: Sequence[Sequence[int]]) -> list[int]:
    return [sum(values) for values in zip(*counts, strict=True)]


def stated_class_weights(schema: Schema, settings: TrainingSettings) -> list[float] | None:
    if settings.class_weights != "none" and not schema.answers:
        raise StudyError("A regression has no classes to weigh. Remove class_weights.")
    if isinstance(settings.class_weights, str):
        return None
    stated = {meaning(name): weight for name, weight in settings.class_weights.items()}
    weights = [stated.pop(meaning(answer), 1.0) for answer in schema.answers]
    if stated:
        known = ", ".join(map(str, schema.answers))
        raise StudyError(f"class_weights names a class that is not one of: {known}.")
    return weights


@dataclass(repr=False)
class Learner:
    """Learners in one process may share a model: each is handed its weights before it works."""

    site: str
    study: Study
    model: nn.Module
    holding: Holding
    scaling: Scaling | None = None
    class_weights: Sequence[float] | None = None
    unscaled: Sequence[str] = ()
    """The columns whose scale was lost in privacy noise."""
    guard: Callable[[Weights, Weights, int], Weights] | None = None
    """Turns the received and the trained tensors into those that may leave."""
    lessons: Sequence[Lesson] = ()
    own_triggers: bytes | None = None
    teacher: Callable[[bytes, Schema, Scaling | None], Lesson] | None = None
    """Makes the lesson for a seed of triggers."""

    @property
    def rows(self) -> int:
        """How much this site counts in an average."""
        return len(self.holding.train)

    def statistics(self) -> list[int]:
        balanced = self.study.training.class_weights == "balanced"
        return self.holding.moments() + (self.holding.class_counts() if balanced else [])

    def adopt(self, statistics: Sequence[int]) -> None:
        """Scale inputs and weigh classes by these statistics, pooled or the site's own."""
        schema = self.holding.schema
        sums, counts = statistics[: moment_count(schema)], statistics[moment_count(schema) :]
        self.scaling = Scaling.from_moments(sums, schema) if sums else None
        balanced = [sum(counts) / (len(counts) * max(1, count)) for count in counts]
        self.class_weights = balanced or stated_class_weights(schema, self.study.training)

    def rehearse(self, shared: bytes | None) -> None:
        """From now on, also train in the study's triggers and the site's own."""
        if teacher := self.teacher:
            seeds = filter(None, (shared, self.own_triggers))
            self.lessons = [teacher(seed, self.holding.schema, self.scaling) for seed in seeds]

    def load(self, weights: Weights) -> None:
        self.model.to(choose_device(self.study.training.device))
        self.model.load_state_dict(to_state_dict(weights), strict=False)

    def weights(self) -> Weights:
        return read_model(self.model)[0]

    def train(self, round_number: int) -> None:
        self.descend(round_number)

    def descend(self, round_number: int, descent: Descent | None = None) -> None:
        received = {n: a.copy() for n, a in self.weights().items()} if self.guard else {}
        train_round(
            self.model,
            self.holding,
            self.scaling,
            self.study.training,
            round_number=round_number,
            generator=site_generator(self.study.seed, self.site, round_number),
            class_weights=self.class_weights,
            descent=descent,
            lessons=self.lessons,
        )
        if self.guard:
            guarded = self.guard(received, self.weights(), round_number)
            self.model.load_state_dict(to_state_dict(guarded), strict=False)

    def predictions(self, *, classifies: bool) -> tuple[Array, Array]:
        """The model's outputs on the test rows, and their labels."""
        holding = self.holding
        labels: list[torch.Tensor] = []

        def inputs_of(positions: Array) -> torch.Tensor:
            x, y = holding.batch(positions, self.scaling)
            labels.append(y)
            return x

        if not (batches := scoring_batches(holding.test, holding.schema.shape)):
            return np.empty(0), np.empty(0)
        outputs = infer(self.model, map(inputs_of, batches), classifies=classifies)
        return outputs, torch.cat(labels).numpy()

    def test(self, tally: Tally) -> list[int]:
        found, imputed = self.predictions(classifies=bool(tally.classes)), self.holding.missing
        return tally.count(
            *found, imputed=sum(imputed.values()), unlabelled=self.holding.unlabelled
        )

    def released_counts(self, tally: Tally, *, final: bool) -> list[int]:
        """What this site adds to the pooled metrics."""
        return self.test(tally)

    def pooled_metrics(self, tally: Tally, counts: Sequence[int], *, final: bool) -> Metrics:
        metrics = self.summarise(tally, counts)
        return metrics if final else metrics.headline()

    def summarise(self, tally: Tally, counts: Sequence[int]) -> Metrics:
        scaling = self.scaling or Scaling(mean=(), gain=())
        return tally.metrics(counts, scaling.target_mean, scaling.target_deviation)

    def alone(self, start: Weights, tally: Tally) -> Metrics:
        """What the site would reach by itself, from the same start and with the same settings."""
        learner = Learner(self.site, self.study, self.model, self.holding)
        learner.adopt(learner.statistics())
        learner.load(start)
        for round_number in range(1, self.study.training.rounds + 1):
            learner.train(round_number)
        return learner.summarise(tally, learner.test(tally))
