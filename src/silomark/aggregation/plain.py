"""Mode `plain`: no protection. The coordinator sees every update."""

from collections.abc import Iterator

import numpy as np

from silomark.aggregation.direct import DirectCoordinator, DirectSite
from silomark.errors import ProtocolError
from silomark.models.layout import Layout, Role, Vector
from silomark.models.weights import Weights
from silomark.watermark.target import ClearModel
from silomark.wire import next_frame

_CHUNK_LENGTHS = dict.fromkeys(Role, 1 << 18)
# Counters and the limbs of exact sums outgrow float32.
_WIRE_TYPES = {Role.WEIGHT: "<f4", Role.BUFFER: "<f8", Role.PROJECTED: "<f4"}


def _pack(vector: Vector, layout: Layout) -> Iterator[bytes]:
    for role, span in layout.chunks(_CHUNK_LENGTHS):
        yield vector[span].astype(_WIRE_TYPES[role]).tobytes()


def _add_into(vector: Vector, chunks: Iterator[bytes], layout: Layout) -> Vector:
    for role, span in layout.chunks(_CHUNK_LENGTHS):
        chunk, wire = next_frame(chunks), np.dtype(_WIRE_TYPES[role])
        fits = len(chunk) == (span.stop - span.start) * wire.itemsize
        if not fits or not np.isfinite(values := np.frombuffer(chunk, wire)).all():
            raise ProtocolError("A chunk does not fit the model. Check that the studies match.")
        vector[span] += values
    return vector


class PlainSite(DirectSite):
    def seal(self, weights: Weights, layout: Layout, share: float = 1.0) -> Iterator[bytes]:
        return _pack(layout.flatten(weights) * share, layout)

    def open(self, chunks: Iterator[bytes], layout: Layout) -> Weights:
        return layout.typed(layout.views(_add_into(np.zeros(layout.size), chunks, layout)))


class PlainSum(ClearModel):
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._vector = np.zeros(layout.size)
        super().__init__(layout.views(self._vector))

    def include(self, chunks: Iterator[bytes]) -> None:
        _add_into(self._vector, chunks, self._layout)

    def export(self, offsets: Weights | None = None) -> Iterator[bytes]:
        chunks = _pack(self._vector, self._layout)
        if offsets is None:
            return chunks
        # From the values as exported, so that a restored sum gives the very same copies.
        spread = self._layout.spread(offsets).astype(np.float64)
        return _pack(_add_into(spread, chunks, self._layout), self._layout)


class PlainCoordinator(DirectCoordinator):
    def new_sum(self, layout: Layout) -> PlainSum:
        return PlainSum(layout)

    def restore(self, layout: Layout, exported: Iterator[bytes]) -> PlainSum:
        total = PlainSum(layout)
        total.include(exported)
        return total
