"""A site's table, whose columns are found by name."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from silomark.data.cells import column_key, fold, meaning
from silomark.data.columns import Column
from silomark.data.schema import Array, Schema, check_values
from silomark.errors import DataError, nearest
from silomark.study.settings import DataSettings

_TOTAL = re.compile(r"(grand )?(totals?|sum|mean|average):?")
_MAX_FOOTER_ROWS = 50


class Table:
    def __init__(
        self,
        path: Path,
        names: list[str],
        frame: pd.DataFrame,
        *,
        first_row: int,
        settings: DataSettings,
        decimal: str | None,
    ) -> None:
        self.path, self.names = path, names
        self._settings, self._decimal = settings, decimal
        self._columns: dict[str, Column] = {}
        self._places: dict[str, list[int]] = {}
        for place, name in enumerate(names):
            self._places.setdefault(column_key(name), []).append(place)
        frame.index = pd.RangeIndex(first_row, first_row + len(frame))
        self._frame = _without_footer(_without_empty_rows(frame))
        if self._frame.empty:
            raise DataError(f"{path} has no rows of data. Export the table again.")
        if frame.shape[1] > len(names):
            self._refuse_spilled_cells()

    def _refuse_spilled_cells(self) -> None:
        spilled = self._frame.iloc[:, len(self.names) :].notna().any(axis=1)
        if spilled.any():
            raise DataError(
                f"{self.path}: row {spilled.idxmax()} has more cells than the header. "
                "Put text or numbers that hold the separator in quotes."
            )

    def __len__(self) -> int:
        return len(self._frame)

    @property
    def row_names(self) -> Array:
        return np.asarray(self._frame.index)

    def has(self, name: str) -> bool:
        return column_key(name) in self._places

    def column(self, name: str) -> Column:
        key = column_key(name)
        if key not in self._columns:
            self._columns[key] = self._find(name, key)
        return self._columns[key]

    def _find(self, name: str, key: str) -> Column:
        places = self._places.get(key, [])
        if not places:
            raise DataError(
                f"{self.path} has no column '{name}'.{nearest(name, self.names)} "
                "Columns must have the same names in every file."
            )
        if len(places) > 1:
            raise DataError(f"{self.path} has {len(places)} columns named '{name}'. Rename one.")
        missing = list(self._settings.missing)
        for column, codes in self._settings.missing_in.items():
            missing += codes if column_key(column) == key else []
        cells = self._frame.iloc[:, places[0]]
        return Column(
            self.path, self.names[places[0]], cells, missing=missing, decimal=self._decimal
        )

    def labels(self) -> Column:
        return self.column(self._settings.label or "")

    def keep(self, rows: Array) -> None:
        self._frame, self._columns = self._frame[rows], {}

    def inputs(self, schema: Schema) -> tuple[Array, dict[str, int]]:
        """The model's inputs, and how many cells each column lacks."""
        check_values(len(self) * schema.shape[0], self.path)
        # Filled a column at a time, which is several times faster in this order.
        x = np.empty((len(self), schema.shape[0]), order="F")
        missing = {}
        for name, categories, span in schema.spans:
            if categories:
                positions = self.column(name).positions_in(categories, "[data.features]")
                x[:, span] = positions[:, None] == np.arange(len(categories))
                x[positions < 0, span] = np.nan
            else:
                x[:, span.start] = self.column(name).numbers()
            missing[name] = int(np.count_nonzero(np.isnan(x[:, span.start])))
        return x, {name: count for name, count in missing.items() if count}


def _without_empty_rows(frame: pd.DataFrame) -> pd.DataFrame:
    # Narrowed a column at a time, so that a table with no empty rows costs one column.
    empty = np.arange(len(frame))
    for place in range(frame.shape[1]):
        empty = empty[frame.iloc[:, place].iloc[empty].isna().to_numpy()]
        if not len(empty):
            return frame
    return frame.drop(frame.index[empty])


def _without_footer(frame: pd.DataFrame) -> pd.DataFrame:
    """Drop the notes and totals under a table."""
    end = len(frame)
    while end > max(1, len(frame) - _MAX_FOOTER_ROWS) and frame.shape[1] > 1:
        if not isinstance(frame.iat[end - 1, 0], str) and pd.notna(frame.iat[end - 1, 0]):
            break
        filled = frame.iloc[end - 1].dropna()
        first = filled.iloc[0]
        is_word = isinstance(first, str) and isinstance(meaning(first), str)
        if not is_word or (frame[filled.index[0]] == first).sum() > 1:
            break
        is_note = len(filled) == 1 and (frame.shape[1] > 2 or " " in first)
        if not is_note and not _TOTAL.fullmatch(fold(first)):
            break
        end -= 1
    return frame.iloc[:end]
