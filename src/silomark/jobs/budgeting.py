"""Privacy budgets: for a plan, and in a site's ledger."""

from pathlib import Path

import numpy as np
from pydantic import BaseModel

from silomark.errors import FileError, PrivacyError
from silomark.files import StrPath, refuse_existing, write_atomic
from silomark.privacy.accounting import epsilon_of, noise_for, rdp_epsilon
from silomark.privacy.events import Event
from silomark.privacy.ledger import Ledger, beside
from silomark.privacy.mechanisms import check_positive
from silomark.study.settings import DEFAULT_DELTA

_MOST_STEPS = 10**9


class Budget(BaseModel):
    epsilon: float
    rdp_epsilon: float
    """The looser bound that Rényi accounting gives, as most papers report it."""
    delta: float
    noise_multiplier: float
    sample_rate: float
    steps: int


class Account(BaseModel):
    ledger: str
    epsilon: float
    """Spent so far, for each `unit`."""
    delta: float
    unit: str
    budget: float | None
    studies: list[str]


def budget(
    *,
    sample_rate: float,
    steps: int,
    delta: float = DEFAULT_DELTA,
    noise_multiplier: float | None = None,
    epsilon: float | None = None,
    plot: StrPath | None = None,
    force: bool = False,
) -> Budget:
    """The epsilon of DP-SGD with this noise, or the noise that it needs for this epsilon."""
    if (noise_multiplier is None) == (epsilon is None):
        raise PrivacyError("Give either --noise-multiplier or --epsilon, and the other is found.")
    if not 0 < sample_rate <= 1 or not 0 < steps <= _MOST_STEPS:
        raise PrivacyError(
            f"Give a sample rate above 0 and up to 1, and 1 to {_MOST_STEPS:,} steps."
        )
    if plot is not None:
        refuse_existing(Path(plot), force=force)
    if noise_multiplier is None:
        noise_multiplier = noise_for(epsilon or 0, delta, sample_rate, steps)
    check_positive(noise_multiplier=noise_multiplier)
    event = Event(noise_multiplier=noise_multiplier, sample_rate=sample_rate, steps=steps)
    found = Budget(
        epsilon=epsilon_of([event], delta),
        rdp_epsilon=rdp_epsilon([event], delta),
        delta=delta,
        **event.model_dump(),
    )
    if plot is not None:
        from silomark.report.charts import curve_file

        counts = sorted({max(1, round(n)) for n in steps * np.linspace(0, 1, 13)[1:] ** 2})
        curve = {n: epsilon_of([event.model_copy(update={"steps": n})], delta) for n in counts}
        write_atomic(Path(plot), curve_file({0: 0.0} | curve, "Steps", "Epsilon", Path(plot)))
    return found


def ledger(data: StrPath, *, budget: float | None = None, delta: float | None = None) -> Account:
    """What a site's data, or a `.ledger` file, has spent. `budget` sets its limit."""
    book = Ledger(beside(Path(data).resolve()))
    if book.path != Path(data).resolve() and not Path(data).exists():
        raise FileError(f"{data} does not exist. Name a site's data, or its .ledger file.")
    if budget is not None:
        check_positive(budget=budget, delta=DEFAULT_DELTA if delta is None else delta)
        book.set_budget(budget, delta)
    elif delta is not None:
        raise PrivacyError("--delta is part of a budget. Give --budget too.")
    pages = book.read()
    return Account(
        ledger=str(book.path),
        epsilon=pages.spent,
        delta=pages.delta,
        unit=pages.unit,
        budget=pages.budget,
        studies=[f"{entry.began} {entry.purpose}" for entry in pages.entries.values()],
    )
