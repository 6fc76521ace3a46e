"""The coordinator's half of mode `ckks`. Nothing here can hold or use a decryption key."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from tenseal import sealapi

from silomark.aggregation.ckks.affine import apply_affine, rotation_steps
from silomark.aggregation.ckks.scheme import (
    CHUNK_LENGTHS,
    DOWNLOAD_PRIMES,
    UPLOAD_PRIMES,
    Ciphertext,
    dump,
    scheme,
)
from silomark.aggregation.direct import DirectCoordinator
from silomark.errors import ModelError
from silomark.models.layout import Layout, Role
from silomark.models.weights import Weights
from silomark.watermark.target import AffineMap
from silomark.wire import next_frame


class CkksSum:
    def __init__(self, layout: Layout, rotation_keys: Any) -> None:
        self._layout = layout
        self._rotation_keys = rotation_keys
        self._chunks = list(layout.chunks(CHUNK_LENGTHS))
        self._totals: list[Ciphertext] = []

    def include(self, chunks: Iterator[bytes], primes: dict[Role, int] = UPLOAD_PRIMES) -> None:
        for index, (role, _) in enumerate(self._chunks):
            ciphertext = scheme().load_ciphertext(next_frame(chunks), primes[role])
            if index == len(self._totals):
                self._totals.append(ciphertext)
            else:
                scheme().evaluator.add_inplace(self._totals[index], ciphertext)

    def _with_plaintexts(self, offsets: Weights | None) -> Iterator[tuple[Ciphertext, Any]]:
        """Each ciphertext, and what to add to it, if anything."""
        vector = self._layout.spread(offsets) if offsets else np.zeros(0)
        for (role, span), total in zip(self._chunks, self._totals, strict=True):
            values, primes = vector[span], total.coeff_modulus_size()
            yield total, scheme().encode_chunk(values, role, primes) if values.any() else None

    def add(self, offsets: Weights) -> None:
        for total, plaintext in self._with_plaintexts(offsets):
            if plaintext is not None:
                scheme().evaluator.add_plain_inplace(total, plaintext)

    def transform(self, name: str, step: AffineMap) -> None:
        projected = [t.name for t in self._layout.tensors if t.role == Role.PROJECTED]
        if projected != [name] or self._rotation_keys is None:
            raise ModelError(
                f"Tensor '{name}' was not encrypted for a projection mark. "
                f"Encrypt with projection='{name}'."
            )
        first = [role for role, _ in self._chunks].index(Role.PROJECTED)
        self._totals[first:] = apply_affine(self._totals[first:], step, self._rotation_keys)

    def export(self, offsets: Weights | None = None) -> Iterator[bytes]:
        evaluator, copy = scheme().evaluator, sealapi.Ciphertext()
        for (role, _), total in zip(self._chunks, self._totals, strict=True):
            evaluator.mod_switch_to_inplace(total, scheme().levels[DOWNLOAD_PRIMES[role]])
        for total, plaintext in self._with_plaintexts(offsets):
            if plaintext is not None:
                evaluator.add_plain(total, plaintext, copy)
            yield dump(total if plaintext is None else copy)


class CkksCoordinator(DirectCoordinator):
    def __init__(self) -> None:
        self._rotation_keys: Any = None

    def rotations(self, bits: int) -> list[int]:
        return rotation_steps(bits)

    def accept_evaluation_keys(self, keys: bytes) -> None:
        self._rotation_keys = scheme().load(sealapi.GaloisKeys(), keys)

    def new_sum(self, layout: Layout) -> CkksSum:
        return CkksSum(layout, self._rotation_keys)

    def restore(self, layout: Layout, exported: Iterator[bytes]) -> CkksSum:
        total = self.new_sum(layout)
        total.include(exported, DOWNLOAD_PRIMES)
        return total
