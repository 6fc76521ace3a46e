"""Defences that need no data, and no torch."""

import numpy as np

from silomark import keystream
from silomark.models.weights import Array, Weights, is_real

KEPT_BITS = 7
"""Of each weight's fraction, as in bfloat16."""


def _random(count: int, dtype: np.dtype[np.generic]) -> Array:
    return np.frombuffer(keystream.stream(keystream.fresh_seed(), count * dtype.itemsize), dtype)


def without_low_bits(weights: Weights, *, randomise: bool = False) -> Weights:
    """Round the low bits away, and with `randomise` fill them with noise."""

    def scrubbed(array: Array) -> Array:
        if array.dtype.kind != "f" or array.itemsize < 2:
            return array
        low = np.finfo(array.dtype).nmant - KEPT_BITS
        words = np.ascontiguousarray(array).reshape(-1).view(f"u{array.itemsize}")
        mask = words.dtype.type((1 << low) - 1)
        rounded = words + (mask >> 1)
        rounded &= ~mask
        # The largest numbers would round up to infinity, and a NaN's bits are free to use.
        if (odd := ~np.isfinite(rounded.view(array.dtype)) | np.isnan(array.reshape(-1))).any():
            held = array.reshape(-1)[odd]
            rounded[odd] = np.where(np.isnan(held), np.nan, held).view(words.dtype) & ~mask
        if randomise and (rounded != words).any():
            is_ordinary = ~odd & (rounded.view(array.dtype) != 0)
            rounded |= _random(len(words), words.dtype) & mask * is_ordinary
        return np.asarray(rounded.view(array.dtype).reshape(array.shape))

    return {name: scrubbed(array) for name, array in weights.items()}


def smallest(array: Array, share: float) -> Array:
    sizes = np.abs(array.astype(np.float32, copy=False))
    return np.asarray(sizes <= np.quantile(sizes.flat[:: max(1, sizes.size // 100_003)], share))


def with_random_signs(weights: Weights, share: float) -> Weights:
    """Toss a coin for the sign of the smallest weights in each matrix."""

    def flipped(array: Array) -> Array:
        if not is_real(array.dtype) or array.ndim < 2 or not array.size:
            return array
        coins = _random(array.size, np.dtype("u1")).reshape(array.shape) < 128
        return np.where(smallest(array, share) & coins, -array, array)

    return {name: flipped(array) for name, array in weights.items()}
