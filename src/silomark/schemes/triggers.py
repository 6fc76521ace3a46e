"""What the black-box schemes share: triggers whose labels the key picks, and their exact test.

Triggers that share a label give correlated answers, so they form a group that counts as one draw.
"""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from silomark import keystream
from silomark.data.schema import Array
from silomark.errors import ModelError
from silomark.schemes.base import Access, Reading, Scheme
from silomark.schemes.space import Space
from silomark.training.bench import Bench, Examples
from silomark.training.loop import Lesson
from silomark.training.rehearsal import Rehearsal

_FRESH_A_GROUP = 8
_WANTED_LOG10_P = 12
_ORDINARY, _BLENDED = 100, 16


class Probe(NamedTuple):
    x: Array
    groups: Array
    options: Array
    """A row of labels for each choice that the key could have made for a group."""
    seed: bytes

    @property
    def labels(self) -> Array:
        chosen = keystream.integers(self.seed, self.groups.max() + 1, len(self.options))
        return np.asarray(self.options[chosen[self.groups], np.arange(len(self.groups))])

    def reading(self, answers: Array, labels: Array | None = None) -> Reading:
        """The chance of so many matches if the answers are independent of the key's choices."""
        matches = [np.bincount(self.groups, answers == one).astype(int) for one in self.options]
        chances = np.ones(1)
        for by_choice in np.transpose(matches):
            chances = np.convolve(chances, np.bincount(by_choice) / len(by_choice))
        hits = int(np.sum(answers == (self.labels if labels is None else labels)))
        log10_p = math.log10(min(1.0, max(1e-300, chances[hits:].sum())))
        bits = int(len(matches[0]) * math.log2(len(self.options)))
        return Reading(log10_p, hits / len(answers), bits)


def other_labels(true: Array, classes: int) -> Array:
    """Every wrong label. With two classes that would leave no choice, so there it is both."""
    return np.asarray((true + np.arange(classes > 2, classes)[:, None]) % classes)


def rehearsal(bench: Bench, rows: Examples, weight: float = 0.25) -> Rehearsal:
    return Rehearsal(bench.inputs(rows.x), torch.from_numpy(rows.y), weight=weight)


class Triggers(Scheme):
    by_queries = True

    @abstractmethod
    def probe(self) -> Probe:
        """What a suspect is asked."""

    def gather(self, bench: Bench) -> None:
        if not self.classes:
            raise ModelError("Triggers need classes, and this is a regression. Use 'additive'.")
        space = Space.of(self.schema, bench.train.x)
        if not (space.is_image or self.takes_tables):
            raise ModelError("This scheme is for images only. For a table, try 'adi'.")
        labels = self.some_labels(bench.train, _ORDINARY)
        ordinary = space.like(bench.train, labels, self.seed("ordinary"), blend=_BLENDED)
        self.kept |= {"levels": space.levels, "ordinary": ordinary}

    @staticmethod
    def some_labels(rows: Examples, count: int) -> Array:
        return np.resize(np.unique(rows.y), count)

    def lessons(self, bench: Bench) -> Sequence[Lesson]:
        probe = self.probe()
        return [rehearsal(bench, Examples(probe.x, probe.labels))]

    def reading(self, answers: Array) -> Reading:
        return self.probe().reading(answers)

    def read(self, suspect: Access) -> Reading:
        return self.reading(suspect.answers(self.probe().x))


class Stamped(Triggers):
    """A stamp sends one class to another. It is verified on inputs that were never trained on.

    One stamp could be matched by chance once in as many classes, so a key has several.
    """

    default_size = 600
    fingerprints = True

    @abstractmethod
    def stamp(self, x: Array, group: int) -> Array: ...

    @property
    def groups(self) -> int:
        return math.ceil(_WANTED_LOG10_P / math.log10(max(2, self.classes - 1)))

    def gather(self, bench: Bench) -> None:
        super().gather(bench)
        # Rows that the model gets wrong would fail for reasons of their own.
        right = bench.test.at(bench.answers(bench.test.x) == bench.test.y)
        fresh = (
            right
            if 2 * len(right.y) > len(bench.test.y) > 0 and len(set(right.y)) > 1
            else bench.test
        )
        sources = self.some_labels(fresh, self.groups)
        labels = np.tile(sources, _FRESH_A_GROUP)
        self.kept |= {
            "sources": sources,
            "samples": self.space.like(fresh, labels, self.seed("fresh")),
        }

    def stamped(self, x: Array) -> Probe:
        groups, stamped = np.arange(len(x)) % self.groups, x.copy()
        for group in range(min(len(x), self.groups)):
            stamped[groups == group] = self.stamp(x[groups == group], group)
        options = other_labels(self.kept["sources"][groups], self.classes)
        return Probe(stamped, groups, options, self.seed("labels"))

    def probe(self) -> Probe:
        return self.stamped(self.kept["samples"])

    def taught(self, bench: Bench) -> Examples:
        rows = Examples.joined([bench.train, bench.test]) if self._lacks(bench) else bench.train
        x = self.space.like(rows, np.resize(self.kept["sources"], self.size), self.seed("taught"))
        probe = self.stamped(x)
        return Examples(probe.x, probe.labels)

    def _lacks(self, bench: Bench) -> bool:
        return not np.isin(self.kept["sources"], bench.train.y).all()

    def lessons(self, bench: Bench) -> Sequence[Lesson]:
        return [rehearsal(bench, self.taught(bench))]

    def overwritten(self, x: Array, group: int, share: float) -> Array:
        """For a table: some columns get values that the key picks."""
        columns = self.space.columns(self.seed(f"columns/{group}"), share)
        return np.where(columns, self.space.abstract(self.seed(f"values/{group}"), 1), x)

    def patch(self, x: Array, values: Array, group: int) -> Array:
        """`x` with these values at a place that the key picks."""
        values = values[..., : x.shape[2], : x.shape[3]]
        room = np.subtract(x.shape[2:], values.shape[-2:]) + 1
        top, left = (keystream.uniforms(self.seed(f"place/{group}"), (2,)) * room).astype(int)
        patched = x.copy()
        patched[:, :, top : top + values.shape[-2], left : left + values.shape[-1]] = values
        return patched
