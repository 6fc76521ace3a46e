"""One mechanism for mark and pilot: add a keyed Gaussian pattern, and correlate to detect it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from silomark import keystream
from silomark.models.weights import Array, Weights
from silomark.watermark.key import Carrier

LANES = 256
_BLOCK = 1 << 16  # Small enough to stay in the processor's cache.
_HUGE = 1e100


@dataclass(frozen=True)
class Correlation:
    lanes: Array
    """Each lane's inner product of weights and pattern."""
    norm: float
    """The length of the weights that were found, in the carriers' units."""
    weights: int

    def score(self, signs: Array | float = 1.0, baseline: float = 0.0) -> float:
        """Standard normal for any weights that were made without the pattern."""
        return (float(np.sum(self.lanes * signs)) - baseline) / self.norm if self.norm else 0.0


class Pattern:
    """A normal value for each weight of the carriers. Weight j lies in lane j mod 256."""

    def __init__(self, seed: bytes, carriers: Sequence[Carrier]) -> None:
        self._seed = keystream.derive(seed, "pattern")
        self._carriers = carriers

    def _blocks(self, wanted: Weights) -> Iterator[tuple[Carrier, slice, int, Array]]:
        start = 0
        for carrier in self._carriers:
            for first in range(0, carrier.size if carrier.name in wanted else 0, _BLOCK):
                count = min(_BLOCK, carrier.size - first)
                values = keystream.normals(self._seed, count, start + first)
                yield carrier, slice(first, first + count), (start + first) % LANES, values
            start += carrier.size

    def zeros(self) -> Weights:
        return {carrier.name: np.zeros(carrier.shape, np.float32) for carrier in self._carriers}

    def add_to(self, offsets: Weights, amplitudes: Array | float) -> Weights:
        """Add the pattern to `offsets`, at one amplitude or at one a lane."""
        by_position = np.resize(np.asarray(amplitudes, np.float32), _BLOCK + LANES)
        for carrier, span, lane, values in self._blocks(offsets):
            values *= by_position[lane : lane + len(values)]
            values *= carrier.scale
            offsets[carrier.name].reshape(-1)[span] += values
        return offsets

    def correlate(self, weights: Weights) -> Correlation:
        """Correlate with those carriers that `weights` has in the right shape."""
        flat = {c.name: weights[c.name].reshape(-1) for c in matching(self._carriers, weights)}
        lanes, squares = np.zeros(LANES), 0.0
        for carrier, span, lane, values in self._blocks(flat):
            block = usable(flat[carrier.name][span]) / carrier.scale
            squares += float(np.einsum("i,i", block, block))
            lanes += _lane_sums(block * values, lane)
        return Correlation(lanes, math.sqrt(squares), sum(map(len, flat.values())))

    def energies(self, weights: Weights) -> Array:
        """Each lane's squared length."""
        sums = (_lane_sums(values**2, lane) for _, _, lane, values in self._blocks(weights))
        return sum(sums, np.zeros(LANES))


def matching(carriers: Sequence[Carrier], weights: Weights) -> list[Carrier]:
    return [c for c in carriers if c.name in weights and weights[c.name].shape == c.shape]


def usable(values: Array) -> Array:
    """Zero what is not a number, so that one poisoned weight cannot spoil a score."""
    with np.errstate(invalid="ignore"):
        values = values.astype(np.float64)
    values[~(np.abs(values) < _HUGE)] = 0
    return values


def _lane_sums(values: Array, first_lane: int) -> Array:
    whole = len(values) - len(values) % LANES
    sums: Array = values[:whole].reshape(-1, LANES).sum(axis=0, dtype=np.float64)
    sums[: len(values) - whole] += values[whole:]
    return np.roll(sums, first_lane)
