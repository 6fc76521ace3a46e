"""Sums and products of shared values (Ben-Or, Goldwasser and Wigderson 1988).

Every party runs in this process, each on its own row of shares. Fewer than `threshold` parties
that follow the protocol learn nothing but what is revealed.
"""

import math
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from silomark.aggregation.sharing.shamir import SECRET, lagrange
from silomark.errors import RangeError, StudyError
from silomark.models.weights import Array

_PRIME = 2**1279 - 1  # Room for a product of nine inputs, with no rounding between the steps.
_FRACTION_BITS = 64
_LARGEST = 2**64
_MOST_PARTIES = 100


def _fixed(values: ArrayLike) -> Array:
    array = np.atleast_1d(np.asarray(values, np.float64))
    if array.ndim > 1 or not np.abs(array).max(initial=0) <= _LARGEST:
        raise RangeError("Share a number or a list of numbers, within ±1.8e19 and without NaN.")
    return np.array([round(math.ldexp(value, _FRACTION_BITS)) for value in array.tolist()], object)


class Committee:
    """Parties that hold values in Shamir shares, and compute on them."""

    def __init__(self, parties: int, threshold: int | None = None) -> None:
        """`threshold` shares reveal a value. A product needs `2 * threshold - 1` parties."""
        self.parties, self.threshold = parties, threshold or (parties + 1) // 2
        if not 2 <= self.threshold <= (parties + 1) // 2 or parties > _MOST_PARTIES:
            raise StudyError(
                f"A committee needs 3 to {_MOST_PARTIES} parties, and a threshold from 2 to half "
                "of them, rounded up."
            )
        self._dealing = self._matrix(range(SECRET, self.threshold - 1), range(parties))

    @staticmethod
    def _matrix(known: Sequence[int], wanted: Sequence[int]) -> Array:
        return np.array(lagrange(known, wanted, _PRIME), object)

    def _split(self, secret: Array) -> Array:
        free = [[secrets.randbelow(_PRIME) for _ in secret] for _ in range(self.threshold - 1)]
        shares: Array = self._dealing @ np.array([secret, *free], object) % _PRIME
        return shares

    def _at_zero(self, rows: Array) -> Array:
        value: Array = self._matrix(range(len(rows)), [SECRET])[0] @ rows % _PRIME
        return value

    def share(self, values: ArrayLike) -> "Shared":
        """One party's input, split among all."""
        shares = self._split(_fixed(values))
        return Shared(self, shares, _FRACTION_BITS, _LARGEST << _FRACTION_BITS)

    def reduce_degree(self, products: Array) -> Array:
        """Each party shares its own product, and combines the shares it is dealt (Gennaro,
        Rabin and Rabin 1998)."""
        dealt = np.stack([self._split(row).ravel() for row in products])
        return self._at_zero(dealt).reshape(products.shape)

    def reveal(self, value: "Shared") -> Array:
        centred = (self._at_zero(value.shares[: self.threshold]) + _PRIME // 2) % _PRIME
        return np.array([(whole - _PRIME // 2) / 2**value.fraction_bits for whole in centred])


@dataclass(frozen=True)
class Shared:
    """A list of numbers that no party knows. It takes `+`, `-` and `*`, also with public ones."""

    __array_ufunc__ = None  # So that `array * shared` comes here too.

    committee: Committee
    shares: Array = field(repr=False)
    """A row for each party."""
    fraction_bits: int = field(repr=False)
    bound: int = field(repr=False)
    """A public limit on the encoded values."""

    def __post_init__(self) -> None:
        if self.bound > _PRIME // 2:
            raise RangeError("The product has too many factors to be exact. Reveal a part first.")

    def _other(self, other: "Shared | ArrayLike") -> "Shared":
        if not isinstance(other, Shared):
            public = _fixed(other)
            shares = np.tile(public % _PRIME, (self.committee.parties, 1))
            other = Shared(self.committee, shares, _FRACTION_BITS, max(map(abs, public), default=0))
        lengths = {self.shares.shape[1], other.shares.shape[1]} - {1}
        if other.committee is not self.committee or len(lengths) > 1:
            raise StudyError("Shared values need the same committee, and the same length or 1.")
        return other

    def __add__(self, other: "Shared | ArrayLike") -> "Shared":
        terms = self, self._other(other)
        bits = max(term.fraction_bits for term in terms)
        first, second = (term.shares << bits - term.fraction_bits for term in terms)
        bound = sum(term.bound << bits - term.fraction_bits for term in terms)
        return Shared(self.committee, (first + second) % _PRIME, bits, bound)

    def __mul__(self, other: "Shared | ArrayLike") -> "Shared":
        factor = self._other(other)
        shares = self.shares * factor.shares % _PRIME
        if isinstance(other, Shared):
            shares = self.committee.reduce_degree(shares)
        bits = self.fraction_bits + factor.fraction_bits
        return Shared(self.committee, shares, bits, self.bound * factor.bound)

    def __neg__(self) -> "Shared":
        return Shared(self.committee, -self.shares % _PRIME, self.fraction_bits, self.bound)

    def __sub__(self, other: "Shared | ArrayLike") -> "Shared":
        return self + -self._other(other)

    def __rsub__(self, other: ArrayLike) -> "Shared":
        return -self + other

    __radd__, __rmul__ = __add__, __mul__

    def sum(self) -> "Shared":
        shares = self.shares.sum(axis=1, keepdims=True) % _PRIME
        return Shared(self.committee, shares, self.fraction_bits, self.bound * self.shares.shape[1])

    def reveal(self) -> Array:
        return self.committee.reveal(self)
