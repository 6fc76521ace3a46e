"""The sum as the coordinator holds it: exact, and under a pad that only sites can remove."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Self

import numpy as np
from pydantic import Field

from silomark.aggregation.base import Gathering, Spoilt
from silomark.aggregation.sharing.fixed import FixedPoint
from silomark.aggregation.sharing.rings import Ring, Words
from silomark.errors import ModelError
from silomark.identity import Bytes32
from silomark.models.layout import Layout
from silomark.models.weights import Weights
from silomark.study.settings import MAX_SITES
from silomark.watermark.target import AffineMap
from silomark.wire import Header, read_header

MOST_GAIN = 8.0
"""Past this, sites that dropped out took too much of the precision with them."""


class Padding(Header):
    """Comes before a padded sum, and says how to read it."""

    session: Bytes32
    part: int = Field(ge=0)
    included: str = Field(pattern=r"^[01]+$", max_length=MAX_SITES)
    """For each site in the session, whether its part is in the sum."""
    gain: float = Field(ge=1, le=MOST_GAIN)
    """Makes up for the rows of the sites that dropped out after the shares were set."""


class PaddedSum:
    def __init__(self, layout: Layout, ring: Ring, chunks: list[Words], padding: Padding) -> None:
        self._fixed, self._ring = FixedPoint(layout), ring
        self._chunks, self._padding = chunks, padding
        # Half of the free range is for marks, and half for one copy's fingerprint.
        self._room = self._room_for_a_copy = layout.weight_limit / 2

    @classmethod
    def restore(cls, layout: Layout, ring: Ring, frames: Iterator[bytes]) -> Self:
        padding = read_header(frames, Padding)
        chunks = [ring.read(frames, length).copy() for length in FixedPoint(layout).lengths]
        return cls(layout, ring, chunks, padding)

    def _encoded(self, offsets: Weights) -> Iterator[Words]:
        return map(self._ring.embed, self._fixed.encode(offsets, 1 / self._padding.gain))

    def add(self, offsets: Weights) -> None:
        self._room = self._fixed.check_offsets(offsets, self._room)
        for chunk, words in zip(self._chunks, self._encoded(offsets), strict=True):
            self._ring.add(chunk, words)

    def transform(self, name: str, step: AffineMap) -> None:
        raise ModelError('A projection mark needs mode = "ckks". Set it under [aggregation].')

    def export(self, offsets: Weights | None = None) -> Iterator[bytes]:
        yield self._padding.frame()
        if offsets is None:
            yield from (chunk.tobytes() for chunk in self._chunks)
            return
        self._fixed.check_offsets(offsets, self._room_for_a_copy)
        for chunk, words in zip(self._chunks, self._encoded(offsets), strict=True):
            self._ring.add(words, chunk)
            yield words.tobytes()


class Totals:
    """All the parts of one attempt as one row of chunks, until they become its sums."""

    def __init__(self, gathering: Gathering, ring: Ring) -> None:
        self._gathering, self._ring = gathering, ring
        self._by_part = [FixedPoint(layout).lengths for layout in gathering.layouts]
        self.lengths = [length for lengths in self._by_part for length in lengths]
        self.chunks = [np.zeros(length, np.uint32) for length in self.lengths]

    def _gain(self, included: Iterable[str]) -> float:
        return self._gathering.attempt.total_rows / sum(
            map(self._gathering.rows.__getitem__, included)
        )

    def check(self, included: Sequence[str]) -> None:
        """Give up on a sum that too few could reveal, or that would be too coarse."""
        if len(included) < self._gathering.threshold or self._gain(included) > MOST_GAIN:
            raise Spoilt

    def sums(
        self, session: bytes, sites: Sequence[str], included: Sequence[str]
    ) -> list[PaddedSum]:
        flags = "".join("01"[site in included] for site in sites)
        chunks, sums = iter(self.chunks), []
        for part, (layout, lengths) in enumerate(
            zip(self._gathering.layouts, self._by_part, strict=True)
        ):
            gain = 1.0 if layout.is_exact else self._gain(included)
            padding = Padding(session=session, part=part, included=flags, gain=gain)
            sums.append(PaddedSum(layout, self._ring, [next(chunks) for _ in lengths], padding))
        return sums
