"""Fills in what a study leaves open about its data, from the files on this machine."""

from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from silomark.data.cells import column_key, meaning
from silomark.data.columns import Column
from silomark.data.features import choose_features, pooled_tally, sorted_values
from silomark.data.images import Images
from silomark.data.schema import Schema
from silomark.data.sources import Source
from silomark.data.tables import Table
from silomark.errors import DataError, StudyError, nearest
from silomark.study.settings import MAX_CLASSES, Cell, DataSettings, Task

_MOST_NUMBERED_CLASSES = 20
_TABLE_SETTINGS = ("columns", "features", "ignore", "patient_id", "missing_in")


@dataclass(frozen=True)
class Agreement:
    schema: Schema
    left_out: dict[str, str]
    """Columns that the model does not see, and why."""
    notes: list[str]


def agree(sources: Sequence[Source], settings: DataSettings) -> Agreement:
    tables = [source for source in sources if isinstance(source, Table)]
    if tables and len(tables) < len(sources):
        raise DataError("Some sites hold tables and others arrays or images. Use one form for all.")
    labels = [source.labels() for source in sources]
    task = settings.task or find_task(labels, settings, is_table=bool(tables))
    classes = _classes(labels, settings) if task == "classification" else settings.classes
    decided: dict[str, Any] = {"task": task, "classes": classes}
    if not tables:
        return Agreement(schema_of(settings.model_copy(update=decided), _shape(sources)), {}, [])
    _check_named_columns(tables, settings)
    if settings.features is not None:
        return Agreement(schema_of(settings.model_copy(update=decided)), {}, [])
    chosen = choose_features(tables, settings)
    decided |= {"features": chosen.features, "patient_id": chosen.patient_id}
    return Agreement(schema_of(settings.model_copy(update=decided)), chosen.left_out, chosen.notes)


def schema_of(data: DataSettings, shape: tuple[int, ...] | None = None) -> Schema:
    """The schema of settings that leave nothing open. Without a shape, the data is a table."""
    if data.task == "regression" and (data.classes or data.positive):
        raise StudyError("A regression has no 'classes' or 'positive'. Remove them from [data].")
    if shape is not None:
        if unused := [name for name in _TABLE_SETTINGS if getattr(data, name)]:
            raise StudyError(f"'{unused[0]}' is for tables, and no site holds one. Remove it.")
        return Schema(form="array", shape=shape, data=data)
    features = _without_ignored(data.features or {}, data)
    width = sum(1 if kind == "number" else len(kind) for kind in features.values())
    return Schema(form="table", shape=(width,), data=data.model_copy(update={"features": features}))


def _shape(sources: Sequence[Source]) -> tuple[int, ...]:
    shapes = [source.shape() for source in sources if not isinstance(source, Table)]
    if all(isinstance(source, Images) for source in sources):
        return max(shape[0] for shape in shapes), *shapes[0][1:]
    return next(s for s, source in zip(shapes, sources, strict=True) if type(source) is not Images)


def find_task(labels: Sequence[Column], settings: DataSettings, *, is_table: bool) -> Task:
    if settings.classes or settings.positive:
        return "classification"
    if not is_table and all(column.cells.dtype.kind != "f" for column in labels):
        return "classification"
    values = pooled_tally(labels, sample=True)
    numbers = [value for value in values if isinstance(value, float)]
    if 2 * len(numbers) < len(values) or len(values) <= 2:
        return "classification"
    whole = all(number.is_integer() for number in numbers)
    return "classification" if whole and len(numbers) <= _MOST_NUMBERED_CLASSES else "regression"


def _classes(labels: Sequence[Column], settings: DataSettings) -> tuple[Cell, ...]:
    name, classes = labels[0].name, settings.classes
    if classes is None:
        tally = pooled_tally(labels)
        rows = sum(count for _, count in tally.values())
        if len(tally) > min(MAX_CLASSES, max(_MOST_NUMBERED_CLASSES, rows // 2)):
            raise DataError(
                f"The label '{name}' has {len(tally):,} different values in {rows:,} rows. "
                'Choose another label, or set task = "regression" under [data].'
            )
        _refuse_misspelt(labels, tally)
        classes = sorted_values(tally)
    check_classes(classes, name, settings)
    return classes


def check_classes(classes: Sequence[Cell], name: str, settings: DataSettings) -> None:
    meanings = {meaning(value) for value in classes}
    if len(meanings) < max(2, len(classes)) or None in meanings:
        raise DataError(f"The label '{name}' needs at least two classes, all different.")
    positive = {meaning(value) for value in settings.positive or ()}
    if positive and not (meanings & positive and meanings - positive):
        raise StudyError(
            f"'positive' must name some, but not all, of the values of '{name}': "
            f"{', '.join(map(str, classes))}."
        )
    if stray := [value for value in settings.positive or () if meaning(value) not in meanings]:
        raise StudyError(
            f"'positive' names {stray[0]!r}, which no row has as its label. Remove it."
        )


def _refuse_misspelt(labels: Sequence[Column], tally: dict[float | str, tuple[Cell, int]]) -> None:
    """A class of one row that is nearly a common one's name is a slip, not a class."""
    common = [str(written).lower() for written, count in tally.values() if count >= 5]
    for value, (written, count) in tally.items():
        is_lone_word = count == 1 and isinstance(value, str) and not value[-1].isdigit()
        if is_lone_word and (close := get_close_matches(str(written).lower(), common, 1, 0.8)):
            column = next(column for column in labels if value in column.distinct[1])
            raise column.fault(
                column.where([meant == value for meant in column.distinct[1]]),
                f"this label occurs once, and looks like '{close[0]}' misspelt. Correct it, or "
                "list every class under 'classes'.",
            )


def _check_named_columns(tables: Sequence[Table], settings: DataSettings) -> None:
    known = [name for table in tables for name in table.names]
    for setting in ("ignore", "missing_in"):
        for name in getattr(settings, setting):
            if not any(table.has(name) for table in tables):
                raise StudyError(f"{setting}: no site has a column '{name}'.{nearest(name, known)}")


def _without_ignored(features: dict[str, Any], settings: DataSettings) -> dict[str, Any]:
    ignored = set(map(column_key, settings.ignore))
    kept = {name: kind for name, kind in features.items() if column_key(name) not in ignored}
    for name, kind in kept.items():
        if column_key(name) == column_key(settings.label):
            raise StudyError(f"'{name}' is the label, so it cannot be under [data.features] too.")
        meanings = {meaning(value) for value in kind} - {None}
        if kind != "number" and not 0 < len(meanings) == len(kind):
            raise StudyError(f"[data.features]: list each category of '{name}' once.")
    if not kept:
        raise DataError(
            "No column is left to learn from. Check that the sites' columns have the same names, "
            "or list them under [data.features]."
        )
    return kept
