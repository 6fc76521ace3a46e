"""Attacks by a site that kept every round's copy, and may have cheated to get it."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from silomark.attacks.anyone import repaired, truncated
from silomark.attacks.thief import Attack, Thief
from silomark.models.weights import Array, Weights


@dataclass(frozen=True, repr=False)
class Hoard:
    start: Weights
    copies: list[Weights]
    """The thief's, in order. The last is the final model."""
    finals: list[Weights]
    """The thief's final copy, and then those of sites that would collude."""


def attacks(thief: Thief, hoard: Hoard, doctored: Callable[[], Weights]) -> Iterator[Attack]:
    """`doctored` runs the study with the thief cheating, and returns its final copy."""
    attack = partial(Attack, insider=True)
    start, copies, last = hoard.start, hoard.copies, hoard.copies[-1]
    grown, middle = math.ceil(len(copies) / 3), copies[(len(copies) - 1) // 2]

    def mix(*terms: tuple[float, Weights]) -> Callable[[], Weights]:
        return partial(_mixed, thief, last, terms)

    def mean(models: Sequence[Weights]) -> Callable[[], Weights]:
        return mix(*((1 / len(models), model) for model in models))

    yield attack("An early copy", "the first", mix((1, copies[0])))
    yield attack("An early copy", "from halfway", mix((1, middle)))
    for count in sorted({min(len(copies), count) for count in (2, 10, len(copies))}):
        yield attack("Averaging", f"its last {count} copies", mean(copies[-count:]))
    cut = f"its last {len(copies[-10:])} copies, then rank 20"
    yield attack("Averaging", cut, lambda: truncated(thief, mean(copies[-10:])(), 20))
    for name, early in (("its first copy", copies[0]), ("the grown mark", copies[grown - 1])):
        subtracted = mix((1, last), (-1, early), (1, start))
        yield attack("Subtracting", name, subtracted)
        yield attack(
            "Subtracting", f"{name}, retrained", partial(_then_repaired, thief, subtracted)
        )
    yield attack("Extrapolating", "forwards from halfway", mix((2, last), (-1, middle)))
    yield attack("Extrapolating", "backwards from halfway", mix((3, middle), (-2, last)))
    # The first copy holds 1/grown of the mark, so this many of it would cancel the whole.
    yield attack(
        "Extrapolating", "the mark's growth", mix((1, last), (-grown, copies[0]), (grown, start))
    )
    for share, factor in ((0.3, 1.0), (0.3, 3.0), (0.6, 1.0)):
        reversed_ = partial(reverse_idle, thief, last, start, share, factor)
        yield attack("Reversing idle weights", f"{share:.0%}, {factor:g} times", reversed_)
    for share in (0.7, 0.95):
        reset = partial(_then_repaired, thief, partial(reverse_idle, thief, last, start, share, 0))
        yield attack("Resetting idle weights", f"{share:.0%}, retrained", reset)
    for size in (3.0, 30.0):
        yield attack(
            "Drowning idle weights", f"10%, {size:g} times", partial(_drown, thief, last, size)
        )
    yield attack("Doctoring", "its uploads and the pilot", doctored)
    for count in range(2, len(hoard.finals) + 1):
        yield attack(
            "Colluding", f"{count} sites average", mean(hoard.finals[:count]), culprits=count
        )


def _mixed(thief: Thief, base: Weights, terms: Sequence[tuple[float, Weights]]) -> Weights:
    """Mix all that is trained. Running statistics come from the first term, and stay valid."""
    trained = [name for name, _ in thief.learner.model.named_parameters() if name in terms[0][1]]
    mixed = {
        name: np.sum([factor * model[name].astype(np.float32) for factor, model in terms], axis=0)
        for name in trained
    }
    return base | terms[0][1] | mixed


def _then_repaired(thief: Thief, attack: Callable[[], Weights]) -> Weights:
    return repaired(thief, attack())


def reverse_idle(
    thief: Thief, weights: Weights, start: Weights, share: float, factor: float
) -> Weights:
    """An idle weight has moved from the start by little but the marks, so move it back, or past."""
    idle = thief.idle(weights, share)
    return thief.each_matrix(
        weights, lambda name, w: np.where(idle[name], start[name] - factor * (w - start[name]), w)
    )


def _drown(thief: Thief, weights: Weights, size: float) -> Weights:
    idle = thief.idle(weights, 0.1)

    def drowned(name: str, w: Array) -> Array:
        return np.asarray(w + idle[name] * thief.random.normal(0, size * w.std(), w.shape))

    return thief.each_matrix(weights, drowned)
