"""Teaches a model fixed answers to fixed inputs, a few at each step."""

import torch
from torch import nn

from silomark.training.loop import Lesson, forward, set_to_train


class Rehearsal(Lesson):
    def __init__(
        self, x: torch.Tensor, y: torch.Tensor, *, batch: int = 32, weight: float = 0.5
    ) -> None:
        self._x, self._y, self._batch, self._weight = x, y, batch, weight

    def prepared(self, x: torch.Tensor) -> torch.Tensor:
        return x

    def loss(self, model: nn.Module) -> torch.Tensor:
        rows = torch.randperm(len(self._y))[: self._batch]
        # As at inference, so that odd inputs leave BatchNorm's statistics alone.
        outputs = forward(model.eval(), self.prepared(self._x[rows]), classifies=True)
        set_to_train(model)
        return self._weight * nn.functional.cross_entropy(outputs, self._y[rows].to(outputs.device))
