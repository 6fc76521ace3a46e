"""What `stats` reports. No figure in it stands for fewer rows than `smallest_cell`."""

from typing import Literal

from pydantic import BaseModel


class Bin(BaseModel):
    """Values above `low` and up to `high`. None is an open end."""

    low: float | None
    high: float | None
    count: int


class Numbers(BaseModel):
    count: int | None = None
    mean: float | None = None
    variance: float | None = None
    """With n - 1 below the line."""
    quantiles: dict[str, float] = {}
    resolution: float | None = None
    """Each quantile is rounded up to a multiple of this."""
    histogram: list[Bin] = []


class Table(BaseModel):
    """Counts by level and class. Levels with a small cell are joined."""

    levels: list[str]
    counts: list[list[int]]
    chi_squared: float | None = None
    """Pearson's, without a continuity correction."""
    degrees_of_freedom: int | None = None
    p_value: float | None = None


class TTest(BaseModel):
    """Welch's test of the second class's mean less the first's."""

    counts: tuple[int, int]
    means: tuple[float, float]
    t: float
    degrees_of_freedom: float
    p_value: float


class Term(BaseModel):
    estimate: float
    standard_error: float
    p_value: float


class Regression(BaseModel):
    kind: Literal["linear", "logistic"]
    outcome: str
    rows: int
    """Those with no missing value among the outcome and the predictors."""
    terms: dict[str, Term]


class Statistics(BaseModel):
    version: Literal[1] = 1
    owner: str
    mode: str
    sites: list[str]
    smallest_cell: int
    epsilon: float | None
    """Under privacy, noise takes the place of `smallest_cell`."""
    rows: int
    label: str
    classes: list[str]
    """The columns of each table. Empty for a regression, whose tables have one column."""
    numbers: dict[str, Numbers]
    tables: dict[str, Table]
    t_tests: dict[str, TTest]
    correlations: dict[str, dict[str, float | None]]
    """Pearson's, over the rows that have both values."""
    regression: Regression | None
    notes: list[str]
