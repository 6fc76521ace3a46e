"""The sites' common key: the only code that can decrypt."""

from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
from tenseal import sealapi

from silomark import keystream
from silomark.aggregation.ckks.scheme import (
    CHUNK_LENGTHS,
    DEGREE,
    DOWNLOAD_PRIMES,
    SLOTS,
    UPLOAD_PRIMES,
    dump,
    scheme,
)
from silomark.aggregation.direct import DirectSite
from silomark.errors import ProtocolError
from silomark.models.layout import Layout, Role, Vector
from silomark.models.weights import Weights
from silomark.study.settings import MAX_WEIGHT
from silomark.wire import next_frame

DECRYPTION_NOISE = 2.0**-20
"""An exact decryption and its ciphertext give away the key (Li and Micciancio 2021)."""

_KEY_HEADER = b"silomark site key 1\n"
# Far above any honest sum, and far below what a wrong key decrypts to.
_PLAUSIBLE = dict.fromkeys(Role, 10 * MAX_WEIGHT) | {Role.BUFFER: 1e13}


class SiteKey(DirectSite):
    """The secret that all sites of one study share, and that no coordinator may hold."""

    def __init__(self, secret: Any) -> None:
        self._secret = secret
        self._encryptor = sealapi.Encryptor(scheme().context, secret)
        self._decryptor = sealapi.Decryptor(scheme().context, secret)

    @classmethod
    def generate(cls) -> Self:
        return cls(sealapi.KeyGenerator(scheme().context).secret_key())

    def to_bytes(self) -> bytes:
        return _KEY_HEADER + dump(self._secret)

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        if not content.startswith(_KEY_HEADER):
            raise ProtocolError("This is not a site key that this version of silomark can read.")
        return cls(scheme().load(sealapi.SecretKey(), content.removeprefix(_KEY_HEADER)))

    def __reduce__(self) -> tuple[Any, ...]:
        return SiteKey.from_bytes, (self.to_bytes(),)

    def seal(self, weights: Weights, layout: Layout, share: float = 1.0) -> Iterator[bytes]:
        return self._encrypt(layout.flatten(weights), layout, share)

    def _encrypt(self, vector: Vector, layout: Layout, share: float) -> Iterator[bytes]:
        for role, span in layout.chunks(CHUNK_LENGTHS):
            plaintext = scheme().encode_chunk(vector[span] * share, role, UPLOAD_PRIMES[role])
            # Under the secret key, half of a ciphertext is sent as the seed it grows from.
            yield dump(self._encryptor.encrypt_symmetric(plaintext))

    def open(self, chunks: Iterator[bytes], layout: Layout) -> Weights:
        vector, plaintext = np.empty(layout.size), sealapi.Plaintext()
        for role, span in layout.chunks(CHUNK_LENGTHS):
            ciphertext = scheme().load_ciphertext(next_frame(chunks), DOWNLOAD_PRIMES[role])
            self._decryptor.decrypt(ciphertext, plaintext)
            values = scheme().decode_chunk(plaintext, role)[: span.stop - span.start]
            if np.abs(values).max() > _PLAUSIBLE[role]:
                raise ProtocolError("Decryption failed. This is not the key that encrypted it.")
            noise = keystream.normals(keystream.fresh_seed(), len(values))
            np.add(values, noise * DECRYPTION_NOISE, out=vector[span])
        return layout.typed(layout.views(vector))

    def evaluation_keys(self, rotations: Sequence[int]) -> bytes:
        if len(rotations) > SLOTS.bit_length() or not all(0 < step < SLOTS for step in rotations):
            raise ProtocolError("The coordinator asked for rotation keys that no mark needs.")
        # SEAL rotates left by `step` with the Galois element 3^step.
        elements = [pow(3, step, 2 * DEGREE) for step in rotations]
        generator = sealapi.KeyGenerator(scheme().context, self._secret)
        return dump(generator.create_galois_keys(elements))
