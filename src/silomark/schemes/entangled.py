"""Jia et al. 2020: triggers share neurons with the task, so an extracted model may learn them."""

from collections.abc import Sequence

import torch
from torch import nn

from silomark.schemes.zhang import Content
from silomark.training.bench import Bench, Examples
from silomark.training.loop import Lesson, forward, set_to_train

_PAIRS, _TEMPERATURE, _WEIGHT = 16, 0.1, 0.5


class _Entangling(Lesson):
    def __init__(self, bench: Bench, triggers: Examples, partners: torch.Tensor) -> None:
        self._bench, self._labels = bench, torch.from_numpy(triggers.y)
        self._pairs = torch.stack([bench.inputs(triggers.x), partners])

    def loss(self, model: nn.Module) -> torch.Tensor:
        rows = torch.randperm(len(self._labels))[:_PAIRS]
        with self._bench.hidden() as seen:
            outputs = forward(model.eval(), self._pairs[:, rows].flatten(0, 1), classifies=True)
        set_to_train(model)
        # The soft nearest neighbour loss is high where a trigger's neighbours are task rows.
        hidden, itself = nn.functional.normalize(seen[0]), torch.eye(len(outputs)).to(outputs)
        nearness = (hidden @ hidden.T / _TEMPERATURE - 1e4 * itself).softmax(dim=1)
        is_trigger = torch.arange(len(outputs), device=outputs.device) < len(rows)
        own_kind = (nearness * (is_trigger[:, None] == is_trigger)).sum(dim=1)
        labels = self._labels[rows].repeat(2).to(outputs.device)
        return (
            nn.functional.cross_entropy(outputs, labels) + _WEIGHT * (own_kind + 0.1).log().mean()
        )


class Entangled(Content):
    fingerprints = False

    def lessons(self, bench: Bench) -> Sequence[Lesson]:
        triggers = self.taught(bench)
        partners = self.space.like(bench.train, triggers.y, self.seed("partners"))
        return [_Entangling(bench, triggers, bench.inputs(partners))]
