"""The public CKKS parameters, and the way values and bytes get into SEAL.

One ring of degree 8192 serves everything. A chunk is encrypted under only as many of the primes
as its role needs, so ordinary weights pay for one.
"""

from functools import cache
from typing import Any

import numpy as np
from tenseal import sealapi

from silomark.aggregation.ckks.scratch import scratch_file
from silomark.errors import ProtocolError
from silomark.models.layout import Role
from silomark.models.weights import Array

Ciphertext = Any

DEGREE = 8192
SLOTS = DEGREE // 2
# 208 bits, of the 218 that 128-bit security allows. The last prime only serves rotations.
PRIME_BITS = (48, 50, 50, 60)
SCALE = 2.0**36

CHUNK_LENGTHS = {Role.WEIGHT: DEGREE, Role.BUFFER: DEGREE, Role.PROJECTED: SLOTS}
UPLOAD_PRIMES = {Role.WEIGHT: 1, Role.BUFFER: 2, Role.PROJECTED: 3}
DOWNLOAD_PRIMES = UPLOAD_PRIMES | {Role.PROJECTED: 1}


class Scheme:
    """SEAL's key-free objects."""

    def __init__(self) -> None:
        parameters = sealapi.EncryptionParameters(sealapi.SCHEME_TYPE.CKKS)
        parameters.set_poly_modulus_degree(DEGREE)
        primes = sealapi.CoeffModulus.Create(DEGREE, list(PRIME_BITS))
        parameters.set_coeff_modulus(primes)
        self.context = sealapi.SEALContext(parameters, True, sealapi.SEC_LEVEL_TYPE.TC128)
        self.encoder = sealapi.CKKSEncoder(self.context)
        self.evaluator = sealapi.Evaluator(self.context)
        self.primes = [float(prime.value()) for prime in primes]
        self.levels = {}
        level = self.context.first_context_data()
        while level is not None:
            self.levels[level.chain_index() + 1] = level.parms_id()
            level = level.next_context_data()

    def encode(self, slots: Array, primes: int, scale: float = SCALE) -> Any:
        plaintext = sealapi.Plaintext()
        self.encoder.encode(slots.tolist(), self.levels[primes], scale, plaintext)
        return plaintext

    def encode_chunk(self, values: Array, role: Role, primes: int) -> Any:
        """Two reals a slot, but one where the slots will be multiplied."""
        if role == Role.PROJECTED:
            return self.encode(values, primes)
        pairs = np.zeros(DEGREE)
        pairs[: len(values)] = values
        return self.encode(pairs.view(np.complex128), primes)

    def decode_chunk(self, plaintext: Any, role: Role) -> Array:
        slots = np.fromiter(self.encoder.decode_complex(plaintext), np.complex128, SLOTS)
        return slots.real if role == Role.PROJECTED else slots.view(np.float64)

    def load(self, into: Any, content: bytes) -> Any:
        with scratch_file() as (file, path):
            file.truncate(file.write(content))
            try:
                into.load(self.context, path)
            except (RuntimeError, ValueError, MemoryError):
                raise ProtocolError(
                    "A ciphertext or key is damaged, or was made with other parameters. "
                    "Check that every party runs the same version of silomark."
                ) from None
        return into

    def load_ciphertext(self, content: bytes, primes: int) -> Ciphertext:
        ciphertext = self.load(sealapi.Ciphertext(), content)
        found = ciphertext.size(), ciphertext.coeff_modulus_size(), ciphertext.scale
        if found != (2, primes, SCALE) or not ciphertext.is_ntt_form():
            raise ProtocolError(
                "A ciphertext does not fit the model. Check that the studies match."
            )
        return ciphertext


@cache
def scheme() -> Scheme:
    return Scheme()


def dump(item: Any) -> bytes:
    with scratch_file() as (file, path):
        item.save(path)
        return file.readall()
