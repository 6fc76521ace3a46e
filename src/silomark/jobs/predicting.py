"""Uses a trained model on new rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from silomark.data.columns import Column
from silomark.data.features import sorted_values
from silomark.data.schema import Array
from silomark.data.sources import drop_unlabelled, encode
from silomark.data.tables import Table
from silomark.errors import DataError
from silomark.files import StrPath
from silomark.jobs.predictor import Data, Trained
from silomark.models.building import Builder
from silomark.study.settings import Cell
from silomark.training.metrics import Metrics, Tally, probabilities

MAX_SUBGROUPS = 100
_MOST_UNBANDED_NUMBERS = 12
# Nothing is sent anywhere, so the histogram can be fine enough for an exact AUC.
_AUC_RESOLUTION = 1 << 16


@dataclass(frozen=True, repr=False)
class Predictions:
    rows: list[int | str]
    """Each row's number in the file, or each image's name."""
    predictions: list[Cell]
    """In the user's own labels, or in the target's own units."""
    classes: list[Cell]
    probabilities: Array | None
    """A column for each of `classes`. None for a regression."""


class Evaluation(Metrics):
    subgroups: dict[str, dict[str, Metrics]]
    """By column, and then by that column's value."""


def predict(
    model: StrPath,
    data: Data,
    *,
    builder: str | Builder | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
    device: str = "auto",
) -> Predictions:
    """Predict for each row of a file, a folder of images, a DataFrame or an array."""
    predictor = Trained(model, builder, device)
    source = predictor.open(data, encoding=encoding, decimal=decimal)
    rows = encode(source, predictor.schema, labelled=False)
    outputs, classes = predictor.outputs(rows), list(predictor.schema.answers)
    if not classes:
        values = predictor.units.predictions(outputs).tolist()
        return Predictions(rows.names.tolist(), values, [], None)
    answers = [classes[output] for output in outputs.argmax(axis=1).tolist()]
    return Predictions(rows.names.tolist(), answers, classes, probabilities(outputs))


def evaluate(
    model: StrPath,
    data: Data,
    *,
    by: str | list[str] | None = None,
    builder: str | Builder | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
    device: str = "auto",
) -> Evaluation:
    """Score a model on labelled rows, and on the subgroups of each column in `by`."""
    predictor = Trained(model, builder, device)
    source = predictor.open(data, encoding=encoding, decimal=decimal)
    unlabelled = drop_unlabelled(source)
    rows, units = encode(source, predictor.schema, labelled=True), predictor.units
    tally = Tally.with_auc(len(predictor.schema.answers), _AUC_RESOLUTION)
    outputs, y = predictor.outputs(rows), np.asarray(rows.y)
    y = y if tally.classes else units.targets(y)

    def score(chosen: Array | slice, **lacking: int) -> Metrics:
        counts = tally.count(outputs[chosen], y[chosen], **lacking)
        return tally.metrics(counts, units.target_mean, units.target_deviation)

    subgroups = {}
    for name in [by] if isinstance(by, str) else by or []:
        if not isinstance(source, Table):
            raise DataError("Subgroups need a table's column, and this data has none.")
        groups = _subgroups(source.column(name))
        subgroups[name] = {title: score(chosen) for title, chosen in groups.items() if chosen.any()}
    overall = score(slice(None), imputed=sum(rows.missing.values()), unlabelled=unlabelled)
    return Evaluation(**dict(overall), subgroups=subgroups)


def _subgroups(column: Column) -> dict[str, Any]:
    """Each value's rows, or each quartile's where the values are measurements."""
    tally = column.tally()
    if len(tally) > _MOST_UNBANDED_NUMBERS and all(isinstance(value, float) for value in tally):
        values = column.numbers()
        bands = np.digitize(values, np.nanquantile(values, [0.25, 0.5, 0.75]), right=True)
        chosen = [(bands == band) & ~np.isnan(values) for band in range(4)]
        groups = {f"{values[c].min():g} to {values[c].max():g}": c for c in chosen if c.any()}
    elif len(tally) <= MAX_SUBGROUPS:
        listed = sorted_values(tally)
        positions = column.positions_in(listed, "this column")
        groups = {str(value): positions == place for place, value in enumerate(listed)}
    else:
        raise DataError(
            f"'{column.name}' has over {MAX_SUBGROUPS} values. Group by another column."
        )
    return groups | {"(missing)": ~column.present()}
