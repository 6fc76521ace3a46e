"""Keyed randomness from HKDF and AES-CTR.

Marks must verify years from now, so every step here is specified in docs/formats.md
and pinned by a fixture.
"""

import math
import secrets
from functools import cache
from statistics import NormalDist
from typing import Self

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from numpy.typing import NDArray

SEED_BYTES = 32
_AES_BLOCK = 16
_LEVELS = 1 << 16
_ZEROS = memoryview(bytes(1 << 20))


def fresh_seed() -> bytes:
    return secrets.token_bytes(SEED_BYTES)


def derive(seed: bytes, purpose: str) -> bytes:
    """Derive an independent seed for one purpose (RFC 5869)."""
    return HKDF(SHA256(), SEED_BYTES, None, f"silomark/1/{purpose}".encode()).derive(seed)


class Stream:
    """A seed's AES-256-CTR stream. Seeking is far cheaper than making another."""

    def __init__(self, seed: bytes) -> None:
        self._encryptor = Cipher(algorithms.AES(seed), modes.CTR(bytes(_AES_BLOCK))).encryptor()

    def seek(self, start: int) -> Self:
        block, skip = divmod(start, _AES_BLOCK)
        self._encryptor.reset_nonce(block.to_bytes(_AES_BLOCK, "big"))
        self.read(skip)
        return self

    def read(self, count: int) -> bytes:
        return self._encryptor.update(_ZEROS[:count] if count <= len(_ZEROS) else bytes(count))

    def normals(self, count: int, start: int = 0) -> NDArray[np.float32]:
        """Return standard normal values, one from every two bytes."""
        levels = np.frombuffer(self.seek(2 * start).read(2 * count), "<u2")
        return _quantiles().take(levels, mode="wrap")  # "wrap" only skips the bounds check.


def stream(seed: bytes, count: int) -> bytes:
    return Stream(seed).read(count)


def signs(seed: bytes, count: int) -> NDArray[np.float32]:
    """Return +1 or -1 from the lowest bit of each byte of the stream."""
    lowest_bits = np.frombuffer(stream(seed, count), np.uint8) & 1
    return np.where(lowest_bits, 1, -1).astype(np.float32)


def integers(seed: bytes, count: int, below: int) -> NDArray[np.int64]:
    """Return each eight bytes of the stream, modulo `below`."""
    return np.array(np.frombuffer(stream(seed, 8 * count), "<u8") % np.uint64(below), np.int64)


def uniforms(seed: bytes, shape: tuple[int, ...]) -> NDArray[np.float64]:
    return integers(seed, math.prod(shape), 1 << 53).reshape(shape) / float(1 << 53)


def normals(seed: bytes, count: int) -> NDArray[np.float32]:
    return Stream(seed).normals(count)


@cache
def _quantiles() -> NDArray[np.float32]:
    quantile = NormalDist().inv_cdf
    lower = np.array([quantile((i + 0.5) / _LEVELS) for i in range(_LEVELS // 2)], np.float32)
    return np.concatenate([lower, -lower[::-1]])
