"""Which weights matter most to a model's outputs. A thief cannot spoil these for free."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import nn

from silomark.models.weights import Weights
from silomark.training.loop import forward

IMPORTANT_SHARE = 0.3
SAMPLE_ROWS, BATCH_ROWS = 512, 8


def sensitivities(model: nn.Module, inputs: Iterable[torch.Tensor]) -> Weights:
    """For each weight of each matrix, the squared gradient of random mixes of the outputs."""
    matrices = {name: p.requires_grad_() for name, p in model.named_parameters() if p.ndim >= 2}
    totals = {name: torch.zeros_like(matrix) for name, matrix in matrices.items()}
    generator = torch.Generator().manual_seed(0)
    model.eval()
    for x in inputs:
        outputs = forward(model, x, classifies=True)
        mix = torch.randn(outputs.shape, generator=generator).to(outputs)
        found = torch.autograd.grad(outputs, list(matrices.values()), mix, materialize_grads=True)
        for total, gradient in zip(totals.values(), found, strict=True):
            total.addcmul_(gradient, gradient)
    return {name: total.nan_to_num().float().cpu().numpy() for name, total in totals.items()}


def important(sensitivity: Weights, share: float = IMPORTANT_SHARE) -> Weights:
    """Mask the most sensitive share of each matrix."""
    return {name: array >= np.quantile(array, 1 - share) for name, array in sensitivity.items()}
