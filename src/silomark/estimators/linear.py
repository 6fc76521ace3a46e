"""Linear regression from noisy sufficient statistics."""

import math
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import RegressorMixin

from silomark.estimators.base import Bounds, Box, FromSums, PrivateEstimator
from silomark.federation.joint import Program
from silomark.models.weights import Array
from silomark.privacy.mechanisms import laplace


class LinearRegression(RegressorMixin, FromSums, PrivateEstimator):  # type: ignore[misc]
    """The functional mechanism (Zhang et al. 2012), with long rows weighed down, and a ridge as
    large as the noise."""

    def __init__(
        self, *, epsilon: float = 1.0, bounds: Bounds = None, target_bounds: Bounds = None
    ) -> None:
        self.epsilon, self.bounds, self.target_bounds = epsilon, bounds, target_bounds

    def fitting(self, X: ArrayLike, y: Any, sites: int) -> Program[Self]:
        unit, y = self._training(X, y, y_numeric=True)
        target_box, width = Box(self.target_bounds, 1, "target_bounds"), unit.shape[1] + 1
        rows, reach = np.column_stack([np.ones(len(unit)), unit]), 1 + 0.4 * unit.shape[1]
        weights = reach / np.maximum(reach, np.abs(rows).sum(axis=1))
        rows, targets = rows * weights[:, None], target_box.inwards(y) * weights
        # A row's L1 norm is at most `reach`, and so is its squared length.
        sensitivity, upper = (reach**2 + reach) / 2 + reach, np.triu_indices(width)
        exact = np.concatenate([(rows.T @ rows)[upper], targets @ rows])
        sums = yield laplace(exact, sensitivity=sensitivity, epsilon=self.epsilon)
        gram = np.zeros((width, width))
        gram[upper] = sums[:-width]
        values, vectors = np.linalg.eigh(gram, "U")
        ridge = 1.5 * sensitivity / self.epsilon * math.sqrt(2 * sites * width)
        solved = vectors @ (sums[-width:] @ vectors / (values.clip(0) + ridge))
        self.coef_ = solved[1:] * target_box.reach / self.box_.reach
        self.intercept_ = float(target_box.outwards(solved[:1])[0] - self.coef_ @ self.box_.centre)
        return self

    def predict(self, X: ArrayLike) -> Array:
        unit = self._inputs(X)
        return np.asarray(self.box_.outwards(unit) @ self.coef_ + self.intercept_)
