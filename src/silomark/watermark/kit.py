"""What a key remembers for a published scheme. The format is in docs/formats.md."""

import base64
import zlib
from typing import NoReturn, Self

import safetensors.numpy
from pydantic import Field

from silomark.errors import OwnerKeyError
from silomark.models.weights import Array, Weights
from silomark.wire import Record

MAX_SIZE = 20_000
STUDY_TRIGGERS = 100
_MAX_PACKED_BYTES, _MAX_UNPACKED_BYTES = 40 << 20, 1 << 30
_DAMAGED = "The key was edited or damaged. Restore it from a backup."


class _Kept(dict[str, Array]):
    def __missing__(self, name: str) -> NoReturn:
        raise OwnerKeyError(_DAMAGED)


class Kit(Record):
    scheme: str
    size: int = Field(ge=8, le=MAX_SIZE)
    card: str
    """The model's card, as JSON."""
    arrays: str = Field(repr=False)
    """Safetensors, deflated, in base 64. It may hold training images."""

    @classmethod
    def of(cls, scheme: str, size: int, card: str, arrays: Weights) -> Self:
        packed = zlib.compress(safetensors.numpy.save({n: a.copy() for n, a in arrays.items()}))
        if len(packed) > _MAX_PACKED_BYTES:
            raise OwnerKeyError("The key would be too large. Use a smaller --size, or 'adi'.")
        return cls(scheme=scheme, size=size, card=card, arrays=base64.b64encode(packed).decode())

    def opened(self) -> Weights:
        try:
            packed = base64.b64decode(self.arrays)
            unpacked = zlib.decompressobj().decompress(packed, _MAX_UNPACKED_BYTES)
            return _Kept(safetensors.numpy.load(unpacked))
        except (ValueError, KeyError, zlib.error, safetensors.SafetensorError):
            raise OwnerKeyError(_DAMAGED) from None
