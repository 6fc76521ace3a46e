"""DP-SGD (Abadi et al. 2016), as a step of the one training loop."""

import copy
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import nn

from silomark.data.scaling import Scaling
from silomark.data.schema import Array, Schema
from silomark.privacy import noise
from silomark.privacy.clipping import Clipper
from silomark.training.holdings import Holding
from silomark.training.loop import row_losses, set_to_train, suited


def with_noise(tensors: Sequence[torch.Tensor], deviation: float) -> list[torch.Tensor]:
    """Added in float64, and rounded to the tensors' own type."""
    sizes = [tensor.numel() for tensor in tensors]
    uniforms = torch.from_numpy(noise.signed_uniforms(sum(sizes))).to(tensors[0].device)
    normals = uniforms.erfinv_().mul_(deviation * math.sqrt(2))  # Three times SciPy's speed.
    return [
        part.view_as(tensor).add_(tensor).to(tensor.dtype)
        for part, tensor in zip(normals.split(sizes), tensors, strict=True)
    ]


def try_out(model: nn.Module, schema: Schema, x: torch.Tensor) -> None:
    """Refuse a model that cannot be trained privately, before any privacy is spent."""
    model, y = (
        copy.deepcopy(model),
        torch.zeros(len(x), dtype=torch.long if schema.answers else None),
    )
    set_to_train(model)
    with torch.random.fork_rng(devices=[]):
        clipper = Clipper(model, row_losses(model, schema, None), 1.0)
        clipper.total(suited(model, x), y, suited(model, torch.ones(len(x))))


class PrivateDescent:
    """Draws units by Poisson sampling. A patient counts as the mean of its rows' gradients."""

    def __init__(
        self,
        model: nn.Module,
        holding: Holding,
        scaling: Scaling | None,
        class_weights: Sequence[float] | None,
        *,
        steps: int,
        clip: float,
        multiplier: float,
    ) -> None:
        """`steps` make one epoch."""
        self._model, self._holding, self._scaling = model, holding, scaling
        self._clipper = Clipper(model, row_losses(model, holding.schema, class_weights), clip)
        self._steps, self._deviation = steps, clip * multiplier
        self._units, self._weights = holding.units(holding.train)
        self._count = int(self._units.max()) + 1

    def batches(self) -> Iterator[Array]:
        """Places among the training rows. A batch may be empty."""
        for _ in range(self._steps):
            yield np.flatnonzero((noise.uniforms(self._count) < 1 / self._steps)[self._units])

    def backward(self, batch: Array) -> None:
        trained = self._clipper.trained
        sums = [torch.zeros_like(parameter) for parameter in trained] if not len(batch) else []
        if len(batch):
            x, y = self._holding.batch(self._holding.train[batch], self._scaling)
            weights = torch.from_numpy(self._weights[batch]).to(trained[0])
            sums = self._clipper.total(suited(self._model, x), y.to(weights.device), weights)
        # Over the expected size of a batch: its real size is private.
        for parameter, total in zip(trained, with_noise(sums, self._deviation), strict=True):
            parameter.grad = total.mul_(self._steps / self._count)
