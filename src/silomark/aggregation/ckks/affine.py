"""Applies `w -> keep * w + K M K^T w + shift` to ciphertexts, two multiplications deep.

Both products use the diagonal method with baby and giant steps (Halevi and Shoup 2018). K is
tall, so its diagonals wrap with the period of its columns, and `K^T w` ends up repeated along the
slots, which is just what the second product needs (Juvekar et al. 2018, the hybrid method).
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from tenseal import sealapi

from silomark.aggregation.ckks.scheme import SCALE, SLOTS, Ciphertext, scheme
from silomark.models.weights import Array
from silomark.watermark.target import AffineMap

_SLOT = np.arange(SLOTS)


def _plan(bits: int) -> tuple[int, int]:
    """The period (the bits, padded to a power of two) and the number of baby steps."""
    exponent = (bits - 1).bit_length()
    return 1 << exponent, 1 << (exponent + 1) // 2


def _folds(period: int) -> list[int]:
    return [1 << power for power in range(period.bit_length() - 1, SLOTS.bit_length() - 1)]


def rotation_steps(bits: int) -> list[int]:
    period, babies = _plan(bits)
    return [1, babies, *_folds(period)]


def all_rotation_steps() -> list[int]:
    """Enough for a mark of any length."""
    return _folds(1)


def apply_affine(chunks: Sequence[Ciphertext], step: AffineMap, keys: Any) -> list[Ciphertext]:
    evaluator = scheme().evaluator
    period, babies = _plan(len(step.mix))
    padding = ((0, 0), (0, period - len(step.mix)))

    def rotated(ciphertext: Ciphertext, by: int) -> Ciphertext:
        result = sealapi.Ciphertext()
        evaluator.rotate_vector(ciphertext, by, keys, result)
        return result

    def baby_steps(ciphertext: Ciphertext) -> list[Ciphertext]:
        steps = [ciphertext]
        while len(steps) < babies:
            steps.append(rotated(steps[-1], 1))
        return steps

    def product(turned: list[Ciphertext], diagonals: Array) -> Ciphertext | None:
        """The sum over d of diagonal d times the input rotated by d."""
        total = None
        for giant in reversed(range(0, period, babies)):
            block = np.roll(diagonals[giant : giant + babies], giant, axis=1)
            carried = None if total is None else rotated(total, babies)
            total = _total([carried, *map(_times, turned, block)])
        return total

    # Slot j of diagonal d meets slot j + d of the input.
    met = (_SLOT + np.arange(period)[:, None]) % SLOTS
    partial = None
    for index, chunk in enumerate(chunks):
        basis = np.pad(step.window(index * SLOTS, SLOTS)[1], padding)
        partial = _total([partial, product(baby_steps(chunk), basis[met, _SLOT % period])])
    for fold in _folds(period):
        partial = _total([partial, rotated(partial, fold)])
    projections = baby_steps(_rescaled(partial))

    results = []
    for index, chunk in enumerate(chunks):
        keep, basis, shift = step.window(index * SLOTS, SLOTS)
        mixed = np.pad(basis @ step.mix, padding)
        evaluator.mod_switch_to_next_inplace(chunk)
        change = product(projections, mixed[_SLOT, met % period])
        result = _rescaled(_total([_times(chunk, keep), change]))
        evaluator.add_plain_inplace(result, scheme().encode(shift, primes=1))
        results.append(result)
    return results


def _times(ciphertext: Ciphertext, slots: Array) -> Ciphertext | None:
    primes = ciphertext.coeff_modulus_size()
    # Encoded at the prime that rescaling will divide by, so the scale comes back exactly.
    plaintext = scheme().encode(slots, primes, scheme().primes[primes - 1])
    if plaintext.is_zero():
        return None  # SEAL refuses a product that anyone could read.
    result = sealapi.Ciphertext()
    scheme().evaluator.multiply_plain(ciphertext, plaintext, result)
    return result


def _total(terms: Iterable[Ciphertext | None]) -> Ciphertext | None:
    """Add into the first term that is there."""
    total, *others = [term for term in terms if term is not None] or [None]
    for term in others:
        scheme().evaluator.add_inplace(total, term)
    return total


def _rescaled(ciphertext: Ciphertext) -> Ciphertext:
    scheme().evaluator.rescale_to_next_inplace(ciphertext)
    ciphertext.scale = SCALE
    return ciphertext
