"""Decides which of a table's columns a model should see, and as what."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from silomark.data.cells import PLACEHOLDERS, column_key, is_date
from silomark.data.columns import Column
from silomark.data.tables import Table
from silomark.study.settings import Cell, DataSettings

Tally = dict[float | str, tuple[Cell, int]]

MAX_CATEGORIES = 100
EMPTY = "empty"
_SAMPLE_ROWS = 1000
_MOST_CODES = 10
_SHORTEST_COUNT = 8
_DATES = "dates; turn them into an age or a duration to use them"
_PERSON = r"(patient|pat|pt|subject|subj|participant|person|study)"
_NUMBER = r"[ .-]?(id|no\.?|nr\.?|num|number|#)"
_PATIENT_ID = re.compile(rf"{_PERSON}{_NUMBER}|patient|subject|participant|mrn|pid|usubjid|id")
_IDENTIFIER = re.compile(
    rf"unnamed: ?\d+|index|idx|row({_NUMBER}|names?)?|#|(record|case|sample|visit){_NUMBER}"
    r"|id[ .-].*|.*[ .-]id|ssn|uuid|nhs number|(first |last |full |patient )?name|surname"
)


@dataclass
class Choice:
    patient_id: str | None
    features: dict[str, Literal["number"] | tuple[Cell, ...]] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def pooled_tally(columns: Sequence[Column], *, sample: bool = False) -> Tally:
    """Values and their counts over all sites. A sample bounds the cost of measurements."""
    pooled: Tally = {}
    for column in columns:
        part = column.sample(_SAMPLE_ROWS) if sample and column.is_numeric else column
        for value, (written, count) in part.tally().items():
            first, before = pooled.get(value, (written, 0))
            pooled[value] = first, before + count
    return pooled


def sorted_values(tally: Tally) -> tuple[Cell, ...]:
    return tuple(tally[value][0] for value in sorted(tally, key=lambda v: (isinstance(v, str), v)))


def choose_features(tables: Sequence[Table], settings: DataSettings) -> Choice:
    choice = Choice(settings.patient_id)
    named = {column_key(n): n for table in reversed(tables) for n in reversed(table.names)}
    in_order = dict.fromkeys(column_key(name) for table in tables for name in table.names)
    set_aside = {
        column_key(n) for n in (settings.label, settings.patient_id, *settings.ignore) if n
    }
    for key in (key for key in in_order if key not in set_aside):
        name = named[key]
        if not key:
            choice.notes.append("Left out the columns that have no name.")
        elif lacking := [table.path.name for table in tables if not table.has(name)]:
            choice.left_out[name] = f"not in {', '.join(lacking[:3])}"
        else:
            _decide(choice, name, [table.column(name) for table in tables])
    return choice


def _decide(choice: Choice, name: str, columns: Sequence[Column]) -> None:
    words = column_key(re.sub(r"(?<=[a-z])(?=I[Dd]$)", " ", name))
    if _PATIENT_ID.fullmatch(words):
        choice.left_out[name] = "names the patient"
        if choice.patient_id is None and _repeats(columns):
            choice.patient_id = name
            choice.notes.append(f"'{name}' repeats, so each patient's rows are kept together.")
    elif _IDENTIFIER.fullmatch(words):
        choice.left_out[name] = "an identifier"
    elif re.search(r"\b(date|dob)\b", words):
        choice.left_out[name] = _DATES
    elif not any(column.present().any() for column in columns):
        choice.left_out[name] = EMPTY
    elif _counts_rows(columns):
        choice.left_out[name] = "counts the rows"
    elif all(column.is_numeric for column in columns):
        choice.features[name] = "number"
    else:
        _decide_text(choice, name, columns)


def _repeats(columns: Sequence[Column]) -> bool:
    ids = [column.distinct for column in columns]
    distinct = {meant for _, meanings, _ in ids for meant in meanings} - {None}
    return len(distinct) < sum(int(column.present().sum()) for column in columns)


def _counts_rows(columns: Sequence[Column]) -> bool:
    """Whether the values are a row index, even one that was shuffled or shared out."""
    if not all(column.is_numeric for column in columns):
        return False
    longest = max(columns, key=lambda column: len(column.cells)).numbers()
    head = longest[:_SAMPLE_ROWS]
    if (head != np.round(head)).any() or len(np.unique(head)) < len(head):
        return False

    def is_run(values: Any) -> bool:
        return len(values) >= _SHORTEST_COUNT and bool((np.diff(np.sort(values)) == 1).all())

    return is_run(longest) or is_run(np.concatenate([column.numbers() for column in columns]))


def _decide_text(choice: Choice, name: str, columns: Sequence[Column]) -> None:
    pooled = pooled_tally(columns, sample=True)
    tally = {value: found for value, found in pooled.items() if value not in PLACEHOLDERS}
    cells = sum(count for _, count in tally.values())
    texts = {value: count for value, (_, count) in tally.items() if isinstance(value, str)}
    numbers = [value for value in tally if isinstance(value, float)]
    sampled = [tally[text][0] for text in list(texts)[:_SAMPLE_ROWS]]
    mostly_numbers = 2 * sum(texts.values()) <= cells
    # Grades such as 0, 1, 2 and "3+" are categories; a stray remark among measurements is not.
    are_codes = (
        len(numbers) <= min(_MOST_CODES, cells // 4)
        and all(number.is_integer() for number in numbers)
        and all(count > 1 for count in texts.values())
    )
    are_words = all(isinstance(written, str) for written, _ in tally.values())
    if not texts or (mostly_numbers and not are_codes and not are_words):
        choice.features[name] = "number"
    elif 2 * sum(map(is_date, sampled)) > len(sampled):
        choice.left_out[name] = _DATES
    elif len(tally) > min(MAX_CATEGORIES, max(2, cells // 2)):
        choice.left_out[name] = f"free text or an identifier ({len(tally):,} different values)"
    else:
        _take_categories(choice, name, columns)


def _take_categories(choice: Choice, name: str, columns: Sequence[Column]) -> None:
    tally = pooled_tally(columns)
    choice.features[name] = sorted_values(tally)
    if lone := sum(count == 1 for _, count in tally.values()):
        choice.notes.append(
            f"'{name}' has {lone} value(s) that occur only once. Check their spelling, and that "
            "they identify nobody: every party sees the categories."
        )
    spellings = [values for column in columns if len(values := set(column.tally())) > 1]
    if any(not (spellings[0] & others) for others in spellings[1:]):
        choice.notes.append(f"Two sites share no value of '{name}'. Is it coded differently?")
