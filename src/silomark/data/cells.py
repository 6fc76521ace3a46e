"""What one cell means, however it was typed."""

import math
import re
import unicodedata
from collections.abc import Iterable
from datetime import date, time
from functools import lru_cache
from typing import Any

import numpy as np

from silomark.study.settings import Cell

Meaning = float | str | None
"""A number, text in one spelling, or missing. Cells that mean the same are equal."""

_SPREADSHEET_ERRORS = ("#n/a", "#div/0!", "#value!", "#num!", "#null!", "#ref!", "#name?")
MISSING = ("", "?", "na", "n/a", "n.a.", "<na>", "nan", "null", r"\n", *_SPREADSHEET_ERRORS)
PLACEHOLDERS = (".", "-", "--")
"""Missing among numbers only: beside "+", a "-" is a result."""
_TRUTH = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_TYPOGRAPHY = str.maketrans("\u2212\u2013\u2014\u2019", "---'", "\u200b\ufeff")
_CURRENCY = re.compile(r"^([+-]?)[$€£¥] ?| ?[$€£¥]$")
_DECISIVE_VOTES = 100
_TWO_WAYS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_NUMBER = {
    mark: re.compile(
        rf"[+-]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{group} ']\d{{3}})+)(?:[{mark}]\d*)?|[{mark}]\d+)"
        r"(?:e[+-]?\d{1,3})?"
    )
    for mark, group in (".,", ",.")
}
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = re.compile(
    rf"(?:[a-z]+,? )?(?:\d{{1,4}}([-/.]) ?\d{{1,2}}\1 ?\d{{1,4}}|{_MONTH}[ -]\d{{1,4}}"
    rf"|\d{{1,2}}[a-z.]{{0,2}}[ -]?{_MONTH},?[ -]?\d{{2,4}}|\d{{1,2}}:\d\d).*"
)


def fold(text: str) -> str:
    """One spelling for text that differs only in letter case, spacing or typography."""
    plain = unicodedata.normalize("NFKC", text).translate(_TYPOGRAPHY)
    return " ".join(plain.casefold().split())


@lru_cache(maxsize=4096, typed=True)
def column_key(name: object) -> str:
    """What column names are matched by."""
    return re.sub(r"[ _]+", " ", fold(str(name))).strip()


def _bare_number(text: str) -> str:
    return _CURRENCY.sub(r"\1", text).removesuffix("%").rstrip()


def reads_two_ways(cell: Any) -> bool:
    """Whether this is a number such as 1,234, whose mark may be decimal or group thousands."""
    return isinstance(cell, str) and bool(_TWO_WAYS.fullmatch(_bare_number(fold(cell))))


def decimal_mark(cells: Iterable[Any]) -> str | None:
    """The decimal mark that most of these cells prove, if any does."""
    votes = {".": 0, ",": 0}
    for cell in cells:
        if isinstance(cell, str) and ("." in cell or "," in cell):
            text = _bare_number(fold(cell))
            fitting = [mark for mark in votes if _NUMBER[mark].fullmatch(text)]
            if len(fitting) == 1:
                votes[fitting[0]] += 1
                if votes[fitting[0]] == _DECISIVE_VOTES:
                    break
    return max(votes, key=votes.__getitem__) if any(votes.values()) else None


def meaning(cell: Any, decimal: str = ".") -> Meaning:
    if isinstance(cell, int | float | np.number | np.bool_):
        return None if math.isnan(cell) else float(cell)
    text = fold(str(cell))
    if text in MISSING:
        return None
    digits = _bare_number(text)
    for mark in (decimal, "," if decimal == "." else "."):
        if _NUMBER[mark].fullmatch(digits):
            number = float(re.sub(rf"[^\de+\-{mark}]", "", digits).replace(",", "."))
            return number / 100 if text.endswith("%") else number
    return _TRUTH.get(text, text)


def spelling(cell: Any, meant: Meaning) -> Cell:
    """How to write a cell back: a number as a number, and a word or code as the user did."""
    if isinstance(cell, bool | np.bool_):
        return bool(cell)
    text = str(cell).strip()
    if not isinstance(meant, float) or fold(text) in _TRUTH or re.fullmatch(r"0\d+", text):
        return text
    return int(meant) if meant.is_integer() else meant


def is_date(cell: Any) -> bool:
    return isinstance(cell, date | time) or bool(_DATE.fullmatch(fold(str(cell))))
