"""Attacks that need only one copy and some data."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from silomark.attacks.symmetries import disguise
from silomark.attacks.thief import Attack, Thief
from silomark.data.scaling import Scaling
from silomark.models.weights import Array, Weights
from silomark.study.settings import WatermarkSettings
from silomark.training.holdings import Batch
from silomark.training.loop import forward
from silomark.watermark.finished import mark_clear
from silomark.watermark.keygen import new_key


def attacks(thief: Thief, stolen: Weights) -> Iterator[Attack]:
    for rate in (0.001, 0.01, 0.05):
        yield Attack("Fine-tuning", f"5 epochs at {rate}", partial(thief.tuned, stolen, 5, rate))
    decayed = partial(thief.tuned, stolen, 10, 0.01, decay=5e-3)
    yield Attack("Weight decay", "10 epochs at 5e-3", decayed)
    yield Attack("New head", "retrained", partial(_new_head, thief, stolen))
    for share in (0.5, 0.9, 0.95):
        yield Attack("Magnitude pruning", f"{share:.0%}", partial(pruned, thief, stolen, share))
    for share in (0.3, 0.6):
        structured = partial(_without_neurons, thief, stolen, share)
        yield Attack("Structured pruning", f"{share:.0%}, retrained", structured)
    for bits in (8, 4, 2):
        yield Attack("Quantisation", f"{bits} bits", partial(quantised, thief, stolen, bits))
    for size in (0.25, 0.5, 1.0):
        yield Attack("Noise", f"{size} of the weights' size", partial(_noisy, thief, stolen, size))
    for rank in (50, 20, 10):
        yield Attack("Low rank", f"rank {rank}", partial(truncated, thief, stolen, rank))
    for strength in (1.0, 4.0):
        overwritten = partial(_overwritten, thief, stolen, strength)
        yield Attack("Overwriting", f"another key at strength {strength:g}", overwritten)
    for name, permute, rescale in (
        ("Permuting", True, False),
        ("Rescaling", False, True),
        ("Permuting and rescaling", True, True),
    ):
        disguised = partial(disguise, thief, stolen, permute=permute, rescale=rescale)
        yield Attack(name, "neurons and channels", disguised)
    yield Attack("Distillation", "20 epochs", partial(distilled, thief, stolen))


def repaired(thief: Thief, weights: Weights) -> Weights:
    return thief.tuned(weights, epochs=2, rate=0.01)


def _fresh(thief: Thief, weights: Weights, names: list[str]) -> Weights:
    """Start these matrices afresh, as torch would."""

    def drawn(shape: tuple[int, ...]) -> Array:
        bound = float(np.prod(shape[1:])) ** -0.5
        return thief.random.uniform(-bound, bound, shape).astype(np.float32)

    return weights | {name: drawn(weights[name].shape) for name in names}


def _new_head(thief: Thief, weights: Weights) -> Weights:
    return repaired(thief, _fresh(thief, weights, thief.matrices[-1:]))


def pruned(thief: Thief, weights: Weights, share: float) -> Weights:
    return thief.each_matrix(weights, lambda _, w: w * (abs(w) > np.quantile(abs(w), share)))


def _without_neurons(thief: Thief, weights: Weights, share: float) -> Weights:
    def drop(name: str, w: Array) -> Array:
        sizes = np.linalg.norm(w.reshape(len(w), -1), axis=1)
        w[(sizes < np.quantile(sizes, share)) & (name != thief.matrices[-1])] = 0
        return w

    # Pruned again after the repair, which must not grow the neurons back.
    dropped = thief.each_matrix(weights, drop)
    return thief.each_matrix(repaired(thief, dropped), lambda name, w: w * (dropped[name] != 0))


def quantised(thief: Thief, weights: Weights, bits: int) -> Weights:
    """Symmetric, with a step for each neuron."""

    def rounded(_: str, w: Array) -> Array:
        largest = abs(w).max(axis=tuple(range(1, w.ndim)), keepdims=True)
        step = np.maximum(largest, 1e-12) / (2 ** (bits - 1) - 1)
        return np.asarray(np.round(w / step) * step)

    return thief.each_matrix(weights, rounded)


def _noisy(thief: Thief, weights: Weights, size: float) -> Weights:
    return thief.each_matrix(
        weights, lambda _, w: w + thief.random.normal(0, size * w.std(), w.shape)
    )


def truncated(thief: Thief, weights: Weights, rank: int) -> Weights:
    def cut(_: str, w: Array) -> Array:
        left, values, right = np.linalg.svd(w.reshape(len(w), -1), full_matrices=False)
        return np.asarray((left[:, :rank] * values[:rank]) @ right[:rank]).reshape(w.shape)

    return thief.each_matrix(weights, cut)


def _overwritten(thief: Thief, weights: Weights, strength: float) -> Weights:
    key = new_key(weights, thief.matrices, WatermarkSettings(), owner="The thief")
    return mark_clear(weights, key, strength)


def distilled(thief: Thief, weights: Weights) -> Weights:
    """Teach a fresh model the stolen one's answers on the thief's rows."""
    learner = thief.learner
    learner.load(weights)
    teacher, classifies = copy.deepcopy(learner.model).eval(), bool(learner.holding.schema.answers)

    def batch(positions: Array, scaling: Scaling | None) -> Batch:
        x = learner.holding.batch(positions, scaling)[0]
        with torch.no_grad():
            answers = forward(teacher, x, classifies=classifies)
        return x, answers.softmax(dim=1) if classifies else answers

    taught = copy.copy(learner.holding)
    taught.batch = batch  # type: ignore[method-assign]
    student = replace(learner, holding=taught)
    return thief.tuned(_fresh(thief, weights, thief.matrices), 20, 0.05, learner=student)
