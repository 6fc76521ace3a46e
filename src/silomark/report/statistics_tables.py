"""Joint statistics as tables of text, for the terminal and the page alike."""

import math
from typing import NamedTuple

from silomark.analysis.counting import SHARES
from silomark.analysis.results import Statistics


class TextTable(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]


def _figure(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e15 or isinstance(value, int) else f"{value:.4g}"


def _row(name: str, *values: float | None) -> list[str]:
    return [name, *map(_figure, values)]


def text_tables(found: Statistics) -> list[TextTable]:
    shares = [f"{share:.0%}" for share in SHARES]
    numbers = [
        _row(
            name,
            one.count,
            one.mean,
            one.variance and math.sqrt(one.variance),
            *map(one.quantiles.get, shares),
        )
        for name, one in found.numbers.items()
    ]
    counts = [
        _row(f"{name} = {level}", *cells) + _row("", table.chi_squared, table.p_value)[1:]
        if first == 0
        else [*_row(f"{name} = {level}", *cells), "", ""]
        for name, table in found.tables.items()
        for first, (level, cells) in enumerate(zip(table.levels, table.counts, strict=True))
    ]
    classes = [f"{found.label} = {name}" for name in found.classes] or ["Rows"]
    tests = [_row(name, *one.means, one.t, one.p_value) for name, one in found.t_tests.items()]
    tables = [
        TextTable("Numbers", ["", "Rows", "Mean", "SD", *shares], numbers),
        TextTable("Counts", ["", *classes, "Chi-squared", "p"], counts),
        TextTable("Means by class, with Welch's test", ["", *classes, "t", "p"], tests),
    ]
    if fit := found.regression:
        title = f"{fit.kind.capitalize()} regression of {fit.outcome}, on {fit.rows:,} whole rows"
        terms = [_row(n, t.estimate, t.standard_error, t.p_value) for n, t in fit.terms.items()]
        tables.append(TextTable(title, ["", "Estimate", "Standard error", "p"], terms))
    return [table for table in tables if table.rows]


def aligned(table: TextTable) -> list[str]:
    rows = [table.header, *table.rows]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = [
        "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows
    ]
    return [table.title, *map(str.rstrip, lines), ""]
