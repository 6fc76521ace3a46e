"""A site's rows as named columns."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from silomark.data.schema import Array, Rows, Schema


@dataclass(frozen=True, repr=False)
class Categories:
    levels: list[str]
    codes: Array
    """Each row's place among the levels, or -1."""


@dataclass(frozen=True, repr=False)
class Columns:
    numbers: dict[str, Array]
    """With NaN for missing."""
    categories: dict[str, Categories]
    label: str
    classes: Categories
    """The label, or one class for all rows where the label is a number."""

    @classmethod
    def of(cls, rows: Rows, schema: Schema) -> Self:
        found: dict[str, Array | Categories] = {}
        y = np.asarray(rows.y)
        for name, levels, span in schema.spans:
            block = rows.x[:, span]
            codes = np.where(np.isnan(block[:, 0]), -1, block.argmax(axis=1))
            found[name] = Categories([*map(str, levels)], codes) if levels else block[:, 0]
        ordered = {name: found[name] for name in schema.data.features or {}}
        label, classes = str(schema.data.label), Categories([*map(str, schema.answers)], y)
        if not schema.answers:
            ordered[label], classes = y, Categories(["all"], np.zeros(len(y), int))
        return cls(
            {name: c for name, c in ordered.items() if not isinstance(c, Categories)},
            {name: c for name, c in ordered.items() if isinstance(c, Categories)},
            label,
            classes,
        )
