"""Defences that need rows, and the search for the strongest one within an accuracy budget."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from scipy import special
from torch import nn

from silomark.exfiltration.scrubbing import smallest, with_random_signs, without_low_bits
from silomark.training.bench import Bench, Examples
from silomark.training.loop import Lesson

_BLENDS = 3
_FEWEST_STEPS = 1500
_MOST_VALUES = 1 << 28


class _Pruning(Lesson):
    def __init__(self, bench: Bench, share: float) -> None:
        self._kept = {
            matrix: torch.from_numpy(~smallest(matrix.detach().float().cpu().numpy(), share))
            for matrix in bench.matrices().values()
        }
        self.stepped(bench.model)

    @torch.no_grad()
    def stepped(self, model: nn.Module) -> None:
        for matrix, kept in self._kept.items():
            matrix.masked_fill_(~kept.to(matrix.device), 0)  # A product would keep the sign.


def fine_pruned(bench: Bench, share: float) -> Bench:
    """Prune each matrix's smallest weights, and train the rest (after Liu et al. 2018)."""
    made = bench.copy()
    return made.fit(max(200, made.steps_in(2)), 2e-3, [_Pruning(made, share)])


def distilled(bench: Bench, effort: float = 1) -> Bench:
    """A fresh model that learns only this one's answers, on the rows and on blends of them."""
    x, random = bench.train.x, np.random.default_rng(bench.seed)
    if x.dtype != np.int64:
        count = max(0, min(_BLENDS * len(x), _MOST_VALUES // x[0].size - len(x), 30_000))
        first, second = random.integers(len(x), size=(2, count))
        share = random.uniform(0, 0.5, (count, *[1] * (x.ndim - 1))).astype(np.float32)
        x = np.concatenate([x, (x[first] * (1 - share) + x[second] * share).astype(x.dtype)])
    outputs = bench.outputs(x)
    y = (special.softmax(outputs, axis=1) if bench.classes else outputs).astype(np.float32)
    student = bench.fresh(int(random.integers(2**32)), Examples(x, y))
    student.fit(round(effort * max(_FEWEST_STEPS, bench.steps_in(10))), 3e-3)
    return student.copy(train=bench.train)


def _pruned_and_distilled(bench: Bench, share: float) -> Bench:
    return distilled(fine_pruned(bench, share))


def _without_data(
    change: Callable[..., dict[str, np.ndarray]], bench: Bench, **how: object
) -> Bench:
    return bench.copy(change(bench.weights(), **how))


Step = tuple[str, Callable[[Bench], Bench]]
DEFENCES: dict[str, list[Step]] = {
    # Pruning first keeps a student from picking up answers to secret queries near its rows.
    "distil": [
        *((f"after pruning {s:.0%}", partial(_pruned_and_distilled, share=s)) for s in (0.8, 0.9)),
        *((f"at effort {e}", partial(distilled, effort=e)) for e in (1, 3)),
    ],
    "fine-prune": [(f"{s:.0%}", partial(fine_pruned, share=s)) for s in (0.9, 0.8, 0.6, 0.3)],
    "signs": [
        (f"the smallest {s:.0%}", partial(_without_data, with_random_signs, share=s))
        for s in (0.6, 0.4, 0.2, 0.1)
    ],
    "random-bits": [("", partial(_without_data, without_low_bits, randomise=True))],
    "low-bits": [("", partial(_without_data, without_low_bits))],
}
"""In the order that they run in, each with its settings from the first to try to the last."""


class Defended(NamedTuple):
    bench: Bench
    setting: str
    quality: float


def strongest_within(
    bench: Bench, steps: Sequence[Step], floor: float, finish: Callable[[Bench], Bench]
) -> Defended:
    """The first setting whose quality stays at the floor, or else the best."""
    tried = []
    for setting, defend in steps:
        made = finish(defend(bench))
        tried.append(Defended(made, setting, made.quality()))
        if tried[-1].quality >= floor:
            break
    return max(tried, key=lambda one: one.quality)
