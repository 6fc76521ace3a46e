"""Shamir's secret sharing (1979) of whole vectors. The secret lies at 0, and party i's at i + 1."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from silomark import keystream
from silomark.aggregation.sharing.rings import FIELD, PRIME, Words

SECRET = -1
"""The secret's place among the parties' numbers."""
SEED_WORDS = 16
# A word times an 11-bit piece, summed over 1,024 parties, is still exact in a float64.
_PIECE_BITS = 11


def lagrange(known: Sequence[int], wanted: Sequence[int], prime: int) -> list[list[int]]:
    """The matrix from a polynomial's values at the `known` parties to those at the `wanted`."""
    inverse = cache(lambda value: pow(value, -1, prime))
    weights = [inverse(math.prod(x - y for y in known if y != x)) for x in known]
    wholes = [math.prod(at - x for x in known) % prime for at in wanted]
    return [
        [
            whole * weight * inverse(at - x) % prime if whole else int(x == at)
            for x, weight in zip(known, weights, strict=True)
        ]
        for at, whole in zip(wanted, wholes, strict=True)
    ]


class Interpolation:
    """Lagrange's matrix for vectors of words, as products that BLAS makes without rounding."""

    def __init__(self, known: Sequence[int], wanted: Sequence[int]) -> None:
        matrix = np.array(lagrange(known, wanted, PRIME), np.int64)
        pieces = [matrix >> place * _PIECE_BITS & (1 << _PIECE_BITS) - 1 for place in (2, 1, 0)]
        self._pieces = np.array(pieces, np.float64)

    def __call__(self, values: Words) -> Words:
        """Takes a row for each known party, and gives a row for each wanted one."""
        exact = values.astype(np.float64)
        total = np.zeros((self._pieces.shape[1], values.shape[1]), np.uint64)
        for piece in self._pieces:
            total <<= np.uint64(_PIECE_BITS)
            total += (piece @ exact).astype(np.uint64)
            total -= total // np.uint64(PRIME) * np.uint64(PRIME)  # Faster than NumPy's %.
        return total.astype(np.uint32)


def split(secret: Words, parties: int, threshold: int) -> Words:
    """A share a row. Any `threshold` of them give the secret, and fewer say nothing about it."""
    stream = keystream.Stream(keystream.fresh_seed())
    # Uniform values at t - 1 points pick the polynomial as uniform coefficients would.
    free = FIELD.draw(stream, (threshold - 1) * len(secret)).reshape(-1, len(secret))
    return Interpolation(range(SECRET, threshold - 1), range(parties))(np.vstack([secret, free]))


def rebuild(parties: Sequence[int], shares: Words) -> Words:
    secret: Words = Interpolation(parties, [SECRET])(shares)[0]
    return secret


def seed_to_words(seed: bytes) -> Words:
    return np.frombuffer(seed, "<u2").astype(np.uint32)


def words_to_seed(words: Words) -> bytes:
    return words.astype("<u2").tobytes()
