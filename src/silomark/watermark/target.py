"""All that a marking method may do to a model, so that it runs on ciphertext and in the clear."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from silomark.models.weights import Array, Weights


@dataclass(frozen=True, repr=False)
class AffineMap:
    """`w -> keep * w + K M K^T w + shift` at some positions of a tensor, and nowhere else."""

    positions: Array
    keep: float
    basis: Array
    """K, with a row for each position."""
    mix: Array
    """M, square."""
    shift: Array

    def __call__(self, tensor: Array) -> Array:
        result = np.array(tensor, np.float64).reshape(-1)
        w = result[self.positions]
        projected = self.mix @ (w @ self.basis)
        result[self.positions] = self.keep * w + self.basis @ projected + self.shift
        return result.reshape(tensor.shape)

    def window(self, start: int, length: int) -> tuple[Array, Array, Array]:
        """`keep`, K and `shift` for a run of the tensor, filled in between the positions."""
        inside = slice(*np.searchsorted(self.positions, [start, start + length]))
        rows = self.positions[inside] - start
        keep, basis, shift = np.ones(length), np.zeros((length, len(self.mix))), np.zeros(length)
        keep[rows], basis[rows], shift[rows] = self.keep, self.basis[inside], self.shift[inside]
        return keep, basis, shift


class Markable(Protocol):
    """A model that can be changed without being read."""

    def add(self, offsets: Weights) -> None:
        """Add to the named tensors."""

    def transform(self, name: str, step: AffineMap) -> None:
        """Apply `step` to one tensor."""


class ClearModel:
    """Readable tensors, changed in place."""

    def __init__(self, weights: Weights) -> None:
        self.weights = weights

    def add(self, offsets: Weights) -> None:
        for name, offset in offsets.items():
            self.weights[name][...] = self.weights[name] + offset

    def transform(self, name: str, step: AffineMap) -> None:
        self.weights[name][...] = step(self.weights[name])
