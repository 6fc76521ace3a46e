"""What a thief has to work with: one site's rows, and the means to train."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from silomark.models.weights import Weights
from silomark.training.importance import BATCH_ROWS, SAMPLE_ROWS, sensitivities
from silomark.training.learner import Learner


@dataclass(frozen=True)
class Attack:
    name: str
    setting: str
    run: Callable[[], Weights]
    insider: bool = False
    """Whether it needs a site that kept every round's copy."""
    culprits: int = 1
    """How many sites take part, counted from the thief's own."""


class Thief:
    def __init__(self, learner: Learner, matrices: list[str]) -> None:
        self.learner, self.matrices = learner, matrices
        self.random = np.random.default_rng(learner.study.seed)

    def each_matrix(self, weights: Weights, change: Callable[[str, Any], Any]) -> Weights:
        return weights | {
            name: change(name, weights[name].astype(np.float32)).astype(np.float32)
            for name in self.matrices
        }

    def current(self) -> Weights:
        return {name: array.copy() for name, array in self.learner.weights().items()}

    def tuned(
        self,
        weights: Weights,
        epochs: int,
        rate: float,
        *,
        decay: float = 0.0,
        learner: Learner | None = None,
    ) -> Weights:
        """Train on the thief's rows by SGD, at a rate that falls to zero."""
        learner = learner or self.learner
        recipe = {"optimizer": "sgd", "schedule": "cosine", "momentum": 0.9, "proximal": 0.0}
        plan = {"rounds": epochs, "local_epochs": 1, "learning_rate": rate, "weight_decay": decay}
        training = learner.study.training.model_copy(update=recipe | plan)
        tuning = replace(learner, study=learner.study.model_copy(update={"training": training}))
        tuning.load(weights)
        for epoch in range(1, epochs + 1):
            tuning.train(epoch)
        return self.current()

    def sample(self, positions: Any) -> list[torch.Tensor]:
        chosen = positions[:: -(-len(positions) // SAMPLE_ROWS)]
        batches = np.array_split(chosen, -(-len(chosen) // BATCH_ROWS))
        return [self.learner.holding.batch(batch, self.learner.scaling)[0] for batch in batches]

    def idle(self, weights: Weights, share: float) -> Weights:
        """Mask the share of each matrix that matters least on the thief's rows."""
        self.learner.load(weights)
        found = sensitivities(self.learner.model, self.sample(self.learner.holding.train))
        return {name: array <= np.quantile(array, share) for name, array in found.items()}
