"""The schema that all sites share, and rows encoded by it."""

from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, Literal

from numpy.typing import NDArray
from pydantic import PositiveInt

from silomark.data.cells import column_key, meaning
from silomark.errors import DataError
from silomark.study.settings import Cell, DataSettings, Section

Array = NDArray[Any]
Form = Literal["table", "array", "dataset"]

MAX_SITE_VALUES = 4_000_000_000


class Schema(Section):
    """Public: the coordinator, every site and the model file all hold it."""

    form: Form
    shape: tuple[PositiveInt, ...]
    """One row's input to the model."""
    data: DataSettings
    """With the task, classes and features filled in."""

    @property
    def answers(self) -> tuple[Cell, ...]:
        """What each of a classifier's outputs is called. Empty for regression."""
        classes = self.data.classes or ()
        if not self.data.positive:
            return classes
        sides = self.class_outputs()
        if len(classes) == 2:
            return classes[sides.index(0)], classes[sides.index(1)]
        side_of = dict(zip(map(meaning, classes), sides, strict=True))
        if side_of.get(0.0) == 0 and side_of.get(1.0, 1) == 1:
            return 0, 1
        return "negative", "positive"

    def class_outputs(self) -> list[int]:
        """The model output that each class belongs to."""
        classes = self.data.classes or ()
        if not self.data.positive:
            return list(range(len(classes)))
        positive = {meaning(value) for value in self.data.positive}
        return [int(meaning(value) in positive) for value in classes]

    @property
    def outputs(self) -> int:
        return len(self.answers) or 1

    @property
    def features(self) -> list[tuple[str, tuple[Cell, ...] | None]]:
        """Columns and their categories, in the model's order, which no file's order affects."""
        ordered = sorted((self.data.features or {}).items(), key=lambda item: column_key(item[0]))
        return [(name, None if kind == "number" else kind) for name, kind in ordered]

    @property
    def spans(self) -> list[tuple[str, tuple[Cell, ...] | None, slice]]:
        """`features`, each with the inputs that it fills."""
        ends = accumulate(len(kinds or [None]) for _, kinds in self.features)
        return [
            (name, kinds, slice(end - len(kinds or [None]), end))
            for (name, kinds), end in zip(self.features, ends, strict=True)
        ]


@dataclass(frozen=True, repr=False)
class Rows:
    """Unscaled inputs, with NaN for missing."""

    x: Array
    y: Array | None
    names: Array
    """Each row's number or file name."""
    patients: Array | None = None
    missing: dict[str, int] = field(default_factory=dict)
    """How many cells each column lacks."""
    unlabelled: int = 0
    """How many rows were left out for lack of a label."""


def check_values(count: int, source: object) -> None:
    if count > MAX_SITE_VALUES:
        raise DataError(
            f"{source} comes to {count:,} values, and a site may hold {MAX_SITE_VALUES:,}. "
            "Use fewer rows, fewer categories or a smaller image_size."
        )
