"""Linear and logistic regression by Newton's method on pooled gradients and Hessians."""

from collections.abc import Sequence

import numpy as np
from scipy import special, stats

from silomark.analysis.moments import moments, standardised
from silomark.analysis.results import Regression, Term
from silomark.data.schema import Array
from silomark.federation.joint import Program

_ROWS_A_TERM = 3  # With fewer, the sums come close to spelling out the rows.
_MOST_STEPS = 30
_WORST_CONDITION = 1e10


def regress(
    x: Array, names: Sequence[str], y: Array, outcome: str, *, logistic: bool, smallest: int
) -> Program[Regression | str]:
    """The fit, or why there is none."""
    whole = np.isfinite(x).all(axis=1) & np.isfinite(y)
    x, y = x[whole], y[whole]
    (rows,) = yield [len(y)]
    if rows < max(smallest, _ROWS_A_TERM * (len(names) + 1)):
        return "too few rows have every predictor. Name fewer with --predictors"
    pooled = yield from moments(np.column_stack([x, y]))
    events = round(pooled.means[-1] * rows)
    if not pooled.variances[-1] or (logistic and min(events, rows - events) < smallest):
        return "the outcome hardly varies among the rows that have every predictor"
    varies = np.flatnonzero(pooled.variances[:-1])
    scaled = standardised(np.column_stack([x, y]), pooled)
    design, target = (
        np.column_stack([np.ones(len(y)), scaled[:, varies]]),
        y if logistic else scaled[:, -1],
    )
    fit = yield from _newton(design, target, logistic=logistic)
    if fit is None:
        return "a predictor repeats others, or separates the outcome. Leave it out of --predictors"
    estimates, covariance = fit
    # Back from standard units.
    deviations = np.sqrt(pooled.variances[varies])
    back = np.diag([1, *1 / deviations])
    back[0, 1:] = -pooled.means[varies] / deviations
    freedom, offset = rows - len(estimates), 0.0
    if not logistic:
        (residual,) = yield [np.sum((target - design @ estimates) ** 2)]
        covariance *= residual / freedom
        back, offset = back * np.sqrt(pooled.variances[-1]), pooled.means[-1]
    estimates, errors = back @ estimates, np.sqrt(np.diag(back @ covariance @ back.T))
    estimates[0] += offset
    ratios = np.abs(estimates) / np.maximum(errors, 1e-300)
    p_values = 2 * (stats.norm.sf(ratios) if logistic else stats.t.sf(ratios, freedom))
    terms = {
        name: Term(estimate=estimate, standard_error=error, p_value=p_value)
        for name, estimate, error, p_value in zip(
            ["(intercept)", *(names[n] for n in varies.tolist())],
            estimates,
            errors,
            p_values,
            strict=True,
        )
    }
    return Regression(
        kind="logistic" if logistic else "linear", outcome=outcome, rows=rows, terms=terms
    )


def _newton(design: Array, y: Array, *, logistic: bool) -> Program[tuple[Array, Array] | None]:
    """The estimates and the inverse Hessian. A linear fit takes one step, and one to check it."""
    estimates = np.zeros(design.shape[1])
    for _ in range(_MOST_STEPS):
        fitted = special.expit(design @ estimates) if logistic else design @ estimates
        weighted = design.T * (fitted * (1 - fitted) if logistic else 1)
        pooled = yield np.column_stack([weighted @ design, design.T @ (y - fitted)])
        if not np.linalg.cond(pooled[:, :-1]) < _WORST_CONDITION:
            return None
        inverse = np.linalg.inv(pooled[:, :-1])
        step = inverse @ pooled[:, -1]
        estimates += step
        if np.abs(step).max() < 1e-9 * max(1.0, np.abs(estimates).max()):
            return estimates, inverse
    return None
