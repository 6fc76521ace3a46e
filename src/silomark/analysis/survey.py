"""All that `stats` works out, as one program."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from silomark.analysis import counting
from silomark.analysis.columns import Categories, Columns
from silomark.analysis.moments import correlations, moments, t_tests
from silomark.analysis.regression import regress
from silomark.analysis.results import Numbers, Regression
from silomark.data.schema import Array
from silomark.errors import DataError
from silomark.federation.joint import Program

MAX_TERMS = 300


@dataclass(frozen=True)
class Question:
    outcome: str
    predictors: Sequence[str]
    smallest: int


def survey(columns: Columns, question: Question) -> Program[dict[str, Any]]:
    """Returns the findings among the fields of `Statistics`."""
    classes, smallest = columns.classes, question.smallest
    sizes = yield np.bincount(classes.codes, minlength=len(classes.levels))
    if sizes.sum() < smallest:
        raise DataError(f"The sites have fewer than {smallest} rows in all. Nothing can be shown.")
    notes = []
    if sizes.min() < smallest:
        classes = Categories(["all"], np.zeros_like(classes.codes))
        notes.append(f"A class has fewer than {smallest} rows, so nothing is shown by class.")
    coded = yield from counting.as_codes(columns.numbers)
    tabled = columns.categories | coded
    crossed = yield from counting.cross_counts([*tabled.values()], classes)
    counts = dict(zip(tabled, crossed, strict=True))
    groups = {
        name: counting.level_groups(cells, smallest, in_order=name in coded)
        for name, cells in counts.items()
    }
    tables = {
        n: counting.table(tabled[n].levels, counts[n], groups[n]) for n in tabled if groups[n]
    }
    # A mean of codes would give away the cells that were joined.
    rare = [n for n in coded if any(0 < total < smallest for total in counts[n].sum(axis=1))]
    joined = [n for n in coded if len(groups[n]) < counts[n].any(axis=1).sum()]
    if rare:
        notes.append(f"Rare codes keep back the means of: {', '.join(rare)}.")
    numbers = {name: x for name, x in columns.numbers.items() if name not in rare}
    findings: dict[str, Any] = {"numbers": {}, "correlations": {}, "t_tests": {}}
    if numbers:
        findings |= yield from _numbers(numbers, coded, smallest)
    compared = {name: x for name, x in numbers.items() if name not in joined}
    if compared and len(classes.levels) == 2:
        tests = yield from t_tests(_matrix(compared), classes.codes == 1, smallest)
        findings["t_tests"] = {n: test for n, test in zip(compared, tests, strict=True) if test}
    fit = yield from _regression(columns, question, groups, rare)
    if isinstance(fit, str):
        notes.append(f"There is no regression: {fit}.")
    return findings | {
        "rows": sizes.sum(),
        "classes": classes.levels if len(classes.levels) > 1 else [],
        "tables": tables,
        "regression": None if isinstance(fit, str) else fit,
        "notes": notes,
    }


def _matrix(columns: dict[str, Array]) -> Array:
    return np.column_stack([*columns.values()]).astype(np.float64, copy=False)


def _numbers(
    numbers: dict[str, Array], coded: dict[str, Categories], smallest: int
) -> Program[dict[str, Any]]:
    x = _matrix(numbers)
    pooled = yield from moments(x)
    ordered = [np.sort(column) for column in numbers.values()]
    quantiles = yield from counting.quantiles(ordered, pooled, smallest)
    histograms = yield from counting.histograms(ordered, pooled, smallest)
    matrix = yield from correlations(x, pooled, smallest)
    summaries = {
        name: Numbers(
            count=pooled.counts[n],
            mean=pooled.means[n],
            variance=pooled.variances[n],
            quantiles=quantiles[n][0],
            resolution=quantiles[n][1] if quantiles[n][0] else None,
            histogram=[] if name in coded else histograms[n],
        )
        if pooled.counts[n] >= smallest
        else Numbers()
        for n, name in enumerate(numbers)
    }
    rows = np.where(np.isnan(matrix), None, matrix).tolist()  # type: ignore[call-overload]
    by_name = [dict(zip(numbers, row, strict=True)) for row in rows]
    return {"numbers": summaries, "correlations": dict(zip(numbers, by_name, strict=True))}


def _regression(
    columns: Columns, question: Question, groups: dict[str, list[list[int]]], rare: Sequence[str]
) -> Program[Regression | str]:
    outcome, logistic = question.outcome, question.outcome not in columns.numbers
    if logistic and len(columns.classes.levels) != 2:
        return "the label has more than two classes. Set 'positive', or pass --outcome"
    if outcome in rare:
        return "the outcome has rare codes"
    terms: dict[str, Array] = {}
    for name in question.predictors:
        if name in columns.numbers and name not in rare:
            terms[name] = columns.numbers[name]
            continue
        # Against the first level, and joined as in the column's table.
        category = columns.categories.get(name)
        codes = category.codes if category else np.nan_to_num(columns.numbers[name], nan=-1)
        for group in groups[name][1:]:
            levels = " or ".join(category.levels[n] if category else str(n) for n in group)
            terms[f"{name} = {levels}"] = np.where(codes < 0, np.nan, np.isin(codes, group))
    if not 0 < len(terms) <= MAX_TERMS:
        return f"it takes 1 to {MAX_TERMS} terms. Name them with --predictors"
    y = columns.classes.codes.astype(float) if logistic else columns.numbers[outcome]
    return (
        yield from regress(
            _matrix(terms), [*terms], y, outcome, logistic=logistic, smallest=question.smallest
        )
    )
