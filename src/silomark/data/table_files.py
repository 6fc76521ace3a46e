"""Finds the table in a CSV, TSV, Excel or Parquet file, as people really save them."""

import csv
import io
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Sequence
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any

import pandas as pd

from silomark.data.cells import MISSING, column_key, decimal_mark, reads_two_ways
from silomark.data.schema import check_values
from silomark.data.tables import Table
from silomark.errors import DataError, nearest
from silomark.files import check_size, check_unpacked, explained
from silomark.study.settings import DataSettings

MAX_TABLE_BYTES = 8 << 30
MAX_WORKBOOK_BYTES = 2 << 30
MAX_COLUMNS = 100_000
MAX_TITLE_ROWS = 100

_MAX_SAMPLED_LINE = 4 << 20
_SAMPLE_ROWS = 2 * MAX_TITLE_ROWS
# In order of preference: a comma may also be a decimal mark or part of a sentence.
_SEPARATORS = "\t;|,"
_MISSING_SPELLINGS = {form for code in MISSING for form in (code, code.upper())} | {"NaN"}

Grid = Sequence[Sequence[Any]]


def read_table(path: Path, settings: DataSettings) -> Table:
    check_size(path, MAX_TABLE_BYTES, "a table")
    suffix = path.suffix.lower()
    if suffix in (".xls", ".ods", ".numbers", ".gz", ".zip"):
        raise DataError(f"{path} is not a form that silomark reads. Save it as .xlsx or .csv.")
    with explained("read", path), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # About styles and mixed types, which do no harm here.
        if suffix in (".xlsx", ".xlsm"):
            return _read_workbook(path, settings)
        if suffix in (".parquet", ".pq"):
            return _read_parquet(path, settings)
        return _read_text(path, settings)


def _wanted(settings: DataSettings) -> list[str]:
    """The names that a header row is known by."""
    label = [settings.label] if settings.label else []
    return [*label, *(settings.features or ()), *(settings.columns or ())]


def _header_row(grid: Grid, settings: DataSettings) -> tuple[int, int] | None:
    """The row that names most wanted columns, and how many. None if no row is a header."""
    wanted = set(map(column_key, _wanted(settings)))
    scores = [(0, False, 0, 0)]
    for number, row in enumerate(grid[: MAX_TITLE_ROWS + 1]):
        if named := len(wanted.intersection(map(column_key, row))):
            scores.append((named, _filled(row) > 1, _worded(row), -number))
        if named == len(wanted) > 2:
            break
    named, is_row, _, number = max(scores)
    needed = len(settings.columns) // 2 + 1 if settings.columns else 1
    return (-number, named) if named >= needed and (is_row or len(wanted) <= 2) else None


def _filled(row: Sequence[Any]) -> int:
    return sum(cell is not None and str(cell).strip() != "" for cell in row)


def _worded(row: Sequence[Any]) -> int:
    return sum(isinstance(cell, str) and cell.strip()[:1].isalpha() for cell in row)


def _names(path: Path, grid: Grid, settings: DataSettings) -> tuple[list[str], int]:
    """The column names, and the number of rows above the data."""
    if not any(map(_filled, grid)):
        raise DataError(f"{path} is empty. Export the table again.")
    if max(map(len, grid)) > MAX_COLUMNS:
        raise DataError(f"{path} has over {MAX_COLUMNS:,} columns. Leave some out.")
    if header := _header_row(grid, settings):
        return ["" if cell is None else str(cell).strip() for cell in grid[header[0]]], header[
            0
        ] + 1
    width = _usual_width(grid)
    first = next(n for n, row in enumerate(grid) if len(row) == width and _filled(row))
    if settings.columns is None:
        name = _wanted(settings)[0]
        raise DataError(
            f"{path} has no column '{name}'.{nearest(name, map(str, grid[first]))} If the file "
            "has no header row, name its columns with 'columns' under [data] (or --columns)."
        )
    columns = list(settings.columns)
    if width == len(columns) - 1 and settings.features:  # New rows, which have no label yet.
        columns = [name for name in columns if column_key(name) != column_key(settings.label)]
    if width < len(columns) or any(_filled(row[len(columns) :]) for row in grid[first : first + 1]):
        raise DataError(
            f"{path} has no header and {width} columns, but 'columns' names "
            f"{len(settings.columns)}. Name every column, in order."
        )
    return columns, first


