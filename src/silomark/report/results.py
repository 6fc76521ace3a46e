"""What a run reports, as `report.json` holds it."""

from typing import Literal

from pydantic import BaseModel

from silomark.federation.checkpoint import RoundRecord
from silomark.federation.costs import Cost, Phase
from silomark.training.metrics import Metrics
from silomark.watermark.tracing import Evidence
from silomark.watermark.verdict import Verdict


class Traffic(BaseModel):
    """One site's, in bytes."""

    sent: int
    data: int
    unusual: bool


class RunReport(BaseModel):
    """Holds no secret and no patient value."""

    version: Literal[1] = 1
    owner: str
    accuracy: float | None
    """Of the final model, on all sites' test rows. None for a regression."""
    wdr: float | None
    """None without a watermark, and across machines."""
    parameters: int
    bytes_up: int
    """For one site in one round."""
    bytes_down: int
    epsilon: float | None
    """Bounds all that one site released in this run. None without privacy."""
    guarantee: str | None
    mode: str
    model: str
    task: str
    rounds: int
    sites: dict[str, int]
    """Each site's training rows."""
    traffic: dict[str, Traffic]
    sites_per_round: int
    metrics: Metrics
    method: str | None
    """The watermark's, or None without one."""
    commitment: str | None
    one_machine: bool
    verdict: Verdict | None
    fingerprints: bool
    """Whether each site's copy can be traced."""
    history: list[RoundRecord]
    costs: dict[Phase, Cost]
    seconds: float
    """On the clock, since the run started or was last resumed."""
    notes: list[str]
    warnings: list[str]
    accused: list[Evidence] | None = None
    """The demo's tracing of its first site's copy."""
    innocent: Verdict | None = None
    """The demo's control: the same training without the mark."""


class SiteReport(BaseModel):
    """Stays at its site."""

    version: Literal[1] = 1
    site: str
    owner: str
    training_rows: int
    together: Metrics
    alone: Metrics | None
    missing: dict[str, int]
    commitment: str | None
    warnings: list[str]


class AttackResult(BaseModel):
    name: str
    setting: str
    insider: bool
    quality: float | None = None
    """Pooled accuracy, or R². None if the attack broke the model outright."""
    worth_it: bool = False
    """Whether the thief is still a point above what it reaches alone."""
    marked: bool = False
    score: float = 0.0
    log10_p: float = 0.0
    wdr: float = 0.5
    traced: bool = False
    """Whether every site that took part was named."""
    named: dict[str, float] = {}
    """The guilty who were named, with their scores."""
    innocents_accused: list[str] = []


class StressReport(BaseModel):
    version: Literal[1] = 1
    owner: str
    thief: str
    """The site whose rows the attacks used."""
    metric: Literal["accuracy", "r2"]
    alone: float
    """What that site reaches by itself, on the pooled test rows."""
    traceable: bool
    with_reference: bool
    attacks: list[AttackResult]

    @property
    def beat_ownership(self) -> list[AttackResult]:
        return [attack for attack in self.attacks if attack.worth_it and not attack.marked]

    @property
    def beat_tracing(self) -> list[AttackResult]:
        return [a for a in self.attacks if self.traceable and a.worth_it and not a.traced]

    @property
    def blame_innocents(self) -> list[AttackResult]:
        return [attack for attack in self.attacks if attack.innocents_accused]
