"""Trees whose splits are chosen by the exponential mechanism (Friedman and Schuster 2010)."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from silomark.errors import PrivacyError
from silomark.estimators.base import Bounds, PrivateClassifier
from silomark.models.weights import Array
from silomark.privacy import noise
from silomark.privacy.mechanisms import exponential, laplace

_BINS = 16
_MOST_DEPTH = 12


def _binned(unit: Array) -> Array:
    return np.asarray((unit + 1) * (_BINS / 2), np.int64).clip(max=_BINS - 1)


@dataclass(frozen=True)
class _Tree:
    """A full tree, so that its shape tells nothing. A level has a split for each of its nodes."""

    levels: list[Array]
    chances: Array

    def __call__(self, bins: Array) -> Array:
        nodes = np.zeros(len(bins), np.int64)
        for splits in self.levels:
            nodes = _descend(bins, nodes, splits)
        return np.asarray(self.chances[nodes])


def _descend(bins: Array, nodes: Array, splits: Array) -> Array:
    columns, cuts = np.divmod(splits[nodes], _BINS - 1)
    return np.asarray(2 * nodes + (bins[np.arange(len(bins)), columns] > cuts))


def _grow(bins: Array, codes: Array, classes: int, depth: int, epsilon: float) -> _Tree:
    """A level's nodes hold different rows, so each level spends its share of epsilon once."""
    share, nodes, levels = epsilon / (depth + 0.5), np.zeros(len(bins), np.int64), []
    cells = (np.arange(bins.shape[1]) * _BINS + bins) * classes + codes[:, None]
    for level in range(depth):
        splits = []
        for node in range(2**level):
            counts = np.bincount(
                cells[nodes == node].ravel(), None, bins.shape[1] * _BINS * classes
            )
            left = counts.reshape(-1, _BINS, classes).cumsum(axis=1)
            correct = left[:, :-1].max(axis=2) + (left[:, -1:] - left[:, :-1]).max(axis=2)
            # A row moves every score the same way, by 1 at most, which halves the sensitivity.
            splits.append(exponential(correct, sensitivity=0.5, epsilon=share))
        levels.append(np.array(splits))
        nodes = _descend(bins, nodes, levels[-1])
    exact = np.bincount(nodes * classes + codes, None, 2**depth * classes).reshape(-1, classes)
    counts = laplace(exact, sensitivity=1, epsilon=share / 2)
    # Each node leans on its parent by as much as its own counts are noise.
    chances = np.full((1, classes), 1 / classes)
    for level in range(depth + 1):
        held = counts.reshape(2**level, -1, classes).sum(axis=1).clip(0)
        held += np.repeat(chances, len(held) // len(chances), axis=0) * (1 + 4 / share)
        chances = held / held.sum(axis=1, keepdims=True)
    return _Tree(levels, chances)


class _Trees(PrivateClassifier):
    max_depth: int | None

    def _fit(self, X: ArrayLike, y: ArrayLike, trees: int | None) -> Self:
        unit, codes = self._labelled(X, y)
        evidence = len(unit) * min(self.epsilon, 10) / math.log(unit.shape[1] * _BINS)
        trees = trees or int(np.clip(math.sqrt(min(evidence, len(unit)) / 100), 1, 30))
        depth = self.max_depth or int(np.clip(math.log(evidence / trees / 2 + 1, 3.5), 1, 7))
        if not 0 < depth <= _MOST_DEPTH or trees < 1:
            raise PrivacyError(f"Use a max_depth from 1 to {_MOST_DEPTH}, and at least one tree.")
        # Each row goes to one tree, so every tree may spend the whole of epsilon.
        bins, homes = _binned(unit), (noise.uniforms(len(unit)) * trees).astype(np.int64)
        self.trees_ = [
            _grow(
                bins[homes == tree], codes[homes == tree], len(self.classes_), depth, self.epsilon
            )
            for tree in range(trees)
        ]
        return self

    def _scores(self, unit: Array) -> Array:
        bins = _binned(unit)
        return np.asarray(sum(tree(bins) for tree in self.trees_) / len(self.trees_))

    def predict_proba(self, X: ArrayLike) -> Array:
        return self._scores(self._inputs(X))


class DecisionTreeClassifier(_Trees):
    def __init__(
        self,
        *,
        epsilon: float = 1.0,
        bounds: Bounds = None,
        classes: ArrayLike | None = None,
        max_depth: int | None = None,
    ) -> None:
        """Left out, `max_depth` follows from epsilon and the number of rows."""
        self.epsilon, self.bounds, self.classes = epsilon, bounds, classes
        self.max_depth = max_depth

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        return self._fit(X, y, 1)


class RandomForestClassifier(_Trees):
    def __init__(
        self,
        *,
        epsilon: float = 1.0,
        bounds: Bounds = None,
        classes: ArrayLike | None = None,
        max_depth: int | None = None,
        n_estimators: int | None = None,
    ) -> None:
        """Left out, `max_depth` and `n_estimators` follow from epsilon and the number of rows."""
        self.epsilon, self.bounds, self.classes = epsilon, bounds, classes
        self.max_depth, self.n_estimators = max_depth, n_estimators

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        return self._fit(X, y, self.n_estimators)