def _usual_width(grid: Grid) -> int:
    widths = Counter(len(row) for row in grid if _filled(row))
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _read_text(path: Path, settings: DataSettings) -> Table:
    try:
        with path.open(encoding=settings.encoding) as file:
            head = "".join(file.readline(_MAX_SAMPLED_LINE) for _ in range(_SAMPLE_ROWS))
            separator, grid = _split(head, settings)
            names, above = _names(path, grid, settings)
            sample = grid[above:]
            decimal = settings.decimal or _sampled_decimal(sample, separator)
            file.seek(0)
            list(islice(csv.reader(file, delimiter=separator, skipinitialspace=True), above))
            frame = pd.read_csv(
                file,
                sep=separator,
                names=range(max([len(names), *map(len, sample)])),
                index_col=False,
                decimal=decimal or ".",
                dtype=dict.fromkeys(_text_columns(sample, decimal), object),
                na_values=_MISSING_SPELLINGS | {c for c in settings.missing if isinstance(c, str)},
                keep_default_na=False,
                skip_blank_lines=False,
                skipinitialspace=True,
            )
    except (UnicodeError, LookupError):
        raise DataError(
            f"{path} is not text in the encoding '{settings.encoding}'. Save it as CSV UTF-8, "
            "or set 'encoding' under [data] (or --encoding), for example to cp1252 or utf-16."
        ) from None
    except (pd.errors.ParserError, csv.Error) as error:
        line = re.search(r"in line (\d+)", str(error))
        cause = f"row {above + int(line[1])} has more cells than the header" if line else error
        raise DataError(
            f"{path}: {cause}. Put text that holds the separator in quotes, and close each quote."
        ) from None
    if sample and all(len(row) == len(names) + 1 for row in sample if row):
        # R writes row names with no header above them.
        names = ["", *names] if frame.iloc[:, -1].notna().any() else names
    return Table(path, names, frame, first_row=above + 1, settings=settings, decimal=decimal)


def _split(head: str, settings: DataSettings) -> tuple[str, Grid]:
    """The separator, and the first rows as it cuts them."""

    def cut(separator: str) -> Grid:
        return list(csv.reader(io.StringIO(head), delimiter=separator, skipinitialspace=True))

    def fit(separator: str) -> tuple[int, bool, bool]:
        header, width = _header_row(grids[separator], settings), _usual_width(grids[separator])
        return header[1] if header else 0, width == len(settings.columns or ()), width > 1

    grids = {separator: cut(separator) for separator in _SEPARATORS if separator in head}
    best = max(grids, key=fit) if len(grids) > 1 else next(iter(grids), ",")
    return best, grids.get(best) or cut(best)


def _sampled_decimal(sample: Grid, separator: str) -> str | None:
    cells = list(chain.from_iterable(sample))
    with_commas = [cell for cell in cells if "," in cell] if "," in "".join(cells) else []
    if separator == "," and not any(map(reads_two_ways, with_commas)):
        return decimal_mark(with_commas) or "."
    return decimal_mark(cells)


def _text_columns(sample: Grid, decimal: str | None) -> list[int]:
    """The columns that pandas must leave as typed: words, codes, and doubtful numbers."""
    digits = rf"\d*+(?:[{decimal}]\d*+)?+" if decimal else r"\d*+"
    numbers = re.compile(rf"(?:[+-]?(?!0\d){digits}(?:[eE][+-]?\d+)?+ *\n)*+")
    return [
        index
        for index, cells in enumerate(zip_longest(*sample, fillvalue=""))
        if not numbers.fullmatch("\n".join([*set(cells) - _MISSING_SPELLINGS, ""]))
    ]


def _read_workbook(path: Path, settings: DataSettings) -> Table:
    try:
        check_unpacked(path, MAX_WORKBOOK_BYTES)
        sheets = pd.read_excel(path, sheet_name=None, header=None, dtype=object, na_filter=False)
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError):
        raise DataError(
            f"{path} is not a whole Excel workbook, or has a password. Save it again as .xlsx."
        ) from None
    grids = {name: sheet.head(_SAMPLE_ROWS).to_numpy().tolist() for name, sheet in sheets.items()}
    holding = [name for name, grid in grids.items() if _heads_a_table(grid, settings)]
    if len(holding) > 1:
        raise DataError(
            f"{path} has the table on several sheets ({', '.join(holding)}). "
            "Keep one, or join them into one."
        )
    chosen = holding[0] if holding else max(sheets, key=lambda name: sheets[name].size)
    names, above = _names(path, grids[chosen], settings)
    body = sheets[chosen].iloc[above:]
    decimal = settings.decimal or decimal_mark(c for row in grids[chosen][above:] for c in row)
    frame = body.mask(body == "").infer_objects()
    return Table(path, names, frame, first_row=above + 1, settings=settings, decimal=decimal)


def _heads_a_table(grid: Grid, settings: DataSettings) -> bool:
    """False for a sheet of notes that lists the columns' names down one column."""
    header = _header_row(grid, settings)
    if header is None:
        return False
    body = grid[header[0] + 1 :]
    return sum(map(_worded, body)) < sum(map(_filled, body)) or header[1] > 1


def _read_parquet(path: Path, settings: DataSettings) -> Table:
    import pyarrow.parquet

    try:
        metadata = pyarrow.parquet.read_metadata(path)
        check_values(metadata.num_rows * metadata.num_columns, path)
        frame = pd.read_parquet(path)
    except (pyarrow.ArrowException, ValueError):
        raise DataError(f"{path} is not a whole Parquet file. Export it again.") from None
    return frame_table(path, frame, settings)


def frame_table(path: Path, frame: pd.DataFrame, settings: DataSettings) -> Table:
    frame = frame.reset_index(drop=not any(frame.index.names))
    names = [str(name) for name in frame.columns]
    frame.columns = range(len(names))
    return Table(path, names, frame, first_row=1, settings=settings, decimal=settings.decimal)
