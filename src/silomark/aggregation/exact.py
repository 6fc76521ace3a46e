"""Exact sums of integers under any mode.

CKKS blurs every value by a share of the largest beside it, so integers travel as small limbs,
which survive rounding.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from silomark.aggregation.base import Part, SiteSide
from silomark.errors import RangeError
from silomark.models.layout import Layout, Role, TensorSpec

_LIMB_BYTES = 3
_LIMB_BITS = 8 * _LIMB_BYTES
_PLACES = 256 ** np.arange(_LIMB_BYTES)


@dataclass(frozen=True)
class Integers:
    """The shape of a list of integers, each below `2**bits` in size."""

    count: int
    bits: int

    @property
    def _limbs(self) -> int:
        return self.bits // _LIMB_BITS + 1

    @property
    def layout(self) -> Layout:
        shape = (self.count, self._limbs)
        return Layout((TensorSpec("limbs", shape, np.dtype(np.int64), Role.BUFFER),), is_exact=True)

    def part(self, values: Sequence[int]) -> Part:
        if any(value.bit_length() > self.bits for value in values):
            raise RangeError("A statistic is too large to sum exactly. Rescale that column.")
        width = self._limbs * _LIMB_BYTES
        packed = b"".join(abs(value).to_bytes(width, "little") for value in values)
        limbs = np.frombuffer(packed, np.uint8).reshape(self.count, -1, _LIMB_BYTES) @ _PLACES
        limbs[[value < 0 for value in values]] *= -1
        return Part({"limbs": limbs}, self.layout)

    def open(self, side: SiteSide, chunks: Iterator[bytes]) -> list[int]:
        limbs = side.open(chunks, self.layout)["limbs"]
        places = np.array([1 << _LIMB_BITS * place for place in range(self._limbs)], object)
        totals: list[int] = (limbs.astype(object) @ places).tolist()
        return totals
