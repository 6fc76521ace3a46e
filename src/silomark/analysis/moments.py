"""Means, variances, t-tests and correlations. Each second sum is taken about the pooled mean."""

from typing import NamedTuple

import numpy as np
from scipy import stats

from silomark.analysis.results import TTest
from silomark.data.schema import Array
from silomark.federation.joint import Program

_CONSTANT_BELOW = 1e-13


class Moments(NamedTuple):
    counts: Array
    means: Array
    variances: Array


def moments(x: Array) -> Program[Moments]:
    counts, sums = yield [np.isfinite(x).sum(axis=0), np.nansum(x, axis=0)]
    means = sums / np.maximum(counts, 1)
    variances = (yield np.nansum((x - means) ** 2, axis=0)) / np.maximum(counts - 1, 1)
    variances[np.sqrt(variances) <= _CONSTANT_BELOW * np.abs(means)] = 0
    return Moments(counts.astype(int), means, variances)


def standardised(x: Array, pooled: Moments) -> Array:
    scaled: Array = (x - pooled.means) / np.sqrt(
        np.where(pooled.variances, pooled.variances, np.inf)
    )
    return scaled


def t_tests(x: Array, is_second: Array, smallest: int) -> Program[list[TTest | None]]:
    first = yield from moments(x[~is_second])
    second = yield from moments(x[is_second])
    tests: list[TTest | None] = []
    for (n1, mean1, variance1), (n2, mean2, variance2) in zip(
        zip(*first, strict=True), zip(*second, strict=True), strict=True
    ):
        if min(n1, n2) < smallest or not variance1 + variance2:
            tests.append(None)
            continue
        a, b = variance1 / n1, variance2 / n2
        t = (mean2 - mean1) / np.sqrt(a + b)
        freedom = (a + b) ** 2 / (a**2 / (n1 - 1) + b**2 / (n2 - 1))  # Welch 1947, equation 28.
        p_value = 2 * stats.t.sf(abs(t), freedom)
        tests.append(
            TTest(
                counts=(n1, n2),
                means=(mean1, mean2),
                t=t,
                degrees_of_freedom=freedom,
                p_value=p_value,
            )
        )
    return tests


def correlations(x: Array, pooled: Moments, smallest: int) -> Program[Array]:
    """NaN where too few rows have both values, or one of them never varies."""
    held, z = np.isfinite(x).astype(float), np.nan_to_num(standardised(x, pooled))
    counts = yield held.T @ held
    # What will not be shown is not summed either.
    sums, squares, products = yield np.array([z.T @ held, (z * z).T @ held, z.T @ z]) * (
        counts >= smallest
    )
    spreads = counts * squares - sums**2
    spreads[spreads <= 1e-10 * counts**2] = np.nan
    found: Array = (counts * products - sums * sums.T) / np.sqrt(spreads * spreads.T)
    return found.clip(-1, 1)
