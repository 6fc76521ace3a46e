"""Where a column's values lie, from a noisy histogram that needs no bounds.

The bins are half-octaves on both sides of zero, so every scale has its own few.
"""

from collections.abc import Mapping

import numpy as np

from silomark.data.cells import column_key
from silomark.data.scaling import Scaling
from silomark.data.schema import Array, Schema
from silomark.errors import StudyError, nearest

_LEAST, _MOST = -24, 80  # In half-octaves: from 0.0002 to 1e12.
_SIDE = _MOST - _LEAST
BINS = 2 * _SIDE + 1
_POSITIVE = 2.0 ** (np.arange(_LEAST, _MOST + 1) / 2)
_LOWS = np.concatenate([-_POSITIVE[:0:-1], [0], _POSITIVE[:-1]])
_HIGHS = np.concatenate([-_POSITIVE[-2::-1], [0], _POSITIVE[1:]])
_BLOCK_VALUES = 1 << 20
_LIMIT = 5.0

Bounds = Mapping[str, tuple[float, float]]


def histogram(x: Array, weights: Array) -> Array:
    """A row of bins for each column or channel. A row of `x` adds its weight to each, at most."""
    width, counts = x.shape[1], np.zeros(x.shape[1] * BINS)
    for block in np.array_split(np.arange(len(x)), x.size // _BLOCK_VALUES + 1):
        values = x[block].reshape(len(block), width, x[0].size // width).astype(np.float64)
        with np.errstate(divide="ignore"):
            steps = np.floor(2 * np.log2(np.abs(np.nan_to_num(values)))).clip(_LEAST, _MOST - 1)
        bins = _SIDE + np.sign(np.nan_to_num(values)) * (steps - _LEAST + 1)
        places = bins.astype(np.int64) + BINS * np.arange(width)[:, None]
        shares = ~np.isnan(values) * (weights[block] / values.shape[2])[:, None, None]
        counts += np.bincount(places.ravel(), shares.ravel(), len(counts))
    return counts.reshape(width, BINS)


def cleaned(counts: Array, deviation: float) -> Array:
    """One column's bins, with zeros for what may be only noise. A far bin needs more proof."""
    nonzero = counts * (np.arange(BINS) != _SIDE)
    smoothed = np.maximum(nonzero, np.convolve(nonzero, np.ones(3) / np.sqrt(3), "same"))
    needed = np.full(BINS, 6.0)
    if smoothed.max() > 4.2 * deviation:
        peak, places = int(smoothed.argmax()) - _SIDE, np.arange(BINS) - _SIDE
        needed[np.abs(np.abs(places) - abs(peak)) <= 8] = 3.3
        needed[np.abs(places - peak) <= 2] = 1.5
    needed[_SIDE] = 2.5
    return np.where(counts > needed * deviation, counts, 0)


def extent(counts: Array, deviation: float) -> tuple[float, float] | None:
    """A range that holds nearly all of one column. None if the noise hides it."""
    if not len(held := np.flatnonzero(cleaned(counts, deviation))):
        return None
    # A tail too thin to show may fill the next bin.
    low, high = _LOWS[max(0, held[0] - (held[0] != _SIDE))], _HIGHS[min(BINS - 1, held[-1] + 1)]
    return float(low), float(high)


def _mean_and_variance(counts: Array) -> tuple[float, float]:
    """As if the values were spread evenly within each bin."""
    mean = np.average((_LOWS + _HIGHS) / 2, weights=counts)
    spreads = ((_LOWS + _HIGHS) / 2 - mean) ** 2 + (_HIGHS - _LOWS) ** 2 / 12
    return float(mean), float(np.average(spreads, weights=counts))


class PrivateScaling:
    """Scales each input by its stated bounds, as a category, or else by its noisy histogram."""

    def __init__(self, schema: Schema, bounds: Bounds) -> None:
        stated = {column_key(name): pair for name, pair in bounds.items()}
        names = [n for n, kinds in schema.features if not kinds] if schema.features else ["x"]
        names += [] if schema.answers else [schema.data.label or "y"]
        for name in bounds:
            if column_key(name) not in map(column_key, names):
                raise StudyError(f"bounds: '{name}' is no column of numbers.{nearest(name, names)}")

        def known(name: str, kinds: int) -> tuple[float, float] | None:
            if kinds:
                return 1 / kinds, 1.0
            pair = stated.get(column_key(name))
            return pair and (sum(pair) / 2, (pair[1] - pair[0]) / 4)

        columns = [(n, len(kinds or ())) for n, kinds in schema.features for _ in kinds or [None]]
        columns = columns or [("x", 0)] * schema.shape[0]
        columns += [] if schema.answers else [(names[-1], 0)]
        self._names, self._has_target = [name for name, _ in columns], not schema.answers
        self._known = [] if schema.form == "dataset" else [known(*column) for column in columns]
        self.unknown = [place for place, pair in enumerate(self._known) if pair is None]

    def histograms(self, x: Array, y: Array, weights: Array) -> Array:
        """One unit moves these by the root of their number, at most."""
        inputs = [place for place in self.unknown if place < x.shape[1]]
        parts = [histogram(x[:, inputs], weights)] if inputs else []
        parts += [histogram(y[:, None], weights)] if len(inputs) < len(self.unknown) else []
        return np.concatenate(parts)

    def scaling(self, counts: Array, deviation: float) -> tuple[Scaling | None, list[str]]:
        """Also returns the columns that the noise hid, which stay unscaled."""
        if not self._known:
            return None, []
        pairs, hidden = [pair or (0.0, 1.0) for pair in self._known], []
        for place, row in zip(self.unknown, counts.reshape(-1, BINS), strict=True):
            if (row := cleaned(row, deviation)).any():
                mean, variance = _mean_and_variance(row)
                pairs[place] = mean, np.sqrt(variance) or 1.0
            else:
                hidden.append(self._names[place])
        target = pairs.pop() if self._has_target else (0.0, 1.0)
        scaling = Scaling(
            mean=tuple(mean for mean, _ in pairs),
            gain=tuple(1 / deviation for _, deviation in pairs),
            target_mean=target[0],
            target_deviation=target[1],
            limit=_LIMIT,
        )
        return scaling, [*dict.fromkeys(hidden)]
