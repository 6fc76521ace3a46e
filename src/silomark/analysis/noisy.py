"""What `stats` works out under [privacy]: a noisy mean, and a histogram or table a column."""

import math
from typing import Any

import numpy as np

from silomark.analysis.columns import Columns
from silomark.analysis.counting import SHARES, multiples, round_step
from silomark.analysis.results import Bin, Numbers, Table
from silomark.data.cells import column_key
from silomark.data.schema import Array
from silomark.federation.joint import Program
from silomark.privacy import histograms, noise

_FEWEST_BINS = 8
_FOR_RANGES = 0.3
_SQUARED_REACH = 2.25
"""The most that a unit adds to one column's bins, count and sum, as a squared length."""


def noisy_survey(
    columns: Columns, weights: Array, bounds: histograms.Bounds, multiplier: float
) -> Program[dict[str, Any]]:
    """The `weights` of one unit's rows add up to 1. `multiplier` is this site's noise."""
    rows, sites = yield [len(weights), 1]
    stated = {column_key(name): pair for name, pair in bounds.items()}
    ranges = {name: stated.get(column_key(name)) for name in columns.numbers}
    if unknown := [name for name, pair in ranges.items() if pair is None]:
        x = np.column_stack([columns.numbers[name] for name in unknown])
        deviation = multiplier * math.sqrt(len(unknown) / _FOR_RANGES)
        rough = yield noise.add_gaussian(histograms.histogram(x, weights), deviation)
        for name, counts in zip(unknown, rough, strict=True):
            ranges[name] = histograms.extent(counts, deviation * math.sqrt(sites))
        multiplier /= math.sqrt(1 - _FOR_RANGES)

    edges = {name: _edges(*pair) for name, pair in ranges.items() if pair}
    exact = {name: _sums(columns.numbers[name], weights, edges[name]) for name in edges}
    classes, width = columns.classes, len(columns.classes.levels)
    for name, column in columns.categories.items():
        cells, held = column.codes * width + classes.codes, column.codes >= 0
        exact[name] = np.bincount(cells[held], weights[held], len(column.levels) * width)
    deviation = multiplier * math.sqrt(_SQUARED_REACH * len(edges) + len(columns.categories))
    pooled = yield noise.add_gaussian(np.concatenate([*exact.values(), [0]]), deviation or 1)
    deviation *= math.sqrt(sites)
    noisy = dict(zip(exact, np.split(pooled, np.cumsum([*map(len, exact.values())])), strict=False))
    tables = {
        name: Table(
            levels=column.levels, counts=np.rint(noisy[name].clip(0)).reshape(-1, width).tolist()
        )
        for name, column in columns.categories.items()
    }
    note = (
        f"Every count has noise of about ±{deviation:.0f}. Values are cut to their 'bounds' under "
        "[privacy], or else to where most of them lie. There are no tests or regressions."
    )
    return {
        "rows": rows,
        "classes": classes.levels if width > 1 else [],
        "numbers": {
            name: _summary(noisy[name], edges[name], deviation) if name in edges else Numbers()
            for name in columns.numbers
        },
        "tables": tables,
        "t_tests": {},
        "correlations": {},
        "regression": None,
        "notes": [note],
    }


def _edges(low: float, high: float) -> Array:
    """Round numbers. Each bin holds its upper edge, so the first one holds `low`."""
    step = round_step((high - low) / _FEWEST_BINS)
    return multiples(np.arange(math.ceil(low / step) - 1, math.ceil(high / step) + 1), step)


def _sums(x: Array, weights: Array, edges: Array) -> Array:
    x, weights = x[~np.isnan(x)].clip(edges[0], edges[-1]), weights[~np.isnan(x)]
    counts = np.bincount(np.searchsorted(edges[1:], x), weights, len(edges) - 1)
    unit = np.interp(x, edges[[0, -1]], (-1, 1))
    return np.array([*counts, weights.sum() / 2, weights @ unit])


def _summary(sums: Array, edges: Array, deviation: float) -> Numbers:
    counts, count = sums[:-2] * (sums[:-2] > 2 * deviation), 2 * sums[-2]
    if count <= 6 * deviation or not counts.any():
        return Numbers()
    mean, reach = float(np.clip(sums[-1] / count, -1, 1)), (edges[-1] - edges[0]) / 2
    places = np.searchsorted(counts.cumsum(), SHARES * counts.sum())
    return Numbers(
        count=round(count),
        mean=edges[0] + reach * (1 + mean),
        variance=float(np.cov(edges[1:], aweights=counts, ddof=0)),
        quantiles=dict(zip(map("{:.0%}".format, SHARES), edges[1:][places], strict=True)),
        histogram=[
            Bin(low=edges[n], high=edges[n + 1], count=round(counts[n]))
            for n in np.flatnonzero(counts)
        ],
    )
