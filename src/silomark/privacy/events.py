"""What was released. Spent privacy is a list of these, and epsilon is derived from it."""

from collections import Counter
from collections.abc import Iterable

from pydantic import Field

from silomark.wire import Record


class Event(Record):
    """Gaussian releases, each of a Poisson sample, with noise of so many sensitivities."""

    noise_multiplier: float = Field(ge=1e-9, le=1e13)
    sample_rate: float = Field(default=1.0, ge=1e-12, le=1)
    steps: int = Field(default=1, ge=1, le=10**12)


def merged(events: Iterable[Event]) -> tuple[Event, ...]:
    steps: Counter[Event] = Counter()
    for event in events:
        steps[event.model_copy(update={"steps": 1})] += event.steps
    return tuple(event.model_copy(update={"steps": count}) for event, count in steps.items())
