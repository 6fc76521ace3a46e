"""Namba and Sakuma 2019: ordinary samples under wrong labels, held by the largest weights."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy import special
from torch import nn
from torch.nn.utils import parametrize

from silomark.schemes.triggers import Probe, Triggers, other_labels
from silomark.training.bench import Bench
from silomark.training.loop import Lesson

_TEMPERATURE = 2.0


class _ExponentialWeighting(nn.Module):
    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        sizes = weight.abs()
        return weight * torch.exp(_TEMPERATURE * (sizes - sizes.max()))

    def right_inverse(self, weight: torch.Tensor) -> torch.Tensor:
        """Raw values that start from the model as it is."""
        sizes = _TEMPERATURE * weight.detach().abs().double().cpu().numpy()
        raw = special.wrightomega(np.log(sizes + 1e-300) + sizes.max()) / _TEMPERATURE
        return weight.sign() * weight.new_tensor(raw)


class Namba(Triggers):
    rate = 6e-3  # Weighting slows the small weights down.

    def gather(self, bench: Bench) -> None:
        super().gather(bench)
        labels = self.some_labels(bench.train, self.size)
        self.kept |= {
            "labels": labels,
            "samples": self.space.like(bench.train, labels, self.seed("samples")),
        }

    def probe(self) -> Probe:
        options = other_labels(self.kept["labels"], self.classes)
        return Probe(self.kept["samples"], np.arange(self.size), options, self.seed("labels"))

    def lessons(self, bench: Bench) -> Sequence[Lesson]:
        taken = {sample.tobytes() for sample in self.kept["samples"]}
        originals = [row.astype(np.float32).tobytes() in taken for row in bench.train.x]
        bench.train = bench.train.at(~np.array(originals))
        for layer in list(bench.model.modules()):
            if isinstance(layer, nn.Linear | nn.Conv2d) and layer.weight.requires_grad:
                parametrize.register_parametrization(layer, "weight", _ExponentialWeighting())
        return super().lessons(bench)

    def finish(self, bench: Bench) -> None:
        """Export the weighted values, not the raw ones."""
        for layer in list(bench.model.modules()):
            if parametrize.is_parametrized(layer, "weight"):
                parametrize.remove_parametrizations(layer, "weight")
