"""Quantiles, histograms and contingency tables, with no small cell in what they return."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import stats

from silomark.analysis.columns import Categories
from silomark.analysis.moments import Moments
from silomark.analysis.results import Bin, Table
from silomark.data.schema import Array
from silomark.federation.joint import Program

SHARES = np.array([0.05, 0.25, 0.5, 0.75, 0.95])
# By Cantelli's inequality, all of those quantiles lie this many deviations from the mean at most.
_REACH = 4.4
_MOST_CODES = 10


def round_step(size: float) -> float:
    """The largest of 1, 2 and 5 times a power of ten that is no more than `size`."""
    power = math.floor(math.log10(size))
    return next(
        step for lead in (5, 2, 1) if (step := float(f"{lead}e{power}")) <= size * (1 + 1e-9)
    )


def multiples(counts: Array, step: float) -> Array:
    """Rounded in decimal, so that 3 steps of 0.1 are the 0.3 that a file holds."""
    return np.array([float(f"{count * step:.15g}") for count in counts.tolist()])


def _at_most(ordered: Sequence[Array], limits: Sequence[Array]) -> list[Array]:
    return [np.searchsorted(c, at, "right") for c, at in zip(ordered, limits, strict=True)]


def quantiles(
    ordered: Sequence[Array], pooled: Moments, smallest: int
) -> Program[list[tuple[dict[str, float], float]]]:
    """By bisection on a grid, which shows sites far less than a fine histogram would."""
    deviations = np.sqrt(pooled.variances)
    steps = np.array([round_step(deviation / 50) if deviation else 1.0 for deviation in deviations])
    ranks = np.ceil(np.round(pooled.counts[:, None] * SHARES, 9))
    shown = np.minimum(ranks, pooled.counts[:, None] + 1 - ranks) >= smallest
    shown &= deviations[:, None] > 0
    low = np.floor((pooled.means - _REACH * deviations) / steps)[:, None] - 1 + 0 * ranks
    high = np.ceil((pooled.means + _REACH * deviations) / steps)[:, None] + 0 * ranks
    while (is_open := shown & (low < (middle := (low + high) // 2)) & (middle < high)).any():
        limits = [multiples(*pair) for pair in zip(middle, steps, strict=True)]
        reached = (yield np.array(_at_most(ordered, limits)) * is_open) >= ranks
        high = np.where(is_open & reached, middle, high)
        low = np.where(is_open & ~reached, middle, low)
    return [
        (
            dict(zip(map("{:.0%}".format, SHARES[keep]), multiples(row[keep], step), strict=True)),
            step,
        )
        for row, keep, step in zip(high, shown, steps, strict=True)
    ]


def histograms(
    ordered: Sequence[Array], pooled: Moments, smallest: int
) -> Program[list[list[Bin]]]:
    edges = []
    for count, mean, deviation in zip(*pooled[:2], np.sqrt(pooled.variances), strict=True):
        step, reach = round_step(0.75 * deviation or 1), 2.5 * deviation * (count >= smallest)
        places = np.arange((mean - reach) // step + 1, (mean + reach) // step + 1)
        edges.append(multiples(places, step))
    below = yield np.concatenate([*_at_most(ordered, edges), [0]])
    found, start = [], 0
    for cuts, total in zip(edges, pooled.counts, strict=True):
        counts = np.diff([0, *below[start : start + len(cuts)], total]).astype(int)
        start += len(cuts)
        bounds = [None, *cuts.tolist(), None]
        found.append(
            [
                Bin(low=bounds[group[0]], high=bounds[group[-1] + 1], count=counts[group].sum())
                for group in (
                    _joined(counts[:, None], smallest, in_order=True) if len(cuts) else []
                )
            ]
        )
    return found


def _joined(counts: Array, smallest: int, *, in_order: bool) -> list[list[int]]:
    """Join rows until every cell is large. Nothing is left out, so no total gives a cell away."""
    groups = [[row] for row in range(len(counts))]
    while groups:
        least = [counts[group].sum(axis=0).min() for group in groups]
        weakest = int(np.argmin(least))
        if least[weakest] >= smallest:
            break
        others = [n for n in range(len(groups)) if n != weakest]
        others = [n for n in others if abs(n - weakest) == 1] if in_order else others
        if others:
            partner = min(others, key=least.__getitem__)
            groups[partner] = sorted(groups[partner] + groups[weakest])
        del groups[weakest]
    return groups


def as_codes(numbers: dict[str, Array]) -> Program[dict[str, Categories]]:
    """The columns that hold nothing but the codes 0 to 9."""
    codes = range(_MOST_CODES)
    others = yield [(~np.isin(x, codes) & np.isfinite(x)).any() for x in numbers.values()] + [0]
    return {
        name: Categories([*map(str, codes)], np.nan_to_num(x, nan=-1).astype(int))
        for (name, x), other in zip(numbers.items(), others, strict=False)
        if not other
    }


def cross_counts(columns: Sequence[Categories], classes: Categories) -> Program[list[Array]]:
    width, own = len(classes.levels), []
    for column in columns:
        cells = (column.codes * width + classes.codes)[column.codes >= 0]
        own.append(np.bincount(cells, minlength=len(column.levels) * width))
    pooled = yield np.concatenate([*own, [0]])
    parts = np.split(pooled.astype(int), np.cumsum([len(cells) for cells in own], dtype=int))
    return [part.reshape(-1, width) for part in parts[:-1]]


def level_groups(counts: Array, smallest: int, *, in_order: bool) -> list[list[int]]:
    """The levels that occur, joined until no cell is small."""
    used = np.flatnonzero(counts.any(axis=1))
    return [used[group].tolist() for group in _joined(counts[used], smallest, in_order=in_order)]


def table(levels: Sequence[str], counts: Array, groups: list[list[int]]) -> Table:
    cells = [counts[group].sum(axis=0).tolist() for group in groups]
    found = Table(levels=[" or ".join(levels[n] for n in group) for group in groups], counts=cells)
    if len(groups) > 1 and counts.shape[1] > 1:
        test = stats.chi2_contingency(cells, correction=False)
        found.chi_squared, found.p_value = float(test.statistic), float(test.pvalue)
        found.degrees_of_freedom = int(test.dof)
    return found
