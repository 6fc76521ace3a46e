"""The one mechanism: add a keyed Gaussian pattern, and correlate to detect it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from silomark import keystream
from silomark.models.weights import Array, Weights
from silomark.watermark.key import Carrier
from silomark.watermark.views import Span, Views, spans

LANES = 256


@dataclass(frozen=True)
class Correlation:
    lanes: Array
    """For each view, each lane's inner product of weights and pattern."""
    norms: Array
    """Each view's length."""

    def scores(self, signs: Array | float = 1.0, baseline: float = 0.0) -> Array:
        """For each view, a score that is standard normal for weights made without the pattern."""
        return standardised((self.lanes * signs).sum(axis=1) - baseline, self.norms)


def standardised(products: Array, lengths: Array) -> Array:
    scores: Array = np.divide(products, lengths, out=np.zeros_like(products), where=lengths > 0)
    return scores


def zeros(carriers: Sequence[Carrier]) -> Weights:
    return {carrier.name: np.zeros(carrier.shape, np.float32) for carrier in carriers}


def add_at(offsets: Weights, span: Span, values: Array, amplitude: float = 1.0) -> None:
    """Add `values`, which are in the carrier's units and are used up."""
    values *= amplitude * span.carrier.scale
    target = offsets[span.carrier.name][span.rows]
    target += values.reshape(target.shape)


class Pattern:
    """A normal value for each weight of the carriers. Weight j lies in lane j mod 256."""

    def __init__(self, seed: bytes, carriers: Sequence[Carrier]) -> None:
        self._stream = keystream.Stream(keystream.derive(seed, "pattern"))
        self._carriers = carriers

    def at(self, span: Span) -> Array:
        return self._stream.normals(span.length, span.start)

    def add_to(self, offsets: Weights, amplitudes: Array | float) -> Weights:
        """Add the pattern to `offsets`, at one amplitude or at one a lane."""
        by_lane = np.broadcast_to(np.asarray(amplitudes, np.float32), LANES)
        for span in spans(self._carriers, offsets):
            repeated = np.tile(by_lane, span.length // LANES + 2)[span.start % LANES :]
            add_at(offsets, span, self.at(span) * repeated[: span.length])
        return offsets

    def correlate(self, views: Views) -> Correlation:
        lanes, squares = np.zeros((len(views.by_name), LANES)), np.zeros(len(views.by_name))
        for span, block in views.blocks():
            squares += np.einsum("ij,ij->i", block, block)
            lanes += _lane_sums(block * self.at(span), span)
        return Correlation(lanes, np.sqrt(squares))


def _lane_sums(values: Array, span: Span) -> Array:
    whole = span.length - span.length % LANES
    sums: Array = values[:, :whole].reshape(len(values), -1, LANES).sum(axis=1)
    sums[:, : span.length - whole] += values[:, whole:]
    return np.roll(sums, span.start % LANES, axis=1)
