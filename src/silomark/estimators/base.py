"""What the private estimators share: bounds, labels, and fitting from noisy sums."""

from abc import ABC, abstractmethod
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from silomark.errors import PrivacyError
from silomark.federation.joint import Program
from silomark.models.weights import Array
from silomark.privacy.mechanisms import check_positive

Bounds = tuple[ArrayLike, ArrayLike] | None


class Box:
    """Maps values within their bounds onto -1 to 1."""

    def __init__(self, bounds: Bounds, width: int, name: str = "bounds") -> None:
        try:
            low, high = (np.broadcast_to(np.asarray(end, float), width) for end in bounds or ())
            if not np.isfinite(high - low).all() or (low >= high).any():
                raise ValueError
        except (TypeError, ValueError):
            raise PrivacyError(
                f"Give {name}=(low, high), each a number or one for each of the {width} columns. "
                "Take them from what you know: reading them from the data would leak it."
            ) from None
        self.centre, self.reach = (low + high) / 2, (high - low) / 2

    def inwards(self, values: Array) -> Array:
        unit: Array = ((values - self.centre) / self.reach).clip(-1, 1)
        return unit

    def outwards(self, unit: Array) -> Array:
        values: Array = unit * self.reach + self.centre
        return values


class PrivateEstimator(BaseEstimator):  # type: ignore[misc]
    epsilon: float
    bounds: Bounds

    def _training(self, X: ArrayLike, y: Any = "no_validation", **checks: Any) -> tuple[Array, Any]:
        check_positive(epsilon=self.epsilon)
        checked = validate_data(self, X, y, dtype=np.float64, **checks)
        x, y = checked if isinstance(checked, tuple) else (checked, None)
        self.box_ = Box(self.bounds, x.shape[1])
        return self.box_.inwards(x), y

    def _inputs(self, X: ArrayLike) -> Array:
        check_is_fitted(self)
        return self.box_.inwards(validate_data(self, X, dtype=np.float64, reset=False))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.non_deterministic = True
        for scored in filter(None, (tags.classifier_tags, tags.regressor_tags)):
            scored.poor_score = True
        return tags


class PrivateClassifier(ClassifierMixin, PrivateEstimator, ABC):  # type: ignore[misc]
    classes: ArrayLike | None

    def _labelled(self, X: ArrayLike, y: ArrayLike) -> tuple[Array, Array]:
        """The rows, and each one's place among the classes."""
        unit, labels = self._training(X, y)
        check_classification_targets(labels)
        self.classes_ = np.unique(labels if self.classes is None else self.classes)
        if not np.isin(labels, self.classes_).all():
            raise PrivacyError("A label is not among 'classes'. List every class there.")
        return unit, np.searchsorted(self.classes_, labels)

    @abstractmethod
    def _scores(self, unit: Array) -> Array:
        """A column for each class. The highest wins."""

    def predict(self, X: ArrayLike) -> Array:
        best = self._scores(self._inputs(X)).argmax(axis=1)
        return np.asarray(self.classes_[best])


class FromSums(ABC):
    """An estimator that sees its rows only through noisy sums, and so also fits across sites."""

    @abstractmethod
    def fitting(self, X: ArrayLike, y: Any, sites: int) -> Program[Self]:
        """Yields one site's noisy sums, and is sent them added up over all `sites`."""

    def fit(self, X: ArrayLike, y: Any = None) -> Self:
        program, sums = self.fitting(X, y, 1), None
        while True:
            try:
                sums = np.asarray(program.send(sums), np.float64)  # type: ignore[arg-type]
            except StopIteration:
                return self
