"""Secure sums from Python, for apps that build their own joint computations."""

import copy
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from silomark.engines.local import local_engine
from silomark.errors import PrivacyError
from silomark.federation.costs import Costs, Stopwatch
from silomark.federation.joint import JointSite, Program, Result, convene
from silomark.federation.link import Link
from silomark.federation.vault import Vault, roster_of
from silomark.models.weights import Array
from silomark.study.loading import parse_study

if TYPE_CHECKING:
    from silomark.estimators.base import FromSums

Data = TypeVar("Data")
Fitted = TypeVar("Fitted", bound="FromSums")


def compute_jointly(
    program: Callable[[Data], Program[Result]],
    data: Mapping[str, Data],
    *,
    mode: str = "masked",
    min_sites: int = 3,
    threshold: int | None = None,
) -> Result:
    """Run `program` on each site's data, all on this machine, and return the first one's result.

    The program is a generator. Each `yield` of an array gives back its sum over the sites.
    """
    aggregation = {"mode": mode, "min_sites": min_sites, "threshold": threshold}
    study = parse_study(
        {"owner": "-", "sites": dict.fromkeys(data, ""), "aggregation": aggregation},
        source="the options",
    )
    vaults = {site: Vault() for site in data}
    roster = roster_of("", vaults)
    sites = {
        site: JointSite(site, program(own), study.aggregation, roster, vaults[site])
        for site, own in data.items()
    }
    with local_engine(sites, workers=1) as transport:
        convene(study.aggregation, roster, Link(transport, Costs(), Stopwatch()))
    return next(iter(sites.values())).result


def fit_across(
    estimator: Fitted,
    data: Mapping[str, tuple[ArrayLike, ...]],
    *,
    mode: str = "masked",
    min_sites: int = 3,
) -> Fitted:
    """Fit a copy of a private estimator on each site's `(X, y)` or `(X,)` together.

    Every site adds the whole of the noise, so its epsilon rests on nobody else.
    """
    if not hasattr(estimator, "fitting"):
        raise PrivacyError(
            "Only estimators that are built on sums fit across sites: LinearRegression, "
            "GaussianNB, KMeans and GaussianMixture. For others, train a study under [privacy]."
        )

    def program(own: tuple[ArrayLike, ...]) -> Program[Fitted]:
        x, y, *_ = *own, None
        return copy.deepcopy(estimator).fitting(x, y, len(data))

    return compute_jointly(program, data, mode=mode, min_sites=min_sites)


def secure_sum(
    values: Mapping[str, ArrayLike], *, mode: str = "masked", min_sites: int = 3
) -> Array:
    """The sum of one array a site, exact to 1e-38 before it is rounded to a float."""

    def program(own: ArrayLike) -> Program[Array]:
        return (yield own)

    return compute_jointly(program, values, mode=mode, min_sites=min_sites)


def secure_mean(
    rows: Mapping[str, ArrayLike], *, mode: str = "masked", min_sites: int = 3
) -> Array:
    """The mean over all sites' rows, which lie along the first axis. NaN counts as missing."""

    def program(own: ArrayLike) -> Program[Array]:
        x = np.asarray(own, np.float64)
        count, total = yield [(~np.isnan(x)).sum(axis=0), np.nansum(x, axis=0)]
        return np.asarray(total / np.where(count, count, np.nan))

    return compute_jointly(program, rows, mode=mode, min_sites=min_sites)
