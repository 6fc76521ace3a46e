"""Permutes and rescales neurons, which changes every weight and no prediction."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from torch import nn

from silomark.attacks.thief import Thief
from silomark.models.weights import Array, Weights
from silomark.training.loop import infer

_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


def _chains(model: nn.Module) -> Iterator[tuple[str, str | None, str]]:
    """Each layer, the BatchNorm after it if any, and the next layer."""
    modules = [(name, m) for name, m in model.named_modules() if isinstance(m, _LAYERS + _NORMS)]
    places = [place for place, (_, module) in enumerate(modules) if isinstance(module, _LAYERS)]
    for first, second in pairwise(places):
        norm = modules[first + 1][0] if second > first + 1 else None
        yield modules[first][0], norm, modules[second][0]


def disguise(thief: Thief, weights: Weights, *, permute: bool, rescale: bool) -> Weights:
    """Try each pair of neighbouring layers, and keep the changes that leave the outputs alone."""
    learner = thief.learner
    sample = thief.sample(learner.holding.train)[:2]

    def outputs(candidate: Weights) -> Array:
        learner.load(candidate)
        return infer(learner.model, sample, classifies=True)

    expected = outputs(weights)
    for layer, norm, following in _chains(learner.model):
        count = len(weights[f"{layer}.weight"])
        after = weights[f"{following}.weight"]
        if after.shape[1] % count:
            continue
        order = thief.random.permutation(count) if permute else np.arange(count)
        factors = np.exp(thief.random.normal(0, 1.5 * rescale, count)).astype(np.float32)
        changed = {}
        for name, array in weights.items():
            owner, _, part = name.rpartition(".")
            if owner in (layer, norm) and array.shape[:1] == (count,):
                scaled = owner == (norm or layer) and part in ("weight", "bias")
                changed[name] = (array[order].T * (factors if scaled else 1)).T
        grouped = after.reshape(len(after), count, -1)[:, order] / factors[:, None]
        candidate = weights | changed | {f"{following}.weight": grouped.reshape(after.shape)}
        if np.allclose(outputs(candidate), expected, rtol=1e-2, atol=1e-3):
            weights = candidate
    return weights
