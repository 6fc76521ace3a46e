"""Test metrics, built from integer counts that sites can pool without showing a row."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from pydantic import BaseModel, ConfigDict

from silomark.errors import ModelError
from silomark.models.weights import Array

TALLY_BITS = 71
_SMALLEST_GROUP = 10
_UNIT = 1 << 24
_CALIBRATION_BINS = 10
_MOST_CLASSES_FOR_AUC = 100
_TOTALS = 7


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class CalibrationBin(_Frozen):
    rows: int
    predicted: float
    observed: float


class Metrics(_Frozen):
    """Rounded results on test rows. What does not apply, or cannot be known, is None."""

    rows: int = 0
    accuracy: float | None = None
    auc: float | None = None
    """With more than two classes, the mean of each class against the rest."""
    calibration_error: float | None = None
    rmse: float | None = None
    r2: float | None = None
    calibration: tuple[CalibrationBin, ...] = ()
    """Groups of at least ten rows, from the lowest predictions to the highest."""
    imputed_cells: int = 0
    unlabelled_rows: int = 0

    def headline(self) -> "Metrics":
        """Enough for a learning curve. More, over changing sets of sites, could single one out."""
        return Metrics(rows=self.rows, accuracy=self.accuracy, rmse=self.rmse)


@dataclass(frozen=True)
class Tally:
    """What to count. `classes` is 0 for a regression, and `bins` is 0 to go without AUC."""

    classes: int
    bins: int = 0

    @classmethod
    def with_auc(cls, classes: int, resolution: int = 1024) -> "Tally":
        if not 0 < classes <= _MOST_CLASSES_FOR_AUC:
            return cls(classes)
        return cls(classes, resolution if classes == 2 else resolution // 4)

    @property
    def _curves(self) -> range:
        return range(1 if self.classes == 2 else 0, self.classes)

    @property
    def length(self) -> int:
        return _TOTALS + 3 * _CALIBRATION_BINS + 2 * self.bins * len(self._curves)

    def count(
        self, outputs: Array, y: Array, *, imputed: int = 0, unlabelled: int = 0
    ) -> list[int]:
        """Count one site's results. A regression's values are in standard deviations."""
        if not len(y):
            return [0, imputed, unlabelled] + [0] * (self.length - 3)
        if not np.isfinite(outputs).all():
            raise ModelError("The model answers NaN. If training diverged, lower learning_rate.")
        if self.classes:
            chances = probabilities(outputs)
            correct = chances.argmax(axis=1) == y
            totals = [int(correct.sum()), 0, 0, 0]
            binary = self.classes == 2
            predicted, observed = (chances[:, 1], y) if binary else (chances.max(axis=1), correct)
            positions = predicted
            histograms = self._histograms(chances, y) if self.bins else []
        else:
            y = y.astype(np.float64)
            totals = [0, *_fixed([np.sum((outputs - y) ** 2), np.sum(y), np.sum(y**2)])]
            predicted, observed, positions, histograms = outputs, y, outputs / 5 + 0.5, []
        bins = _binned(positions, _CALIBRATION_BINS)
        calibration = [
            value
            for weights in (None, predicted, observed)
            for value in _fixed(np.bincount(bins, weights, _CALIBRATION_BINS).tolist())
        ]
        return [len(y), imputed, unlabelled, *totals, *calibration, *histograms]

    def _histograms(self, chances: Array, y: Array) -> list[int]:
        # Binned by squashed log-odds, which keeps confident answers apart.
        log_odds = np.log(chances + 1e-300) - np.log(1 - chances + 1e-17)
        bins = _binned(0.5 + 0.5 * log_odds / (np.abs(log_odds) + 4), self.bins)
        return [
            count
            for c in self._curves
            for count in np.bincount(
                bins[:, c] + self.bins * (y == c), None, 2 * self.bins
            ).tolist()
        ]

    def metrics(self, counts: Sequence[int], mean: float = 0.0, deviation: float = 1.0) -> Metrics:
        """Summarise counts. `mean` and `deviation` restore a regression's units."""
        rows, imputed, unlabelled, correct, error, total, square = counts[:_TOTALS]
        found = Metrics(rows=rows, imputed_cells=imputed, unlabelled_rows=unlabelled)
        if not rows:
            return found
        end = _TOTALS + 3 * _CALIBRATION_BINS
        sums = np.array(counts[_TOTALS:end], np.float64).reshape(3, -1) / _UNIT
        calibration = tuple(
            CalibrationBin(
                rows=round(size),
                predicted=_rounded(mean + deviation * predicted / size),
                observed=_rounded(mean + deviation * observed / size),
            )
            for size, predicted, observed in _merged(sums.T)
        )
        if self.classes:
            scores = {
                "accuracy": round(correct / rows, 4),
                "auc": _auc(np.array(counts[end:], np.float64), self.bins),
                "calibration_error": round(float(np.abs(sums[1] - sums[2]).sum()) / rows, 4),
            }
        else:
            spread = square - total**2 / (rows * _UNIT)
            scores = {
                "rmse": _rounded(deviation * math.sqrt(error / _UNIT / rows)),
                "r2": round(1 - error / spread, 4) if spread > 1e-6 * square + 1 else None,
            }
        return found.model_copy(update={**scores, "calibration": calibration})


def _merged(bins: Array) -> list[Array]:
    """Join neighbouring bins until none is small enough to speak of one patient."""
    groups, pending = [], np.zeros(3)
    for sums in bins:
        pending = pending + sums
        if pending[0] >= _SMALLEST_GROUP:
            groups.append(pending)
            pending = np.zeros(3)
    return [*groups[:-1], groups[-1] + pending] if groups else []


def probabilities(logits: Array) -> Array:
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    chances: Array = odds / odds.sum(axis=1, keepdims=True)
    return chances


def _auc(histograms: Array, bins: int) -> float | None:
    areas = [
        float(
            positives @ (negatives.cumsum() - negatives / 2) / (positives.sum() * negatives.sum())
        )
        for negatives, positives in (histograms.reshape(-1, 2, bins) if bins else [])
        if positives.any() and negatives.any()
    ]
    return round(sum(areas) / len(areas), 4) if areas else None


def _binned(shares: Array, bins: int) -> Array:
    return np.asarray(np.clip(shares * bins, 0, bins - 1), np.int64)


def _fixed(values: Sequence[float]) -> list[int]:
    return [round(float(value) * _UNIT) for value in values]


def _rounded(value: float) -> float:
    return float(f"{value:.5g}")
