"""k-means and Gaussian mixtures, whose steps see the rows only through noisy sums."""

import math
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import special, stats
from sklearn.base import DensityMixin
from sklearn.metrics import pairwise_distances_argmin, pairwise_distances_argmin_min

from silomark.estimators.base import Bounds, FromSums, PrivateEstimator
from silomark.federation.joint import Program
from silomark.models.weights import Array
from silomark.privacy import noise
from silomark.privacy.mechanisms import check_positive, gaussian_multiplier, laplace


def _lloyd(unit: Array, reach: Array, count: int, epsilon: float, sites: int) -> Program[Array]:
    """Private Lloyd steps (Su et al. 2016). Distances are measured in the data's own units."""
    (rows,) = yield [len(unit)]
    width = unit.shape[1]
    # Each row is taken from its centre and cut to half the box, which halves the noise.
    radius = width / 2
    sensitivity = radius + 0.5
    typical_error = sensitivity * count * math.sqrt(sites) / (rows * epsilon)
    steps = int(np.clip(0.06 / typical_error, 2, 8))
    random = np.random.default_rng(0)  # Public, and the same at every site.
    centres = random.uniform(-0.5, 0.5, (count, width))
    deviation = sensitivity * steps / epsilon * math.sqrt(2 * sites)
    for step in range(steps):
        homes = pairwise_distances_argmin(unit * reach, centres * reach)
        offsets = unit - centres[homes]
        offsets *= radius / np.maximum(radius, np.abs(offsets).sum(axis=1, keepdims=True))
        exact = np.eye(count)[homes].T @ np.column_stack([np.full(len(unit), 0.5), offsets])
        sums = yield laplace(exact, sensitivity=sensitivity, epsilon=epsilon / steps)
        sizes = np.maximum(2 * sums[:, :1], 1e-9)
        centres = (centres + sums[:, 1:] * sizes / (sizes**2 + 10 * deviation**2)).clip(-1, 1)
        # A centre that won almost nothing starts again beside one that won much.
        order = np.argsort(sizes[:, 0])
        for empty, full in zip(order[: count // 2], order[::-1], strict=False):
            if step < steps - 1 and sizes[empty, 0] < rows / count / 4:
                centres[empty] = centres[full] + random.normal(0, 0.02, width)
    return centres


class KMeans(FromSums, PrivateEstimator):
    """It keeps no `labels_`: each row's own cluster is not private."""

    def __init__(self, n_clusters: int = 8, *, epsilon: float = 1.0, bounds: Bounds = None) -> None:
        self.n_clusters, self.epsilon, self.bounds = n_clusters, epsilon, bounds

    def fitting(self, X: ArrayLike, y: Any, sites: int) -> Program[Self]:
        check_positive(n_clusters=self.n_clusters)
        unit = self._training(X)[0]
        centres = yield from _lloyd(unit, self.box_.reach, self.n_clusters, self.epsilon, sites)
        self.cluster_centers_ = self.box_.outwards(centres)
        return self

    def _nearest(self, X: ArrayLike) -> tuple[Array, Array]:
        unit = self._inputs(X)
        homes, distances = pairwise_distances_argmin_min(
            self.box_.outwards(unit), self.cluster_centers_
        )
        return homes, distances

    def predict(self, X: ArrayLike) -> Array:
        return self._nearest(X)[0]

    def score(self, X: ArrayLike, y: Any = None) -> float:
        return -float(np.sum(self._nearest(X)[1] ** 2))


class GaussianMixture(DensityMixin, FromSums, PrivateEstimator):  # type: ignore[misc]
    """Private EM (Park et al. 2017) with full covariances, from a private k-means start."""

    def __init__(
        self,
        n_components: int = 1,
        *,
        epsilon: float = 1.0,
        delta: float = 1e-5,
        bounds: Bounds = None,
        max_iter: int = 4,
    ) -> None:
        self.n_components, self.epsilon, self.delta = n_components, epsilon, delta
        self.bounds, self.max_iter = bounds, max_iter

    def fitting(self, X: ArrayLike, y: Any, sites: int) -> Program[Self]:
        check_positive(n_components=self.n_components, max_iter=self.max_iter)
        unit, count = self._training(X)[0], self.n_components
        width, for_start = unit.shape[1], 0.3 * self.epsilon
        centres = yield from _lloyd(unit, np.ones(width), count, for_start, sites)
        shares = np.eye(count)[pairwise_distances_argmin(unit, centres)]
        # A row's shares add up to 1, and its outer product is at most 1 + width long.
        rows, upper = np.column_stack([np.ones(len(unit)), unit]), np.triu_indices(width + 1)
        multiplier = gaussian_multiplier(self.epsilon - for_start, self.delta)
        deviation = multiplier * math.sqrt(self.max_iter) * (1 + width)
        for _ in range(self.max_iter):
            exact = [(rows.T * share @ rows)[upper] for share in shares.T]
            moments = np.zeros((count, width + 1, width + 1))
            moments[:, *upper] = yield noise.add_gaussian(exact, deviation)
            self._maximise(moments, deviation * math.sqrt(sites))
            shares = special.softmax(self._log_joint(unit), axis=1)
        self.n_iter_ = self.max_iter
        return self

    def _maximise(self, moments: Array, deviation: float) -> None:
        sizes = np.maximum(moments[:, 0, 0], deviation)
        means = (moments[:, 0, 1:] / sizes[:, None]).clip(-1, 1)
        spreads = moments[:, 1:, 1:] / sizes[:, None, None] - means[:, :, None] * means[:, None]
        values, vectors = np.linalg.eigh(spreads, "U")
        values = np.maximum(values, np.maximum(deviation / sizes[:, None], 1e-6))
        reach = self.box_.reach
        self.weights_, self.means_ = sizes / sizes.sum(), self.box_.outwards(means)
        self.covariances_ = vectors * values[:, None] @ vectors.mT * np.outer(reach, reach)

    def _log_joint(self, unit: Array) -> Array:
        reach, centre = self.box_.reach, self.box_.centre
        densities = [
            stats.multivariate_normal(
                (mean - centre) / reach, spread / np.outer(reach, reach)
            ).logpdf(unit)
            for mean, spread in zip(self.means_, self.covariances_, strict=True)
        ]
        by_row = np.reshape(densities, (-1, len(unit))).T
        return np.asarray(by_row + np.log(self.weights_) - np.log(reach).sum())

    def predict_proba(self, X: ArrayLike) -> Array:
        return np.asarray(special.softmax(self._log_joint(self._inputs(X)), axis=1))

    def predict(self, X: ArrayLike) -> Array:
        return np.asarray(self.predict_proba(X).argmax(axis=1))

    def score_samples(self, X: ArrayLike) -> Array:
        return np.asarray(special.logsumexp(self._log_joint(self._inputs(X)), axis=1))

    def score(self, X: ArrayLike, y: Any = None) -> float:
        return float(self.score_samples(X).mean())
