"""A schema for sites whose files never meet: each describes its own, and the rest is merging."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from silomark.data.agreeing import Agreement, check_classes, find_task, schema_of
from silomark.data.cells import column_key, meaning
from silomark.data.columns import Column
from silomark.data.features import EMPTY, choose_features, pooled_tally, sorted_values
from silomark.data.images import Images
from silomark.data.sources import Source
from silomark.data.tables import Table
from silomark.errors import DataError
from silomark.study.settings import Cell, DataSettings, Task, Width
from silomark.wire import Record

FEWEST_ROWS = 3
"""A category or class in fewer of a site's rows is one patient's value, and is not sent."""

Kind = Literal["number", "empty"] | tuple[Cell, ...]


class Description(Record):
    form: Literal["table", "array", "images"]
    shape: tuple[Width, ...]
    task: Task
    classes: tuple[Cell, ...]
    columns: dict[str, Kind]
    patient_id: str | None


def describe(source: Source, settings: DataSettings) -> tuple[Description, list[str]]:
    """What the study leaves open about this site's data, and notes for its operator."""
    notes: list[str] = []

    def common_values(column: Column) -> tuple[Cell, ...]:
        tally = pooled_tally([column])
        common = {value: found for value, found in tally.items() if found[1] >= FEWEST_ROWS}
        if rare := len(tally) - len(common):
            notes.append(f"{rare} rare value(s) of '{column.name}' are kept back.")
        return sorted_values(common)

    labels = source.labels()
    task = settings.task or find_task([labels], settings, is_table=isinstance(source, Table))
    is_open = task == "classification" and settings.classes is None
    found: dict[str, Any] = {"task": task, "classes": common_values(labels) if is_open else ()}
    found |= {"form": "table", "shape": (), "columns": {}, "patient_id": None}
    if not isinstance(source, Table):
        found |= {"form": "images" if isinstance(source, Images) else "array"}
        found["shape"] = source.shape()
    elif settings.features is None:
        chosen = choose_features([source], settings)
        found["patient_id"] = chosen.patient_id
        for name in source.names:
            if (kind := chosen.features.get(name)) is not None:
                is_number = kind == "number"
                found["columns"][name] = kind if is_number else common_values(source.column(name))
            elif (why := chosen.left_out.get(name)) == EMPTY:
                found["columns"][name] = "empty"
            elif why is not None:
                notes.append(f"Left out '{name}': {why}.")
    return Description(**found), notes


def _union(lists: Iterable[Sequence[Cell]]) -> tuple[Cell, ...]:
    tally: dict[Any, tuple[Cell, int]] = {}
    for value in (value for values in lists for value in values):
        tally.setdefault(meaning(value), (value, 1))
    tally.pop(None, None)
    return sorted_values(tally)


def merge(descriptions: Mapping[str, Description], settings: DataSettings) -> Agreement:
    described = list(descriptions.values())
    if len({one.form == "table" for one in described}) > 1:
        raise DataError("Some sites hold tables and others arrays or images. Use one form for all.")
    decided: dict[str, Any] = {"task": "regression"}
    if all(one.task == "classification" for one in described):
        classes = settings.classes or _union(
            [*(d.classes for d in described), settings.positive or ()]
        )
        check_classes(classes, settings.label or "y", settings)
        decided = {"task": "classification", "classes": classes}
    if described[0].form != "table":
        arrays = [one.shape for one in described if one.form == "array"]
        shape = (
            arrays[0] if arrays else (max(d.shape[0] for d in described), *described[0].shape[1:])
        )
        return Agreement(schema_of(settings.model_copy(update=decided), shape), {}, [])
    left_out: dict[str, str] = {}
    if settings.features is None:
        named = [one.patient_id for one in described if one.patient_id]
        decided["patient_id"] = named[0] if named else None
        decided["features"], left_out = _merged_columns(descriptions)
    return Agreement(schema_of(settings.model_copy(update=decided)), left_out, [])


def _merged_columns(
    descriptions: Mapping[str, Description],
) -> tuple[dict[str, Kind], dict[str, str]]:
    names: dict[str, str] = {}
    kinds: dict[str, dict[str, Kind]] = {}
    for site, description in descriptions.items():
        for name, kind in description.columns.items():
            kinds.setdefault(names.setdefault(column_key(name), name), {})[site] = kind
    features: dict[str, Kind] = {}
    left_out = {}
    for name, by_site in kinds.items():
        lists = [kind for kind in by_site.values() if isinstance(kind, tuple)]
        if lacking := [site for site in descriptions if site not in by_site]:
            left_out[name] = f"not offered by {', '.join(lacking[:3])}"
        elif categories := _union(lists):
            features[name] = categories
        elif lists or "number" not in by_site.values():
            left_out[name] = "no value is common enough to be named"
        else:
            features[name] = "number"
    return features, left_out
