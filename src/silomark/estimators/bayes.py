"""Gaussian naive Bayes from noisy counts, sums and squares (after Vaidya et al. 2013)."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from silomark.errors import PrivacyError
from silomark.estimators.base import Bounds, FromSums, PrivateClassifier
from silomark.federation.joint import Program
from silomark.models.weights import Array
from silomark.privacy.mechanisms import laplace


class GaussianNB(FromSums, PrivateClassifier):
    def __init__(
        self, *, epsilon: float = 1.0, bounds: Bounds = None, classes: ArrayLike | None = None
    ) -> None:
        self.epsilon, self.bounds, self.classes = epsilon, bounds, classes

    def fitting(self, X: ArrayLike, y: Any, sites: int) -> Program[Self]:
        if sites > 1 and self.classes is None:
            raise PrivacyError("Sites must agree on the labels. Give 'classes'.")
        unit, codes = self._labelled(X, y)
        width, members = unit.shape[1], np.eye(len(self.classes_))[codes]
        # A row is in one class, and |u| + |u² - 1/2| is at most 1.5.
        moments = np.column_stack([np.ones(len(unit)), unit, unit**2 - 0.5])
        sensitivity = 1 + 1.5 * width
        sums = yield laplace(members.T @ moments, sensitivity=sensitivity, epsilon=self.epsilon)
        deviation = sensitivity / self.epsilon * np.sqrt(2 * sites)
        counts = np.maximum(sums[:, :1], deviation / 2)
        means, errors = (sums[:, 1 : 1 + width] / counts).clip(-1, 1), deviation / counts
        variances = (sums[:, 1 + width :] / counts + 0.5 - means**2).clip(0, 1)
        # What the noise could explain is pulled towards the figure for all classes.
        overall, typical = (counts * np.array([means, variances])).sum(axis=1) / counts.sum()
        typical = np.maximum(typical, deviation * np.sqrt(len(counts)) / counts.sum()).clip(max=1)
        trust = typical**2 / (typical**2 + 10 * errors**2)
        means = overall + (means - overall) * 0.1 / (0.1 + errors**2)
        variances = np.maximum(typical + trust * (variances - typical), typical / 10)
        self.class_prior_ = counts[:, 0] / counts.sum()
        self.theta_, self.var_ = self.box_.outwards(means), variances * self.box_.reach**2
        return self

    def _scores(self, unit: Array) -> Array:
        x = self.box_.outwards(unit)
        misfits = [
            ((x - mean) ** 2 / variance + np.log(variance)).sum(axis=1)
            for mean, variance in zip(self.theta_, self.var_, strict=True)
        ]
        return np.asarray(np.log(self.class_prior_) - np.transpose(misfits) / 2)

    def predict_proba(self, X: ArrayLike) -> Array:
        return np.asarray(special.softmax(self._scores(self._inputs(X)), axis=1))
