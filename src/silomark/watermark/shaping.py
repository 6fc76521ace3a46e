"""Where a pattern does least harm. Detection needs none of this: it only correlates."""

import numpy as np

from silomark.models.weights import Array, Weights
from silomark.watermark.key import Carrier, OwnerKey

_DEAD_BELOW = 0.25
_LEAST_GAIN = 1e-4
_SMALLEST_VOCABULARY = 16_384


def size_gains(key: OwnerKey) -> dict[str, float]:
    """A gain for each tensor, in step with its size. The mean over all weights is 1.

    The same relative change does about the same harm in a small tensor as in a large one, and
    gives far less evidence. The largest counts as the second, so that it never holds it all.
    """
    cap = sorted(carrier.size for carrier in key.carriers)[-2:][0]

    def gain(carrier: Carrier) -> float:
        # A vocabulary feeds the outputs directly and is often replaced: it counts as one layer.
        is_vocabulary = carrier.shape[0] >= _SMALLEST_VOCABULARY and carrier.size > cap
        return cap * cap / carrier.size if is_vocabulary else min(carrier.size, cap)

    mean = sum(carrier.size * gain(carrier) for carrier in key.carriers) / key.size
    return {carrier.name: gain(carrier) / mean for carrier in key.carriers}


def neuron_gains(weights: Weights, key: OwnerKey) -> Weights:
    """A gain for each neuron that spares dead ones, which a BatchNorm would amplify hugely."""

    def gains(tensor: Array) -> Array:
        rows = tensor.astype(np.float32, copy=False).reshape(len(tensor), -1)
        energy = np.einsum("ij,ij->i", rows, rows)
        alive = energy / (_DEAD_BELOW**2 * energy.mean()) if energy.any() else energy + 1
        return np.asarray(alive.clip(_LEAST_GAIN, 1).reshape(-1, *[1] * (tensor.ndim - 1)))

    return {carrier.name: gains(weights[carrier.name]) for carrier in key.carriers}


def shaped(offsets: Weights, gains: Weights | dict[str, float]) -> Weights:
    for name, offset in offsets.items():
        if np.any(gains[name] != 1):
            offset *= gains[name]
    return offsets
