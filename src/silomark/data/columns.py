"""One column of a site's data, read as numbers or as categories."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from silomark.data.cells import (
    PLACEHOLDERS,
    Meaning,
    decimal_mark,
    meaning,
    reads_two_ways,
    spelling,
)
from silomark.data.schema import Array
from silomark.errors import DataError
from silomark.study.settings import Cell

MAX_NUMBER = 1e18


class Column:
    """The index of `cells` holds the row numbers that the user sees."""

    def __init__(
        self,
        path: Path,
        name: str,
        cells: pd.Series,
        *,
        missing: Sequence[Cell] = (),
        decimal: str | None = ".",
    ) -> None:
        self.path, self.name, self.cells = path, name, cells
        self._codes = missing
        self._missing = {meaning(code) for code in missing}
        self._decimal = decimal

    @property
    def is_numeric(self) -> bool:
        """Whether the file itself holds nothing but numbers here."""
        return self.cells.dtype.kind in "iuf"

    def sample(self, rows: int) -> "Column":
        """About `rows` rows, evenly spread."""
        cells = self.cells.iloc[:: max(1, len(self.cells) // rows)]
        return Column(self.path, self.name, cells, missing=self._codes, decimal=self._decimal)

    def fault(self, faulty: Array, problem: str) -> DataError:
        """An error at the first faulty row. It never quotes the cell."""
        count = int(faulty.sum())
        more = f" (and {count - 1:,} more rows)" if count > 1 else ""
        row = self.cells.index[faulty.argmax()]
        return DataError(f"{self.path}, row {row}{more}, column '{self.name}': {problem}")

    @cached_property
    def distinct(self) -> tuple[Array, list[Meaning], list[object]]:
        """Each row's position among the distinct cells, their meanings, and the cells."""
        positions, found = pd.factorize(self.cells)
        cells = found.tolist()
        decimal = decimal_mark(cells) or self._decimal
        if decimal is None and any(doubts := [reads_two_ways(cell) for cell in cells]):
            raise self.fault(
                np.array([*doubts, False])[positions],
                "a number such as 1,234 or 1.234 can be read two ways. "
                'Set decimal = "." or decimal = "," under [data] (or pass --decimal).',
            )
        meanings = [meaning(cell, decimal or ".") for cell in cells]
        # pandas gives a missing cell position -1, so the last entry stands for those.
        kept = [None if meant in self._missing else meant for meant in meanings]
        return positions, [*kept, None], cells

    def where(self, by_distinct: Sequence[object]) -> Array:
        """Spread one value for each distinct cell over the rows."""
        spread: Array = np.array(by_distinct)[self.distinct[0]]
        return spread

    def numbers(self) -> Array:
        """The cells as float64, with NaN for missing."""
        if self.is_numeric:
            values: Array = self.cells.to_numpy(np.float64, na_value=np.nan)
            if codes := [code for code in self._missing if isinstance(code, float)]:
                values = np.where(np.isin(values, codes), np.nan, values)
        else:
            meanings = [None if meant in PLACEHOLDERS else meant for meant in self.distinct[1]]
            if any(texts := [isinstance(meant, str) for meant in meanings]):
                raise self.fault(
                    self.where(texts),
                    "this is not a number. Correct the cell, list its text under 'missing' "
                    "(--missing), or leave the column out with 'ignore' (--ignore).",
                )
            values = self.where([np.nan if meant is None else meant for meant in meanings])
        if max(np.fmax.reduce(values), -np.fmin.reduce(values)) > MAX_NUMBER:
            raise self.fault(
                np.abs(values) > MAX_NUMBER,
                f"this is infinite or beyond {MAX_NUMBER:g}. Correct the cell, or empty it.",
            )
        return values

    def present(self) -> Array:
        if self.is_numeric:
            return ~np.isnan(self.numbers())
        return self.where([meant is not None for meant in self.distinct[1]])

    def tally(self) -> dict[float | str, tuple[Cell, int]]:
        """For each value that is not missing, its first spelling and its count."""
        positions, meanings, cells = self.distinct
        counts = np.bincount(positions[positions >= 0], minlength=len(cells))
        found: dict[float | str, tuple[Cell, int]] = {}
        for meant, cell, count in zip(meanings, cells, counts.tolist(), strict=False):
            if meant is not None:
                written, before = found.get(meant) or (spelling(cell, meant), 0)
                found[meant] = written, before + count
        return found

    def positions_in(self, listed: Sequence[Cell], setting: str) -> Array:
        """Each row's position in `listed`, or -1 where it is missing."""
        known = {None: -1} | {meaning(value): place for place, value in enumerate(listed)}
        positions = self.where([known.get(meant, -2) for meant in self.distinct[1]])
        if (unknown := positions == -2).any():
            raise self.fault(
                unknown,
                f"this value is not among those that the study lists under {setting}. "
                "Correct or empty the cell, or add the value there before training.",
            )
        return positions
