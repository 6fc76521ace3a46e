"""Logistic regression and the SVM of Chaudhuri, Monteleoni and Sarwate 2011."""

import math
from abc import abstractmethod
from typing import Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import optimize, special

from silomark.errors import PrivacyError
from silomark.estimators.base import Bounds, PrivateClassifier
from silomark.models.weights import Array
from silomark.privacy import noise
from silomark.privacy.mechanisms import check_positive


class _Margins(PrivateClassifier):
    curvature: float
    """The most that the loss's second derivative can be."""

    def __init__(
        self,
        *,
        epsilon: float = 1.0,
        bounds: Bounds = None,
        classes: ArrayLike | None = None,
        method: Literal["objective", "output"] = "objective",
        alpha: float | None = None,
    ) -> None:
        """`alpha` weighs the L2 penalty against the summed loss. Left out, it suits the noise."""
        self.epsilon, self.bounds, self.classes = epsilon, bounds, classes
        self.method, self.alpha = method, alpha

    @abstractmethod
    def _loss(self, margins: Array) -> tuple[Array, Array]:
        """Its values, and its slopes, which lie between -1 and 0."""

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        if self.method not in ("objective", "output"):
            raise PrivacyError("Use method='objective' or method='output'.")
        unit, codes = self._labelled(X, y)
        if (count := len(self.classes_)) < 2:
            raise ValueError("The labels have one class. Give 'classes', or rows of two.")
        # Few rows fill their box, so most keep their length under a norm below the largest.
        rows, radius = np.column_stack([unit, np.ones(len(unit))]), math.sqrt(1 + unit.shape[1] / 4)
        rows /= np.maximum(radius, np.linalg.norm(rows, axis=1, keepdims=True))
        targets = [1] if count == 2 else range(count)
        signed = (rows * np.where(codes == target, 1, -1)[:, None] for target in targets)
        weights = np.array([self._one(one, self.epsilon / len(targets)) for one in signed]) / radius
        self.coef_ = weights[:, :-1] / self.box_.reach
        self.intercept_ = weights[:, -1] - self.coef_ @ self.box_.centre
        return self

    def _one(self, signed: Array, epsilon: float) -> Array:
        count, width = signed.shape
        suited = math.sqrt(width) / epsilon * 0.25
        if self.method == "output":  # Algorithm 1.
            alpha = self.alpha or math.sqrt(count * width) / epsilon * 0.1
            check_positive(alpha=alpha)
            weights = self._minimum(signed, alpha, np.zeros(width))
            return np.asarray(weights + noise.ball_laplace(width, 2 / (alpha * epsilon)))
        # Algorithm 2, with the penalty raised wherever it would take over half of epsilon.
        check_positive(alpha=self.alpha or suited)
        alpha = max(self.alpha or suited, self.curvature / math.expm1(min(epsilon / 4, 700)))
        left = epsilon - 2 * math.log1p(self.curvature / alpha)
        return self._minimum(signed, alpha, noise.ball_laplace(width, 2 / left))

    def _minimum(self, signed: Array, alpha: float, tilt: Array) -> Array:
        def objective(weights: Array) -> tuple[float, Array]:
            values, slopes = self._loss(signed @ weights)
            value = values.sum() + alpha / 2 * weights @ weights + tilt @ weights
            return value, slopes @ signed + alpha * weights + tilt

        exactly = {"ftol": 0, "gtol": 1e-9, "maxiter": 10_000}
        found = optimize.minimize(objective, 0 * tilt, jac=True, method="L-BFGS-B", options=exactly)
        return np.asarray(found.x)

    def _scores(self, unit: Array) -> Array:
        margins: Array = self.box_.outwards(unit) @ self.coef_.T + self.intercept_
        return np.hstack([-margins, margins]) if len(self.coef_) == 1 else margins

    def decision_function(self, X: ArrayLike) -> Array:
        scores = self._scores(self._inputs(X))
        return scores[:, 1] if len(self.coef_) == 1 else scores


class LogisticRegression(_Margins):
    """With more than two classes, each is fitted against the rest on an equal share of epsilon."""

    curvature = 0.25

    def _loss(self, margins: Array) -> tuple[Array, Array]:
        return np.logaddexp(0, -margins), -special.expit(-margins)

    def predict_proba(self, X: ArrayLike) -> Array:
        logarithms = special.log_expit(self._scores(self._inputs(X)))
        return np.asarray(special.softmax(logarithms, axis=1))


class LinearSVC(_Margins):
    """The hinge is rounded off within 0.5 of its corner (the paper's equation 7)."""

    curvature = 1.0

    def _loss(self, margins: Array) -> tuple[Array, Array]:
        bend = (1.5 - margins).clip(0, 1)
        return bend**2 / 2 + np.maximum(0, 0.5 - margins), -bend
