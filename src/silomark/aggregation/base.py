"""The two halves of an aggregation mode."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

from silomark.errors import ProtocolError
from silomark.models.layout import Layout, Vector
from silomark.models.weights import Weights
from silomark.watermark.target import Markable


class SiteSide(Protocol):
    """What a site does. Only this half may hold a secret that opens a sum."""

    def seal(self, weights: Weights, layout: Layout, share: float = 1.0) -> Iterator[bytes]:
        """Check the tensors now, and return chunks that carry `share` times their values."""

    def open(self, chunks: Iterator[bytes], layout: Layout) -> Vector:
        """Take one sum's chunks from the stream, and read them."""

    def evaluation_keys(self, rotations: Sequence[int]) -> bytes:
        """What the coordinator needs to transform a sum. It opens nothing."""


class Sum(Markable, Protocol):
    """A running sum of uploads, whose size does not depend on their number."""

    def include(self, chunks: Iterator[bytes]) -> None:
        """Take one upload's chunks from the stream, and add them."""

    def export(self, offsets: Weights | None = None) -> Iterator[bytes]:
        """The chunks that `SiteSide.open` reads, with `offsets` added to this copy alone."""


class CoordinatorSide(Protocol):
    def rotations(self, bits: int) -> list[int]:
        """What to ask `evaluation_keys` for, before a projection mark of this length."""

    def accept_evaluation_keys(self, keys: bytes) -> None: ...

    def new_sum(self, layout: Layout) -> Sum: ...

    def restore(self, layout: Layout, exported: Iterator[bytes]) -> Sum:
        """The sum that was exported as these chunks."""


def next_chunk(chunks: Iterable[bytes]) -> bytes:
    for chunk in chunks:
        return chunk
    raise ProtocolError("A message ended early. Check that every party runs the same study.")
