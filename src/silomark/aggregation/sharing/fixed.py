"""Tensors as 32-bit integers whose sums cannot overflow.

A weight takes one word. Its unit follows from the study's `weight_limit`: sites' weighted parts
add up to no more than the limit, and as much again is kept free for the marks. A buffer, and a
limb of an exact sum, takes three words of 21 bits, which leaves room for 1,024 sites.
"""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from silomark.aggregation.sharing.rings import Signed
from silomark.errors import RangeError
from silomark.models.layout import Layout, Role
from silomark.models.weights import Array, Weights

_CHUNK_LENGTHS = dict.fromkeys(Role, 1 << 16)  # Small enough to stay in the processor's cache.
_LIMB_BITS = 21
_WIDE_UNITS = 2.0**30
_LIMB_VALUES = 2.0 ** (_LIMB_BITS * np.arange(3)) / _WIDE_UNITS


class FixedPoint:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.units = 2.0 ** (30 - math.ceil(math.log2(1.01 * layout.weight_limit)))
        """How many steps make a weight of 1."""
        self._chunks = list(layout.chunks(_CHUNK_LENGTHS))
        self.lengths = [
            (span.stop - span.start) * (3 if role == Role.BUFFER else 1)
            for role, span in self._chunks
        ]
        """The words in each chunk."""

    def encode(self, weights: Weights, share: float) -> Iterator[Signed]:
        """Each chunk's integers. Tensors that are left out count as zeros."""
        for role, span in self._chunks:
            if role == Role.BUFFER:
                values = self.layout.cut(weights, span, np.float64) * (share * _WIDE_UNITS)
                whole, mask = np.rint(values).astype(np.int64), (1 << _LIMB_BITS) - 1
                limbs = [whole & mask, whole >> _LIMB_BITS & mask, whole >> 2 * _LIMB_BITS]
                yield np.concatenate(limbs).astype(np.int32)
            else:
                values = self.layout.cut(weights, span, np.float32) * (share * self.units)
                yield np.rint(values, out=values).astype(np.int32)

    def check_offsets(self, offsets: Weights, room: float) -> float:
        """Return what is left of `room` once these are added."""
        largest = {name: float(max(o.max(), -o.min())) for name, o in offsets.items()}
        for name, size in largest.items():
            if not size <= room:
                raise RangeError(
                    f"The mark for tensor '{name}' does not fit the encoding. Raise weight_limit "
                    "under [aggregation], or lower strength under [watermark]."
                )
        return room - max(largest.values(), default=0)

    def decode(self, chunks: Iterable[Signed], gain: float) -> Weights:
        """The tensors, times `gain`."""
        narrow = np.empty(self.layout.size, np.float32)
        wide: list[Array] = []
        for (role, span), chunk in zip(self._chunks, chunks, strict=True):
            if role == Role.BUFFER:
                wide.append(_LIMB_VALUES @ chunk.reshape(3, -1) * gain)
            else:
                np.multiply(chunk, gain / self.units, out=narrow[span], dtype=np.float32)
        weights = self.layout.views(narrow)
        buffers = [tensor for tensor in self.layout.tensors if tensor.role == Role.BUFFER]
        values, start = np.concatenate([*wide, []]), 0
        for tensor in buffers:
            weights[tensor.name] = values[start : start + tensor.size].reshape(tensor.shape)
            start += tensor.size
        return self.layout.typed(weights)
