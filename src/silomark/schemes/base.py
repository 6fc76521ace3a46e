"""What every watermark scheme is: it gathers, teaches, and is read."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

import numpy as np

from silomark import keystream
from silomark.data.schema import Array, Schema
from silomark.errors import ModelError
from silomark.models.weights import Weights
from silomark.schemes.space import Space
from silomark.training.bench import Bench
from silomark.training.loop import Lesson
from silomark.watermark import chance
from silomark.watermark.key import OwnerKey
from silomark.watermark.keygen import fresh_seeds
from silomark.watermark.suspect import Suspect


class Reading(NamedTuple):
    log10_p: float
    wdr: float
    """The share of triggers or bits that match."""
    bits: int
    level: float = chance.FALSE_ALARM_RATE
    """The p-value that counts as marked, which is all that this kind of evidence supports."""
    evidence: str = "exact"
    is_whole: bool = True
    """Whether any further condition of the scheme holds."""

    @property
    def marked(self) -> bool:
        return self.is_whole and self.log10_p <= np.log10(self.level) + 1e-12


@dataclass(frozen=True, repr=False)
class Access:
    """What there is of a suspect."""

    answers: Callable[[Array], Array]
    """Each input's class, or -1."""
    weights: Weights | None = None
    bench: Callable[[], Bench] | None = None

    @classmethod
    def of(cls, bench: Bench) -> "Access":
        return cls(bench.answers, bench.weights(), lambda: bench)


class Scheme(ABC):
    """All its secrets come from `seed`. `kept` is what else the key has to remember."""

    default_size: ClassVar[int] = 100
    """Triggers to train on, or bits."""
    rate: ClassVar[float] = 2e-3
    effort: ClassVar[int] = 1
    """A multiplier on the steps of fine-tuning."""
    by_queries: ClassVar[bool] = False
    takes_tables: ClassVar[bool] = True
    fingerprints: ClassVar[bool] = False
    needs_a_trained_model: ClassVar[bool] = False

    def __init__(self, key: OwnerKey, seed: bytes, schema: Schema, size: int, kept: Weights):
        self.key, self._seed, self.schema, self.size, self.kept = key, seed, schema, size, kept
        self.classes = len(schema.answers)

    def seed(self, purpose: str) -> bytes:
        return keystream.derive(self._seed, purpose)

    def rekeyed(self) -> Self:
        """What a claimant with other secrets would hold."""
        key = self.key.model_copy(update={"seeds": fresh_seeds()})
        return type(self)(key, key.seed("mark"), self.schema, self.size, self.kept)

    @property
    def space(self) -> Space:
        return Space(self.schema, self.kept["levels"])

    def gather(self, bench: Bench) -> None:  # noqa: B027
        """Fill `kept` from the unmarked model and its rows."""

    def lessons(self, bench: Bench) -> Sequence[Lesson]:
        return ()

    def finish(self, bench: Bench) -> None:  # noqa: B027
        """Called when training has ended."""

    @abstractmethod
    def read(self, suspect: Access) -> Reading: ...

    def tensor(self, suspect: Access) -> Array:
        """The suspect's copy of the one carrier that a white-box scheme chose."""
        if suspect.weights is None:
            raise ModelError("This mark lies in the weights, so it needs the model's file.")
        located, name = Suspect(suspect.weights, self.key), self.carrier
        if name not in located.weights:
            raise located.cannot_tell()
        return np.nan_to_num(located.weights[name].astype(np.float32), posinf=0, neginf=0)

    @property
    def carrier(self) -> str:
        return self.key.carriers[int(self.kept["carrier"])].name


def bits_reading(found: Array, bits: Array) -> Reading:
    """Exact for bits that are coin tosses, whatever `found` is."""
    agreeing = int(np.sum((found > 0) == (bits > 0)))
    return Reading(chance.log10_binomial_tail(agreeing, bits.size), agreeing / bits.size, bits.size)
