"""A model and labelled rows on one machine, for the work that comes after a study."""

import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import nn

from silomark.data.scaling import Scaling
from silomark.data.schema import Array, Rows, Schema
from silomark.models.weights import Weights, read_model, to_state_dict
from silomark.study.settings import TrainingSettings
from silomark.training.holdings import RowHolding
from silomark.training.loop import Lesson, infer, scoring_batches, seeded, train_round

_ROUNDS = 10


class Examples(NamedTuple):
    """Unscaled inputs. `y` may also hold a probability for each class."""

    x: Array
    y: Array

    def at(self, rows: Array | slice) -> "Examples":
        return Examples(self.x[rows], self.y[rows])

    @classmethod
    def joined(cls, parts: Sequence["Examples"]) -> "Examples":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


@dataclass(repr=False)
class Bench:
    model: nn.Module
    schema: Schema
    scaling: Scaling | None
    train: Examples
    test: Examples
    seed: int = 0

    @property
    def classes(self) -> int:
        """0 for a regression."""
        return len(self.schema.answers)

    def inputs(self, x: Array) -> torch.Tensor:
        return torch.from_numpy(self.scaling.inputs(x) if self.scaling else np.array(x))

    def outputs(self, x: Array) -> Array:
        """Logits, or a regression's values in their own units."""
        batches = scoring_batches(np.arange(len(x)), self.schema.shape)
        found = infer(self.model, (self.inputs(x[b]) for b in batches), classifies=self.classes > 0)
        return self.scaling.predictions(found) if self.scaling and not self.classes else found

    def answers(self, x: Array) -> Array:
        return np.asarray(self.outputs(x).argmax(axis=1))

    def quality(self) -> float:
        """Accuracy, or R², on the test rows."""
        x, y = self.test
        if self.classes:
            return float(np.mean(self.answers(x) == y))
        return float(1 - np.mean((self.outputs(x) - y) ** 2) / (y.var() or 1))

    def weights(self) -> Weights:
        return {name: array.copy() for name, array in read_model(self.model)[0].items()}

    def matrices(self) -> dict[str, nn.Parameter]:
        return {n: p for n, p in self.model.named_parameters() if p.ndim >= 2 and p.requires_grad}

    @contextmanager
    def hidden(self) -> Iterator[list[torch.Tensor]]:
        """Collects what the last layer with a matrix is given, for each batch."""
        layers = [m for m in self.model.modules() if any(p.ndim > 1 for p in m.parameters(False))]
        seen: list[torch.Tensor] = []
        with layers[-1].register_forward_pre_hook(
            lambda _, given: seen.append(given[0].flatten(1))
        ):
            yield seen

    def copy(self, weights: Weights | None = None, train: Examples | None = None) -> Self:
        model = copy.deepcopy(self.model)
        model.load_state_dict(to_state_dict(weights or {}), strict=False)
        return replace(self, model=model, train=train or self.train)

    def fresh(self, seed: int, train: Examples | None = None) -> Self:
        """A copy whose trained layers start again."""
        made = replace(self.copy(train=train), seed=seed)
        with seeded(seed, next(made.model.parameters()).device):
            for layer in made.model.modules():
                own = list(layer.parameters(recurse=False))
                if all(parameter.requires_grad for parameter in own):
                    _reset(layer, own)
        return made

    def steps_in(self, epochs: float, batch: int = 64) -> int:
        return math.ceil(epochs * len(self.train.y) / batch)

    def fit(
        self,
        steps: int,
        rate: float = 1e-3,
        lessons: Sequence[Lesson] = (),
        *,
        optimizer: str = "adam",
        batch: int = 64,
        rounds: int = _ROUNDS,
    ) -> Self:
        """Train in place, at a rate that falls to zero over so many `rounds`."""
        recipe = {"optimizer": optimizer, "learning_rate": rate, "rounds": min(rounds, steps)}
        settings = TrainingSettings.model_validate(recipe | {"batch_size": batch})
        count = len(self.train.y)
        holding = RowHolding("", Rows(*self.train, np.arange(count)), self.schema, 0)
        random, needed = np.random.default_rng([self.seed, steps]), steps * min(batch, count)
        self.seed = int(random.integers(2**32))
        order = np.concatenate([random.permutation(count) for _ in range(-(-needed // count))])
        for number, rows in enumerate(np.array_split(order[:needed], settings.rounds), 1):
            holding.train = rows
            train_round(
                self.model,
                holding,
                self.scaling,
                settings.model_copy(update={"batch_size": min(batch, count)}),
                round_number=number,
                generator=random,
                lessons=lessons,
            )
        return self


def _reset(layer: nn.Module, own: list[nn.Parameter]) -> None:
    if callable(reset := getattr(layer, "reset_parameters", None)):
        reset()
        return
    for parameter in own:
        nn.init.xavier_uniform_(parameter) if parameter.ndim >= 2 else nn.init.zeros_(parameter)
