"""What an audit finds. It holds no row and no patient value."""

from typing import Literal

from pydantic import BaseModel

Rating = Literal["low", "medium", "high"]
Interval = tuple[float, float]
"""At 95%."""

LEVEL = 1e-3
"""The chance that one kind of attack finds a risk where there is none."""


class Rate(BaseModel):
    false_positives: float
    true_positives: float
    interval: Interval


class Attack(BaseModel):
    auc: float
    interval: Interval
    p_value: float
    rates: list[Rate]
    """Only at false-positive rates that the number of non-members can show."""


class Membership(Attack):
    """The strongest of the attacks, with a p-value that allows for all of them."""

    attack: str
    attacks: dict[str, Attack]
    found: bool
    most_auc: float | None = None
    """What the model's epsilon allows."""


class Attribute(BaseModel):
    """Shares of right guesses. A number is guessed to its quartile."""

    imputed: float
    """For members, without the model."""
    with_model: float
    gain_on_others: float
    """What the model adds for non-members, which is knowledge and not memory."""
    found: bool


class Inversion(BaseModel):
    """Median distances to the nearest row. The usual one between real rows is 1."""

    to_members: float
    to_non_members: float
    found: bool


class Property(BaseModel):
    name: str
    accuracy: float
    """Of a meta-classifier on held-out shadow models, where guessing gets 0.5."""
    models: int
    found: bool


class Memorisation(BaseModel):
    canaries: int
    auc: float
    """How well shadow models show which mislabelled rows were planted in them."""
    found: bool


class Scenario(BaseModel):
    attacker: str
    access: str
    evidence: str
    insider: Rating
    """The likelihood, for someone at a site."""
    outsider: Rating
    impact: Rating


class Audit(BaseModel):
    version: Literal[1] = 1
    verdict: str
    risk: Literal["none found"] | Rating
    mitigation: str
    members: int
    non_members: int
    epsilon: float | None
    membership: Membership
    attributes: dict[str, Attribute]
    inversion: Inversion
    property: Property | None
    memorisation: Memorisation
    scenarios: list[Scenario]
    warnings: list[str]
