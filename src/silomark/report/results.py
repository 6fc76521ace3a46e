"""What a run reports, as `report.json` holds it."""

from typing import Literal

from pydantic import BaseModel

from silomark.federation.checkpoint import RoundRecord
from silomark.federation.costs import Cost, Phase
from silomark.training.metrics import Metrics
from silomark.watermark.verdict import Verdict


class RunReport(BaseModel):
    """Holds no secret and no patient value."""

    version: Literal[1] = 1
    owner: str
    accuracy: float | None
    """Of the final model, on all sites' test rows. None for a regression."""
    wdr: float | None
    """None without a watermark."""
    parameters: int
    bytes_up: int
    """For one site in one round."""
    bytes_down: int
    epsilon: float | None = None
    """Always None: this version has no differential privacy."""
    mode: str
    model: str
    task: str
    rounds: int
    sites: dict[str, int]
    """Each site's training rows."""
    sites_per_round: int
    metrics: Metrics
    verdict: Verdict | None
    history: list[RoundRecord]
    costs: dict[Phase, Cost]
    seconds: float
    """On the clock, since the run started or was last resumed."""
    notes: list[str]
    warnings: list[str]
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
