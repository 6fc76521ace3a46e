"""Arithmetic on vectors of 32-bit words: modulo 2^32 for masks, and modulo a prime for shares."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from silomark import keystream
from silomark.errors import ProtocolError
from silomark.wire import next_frame

Words = NDArray[np.uint32]
Signed = NDArray[np.int32]

Signs = list[tuple[keystream.Stream, int]]
"""Streams, and whether each is added or subtracted."""

PRIME = 2**32 - 5
_GAP = np.uint32(2**32 - PRIME)


class Ring:
    """The integers modulo 2^32. Sums are made in place."""

    def embed(self, values: Signed) -> Words:
        return values.view(np.uint32)

    def signed(self, words: Words) -> Signed:
        return words.view(np.int32)

    def add(self, total: Words, words: Words, sign: int = 1) -> None:
        (np.add if sign > 0 else np.subtract)(total, words, out=total)

    def draw(self, stream: keystream.Stream, count: int) -> Words:
        return np.frombuffer(stream.read(4 * count), "<u4")

    def add_streams(self, total: Words, streams: Signs) -> Words:
        for stream, sign in streams:
            self.add(total, self.draw(stream, len(total)), sign)
        return total

    def read(self, frames: Iterator[bytes], count: int) -> Words:
        return np.frombuffer(next_frame(frames, 4 * count), "<u4")


class Field(Ring):
    """The integers modulo the largest prime below 2^32."""

    def embed(self, values: Signed) -> Words:
        return values.view(np.uint32) - _GAP * (values < 0)

    def signed(self, words: Words) -> Signed:
        return (words + _GAP * (words > PRIME // 2)).view(np.int32)

    def add(self, total: Words, words: Words, sign: int = 1) -> None:
        # Subtracting the complement keeps every step within 32 bits.
        taken = np.uint32(PRIME) - words if sign > 0 else words
        borrowed = total < taken
        total -= taken
        total -= _GAP * borrowed

    def draw(self, stream: keystream.Stream, count: int) -> Words:
        words = super().draw(stream, count)
        if words.max(initial=0) < PRIME:
            return words
        kept = words[words < PRIME]  # Reducing the rest would bias the five smallest values.
        return np.concatenate([kept, self.draw(stream, count - len(kept))])

    def read(self, frames: Iterator[bytes], count: int) -> Words:
        words = super().read(frames, count)
        if words.max(initial=0) >= PRIME:
            raise ProtocolError("A share is not in the field. Check that the studies match.")
        return words


WORDS, FIELD = Ring(), Field()
