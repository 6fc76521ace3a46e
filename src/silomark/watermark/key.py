"""The owner key and its public commitment. The format is in docs/formats.md."""

import hashlib
import json
import math
from collections.abc import Sequence
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, SecretStr, model_validator

from silomark import keystream
from silomark.errors import OwnerKeyError
from silomark.study.settings import MAX_ROUNDS
from silomark.watermark.kit import Kit

MAX_PROJECTION_ENTRIES = 1 << 26
_MAX_WEIGHTS = 10**13

IN_WEIGHTS = ("additive", "projection")
SCHEMES = {
    **dict.fromkeys(IN_WEIGHTS, "own:InWeights"),
    "zhang-content": "zhang:Content",
    "zhang-unrelated": "zhang:Unrelated",
    "zhang-noise": "zhang:Noise",
    "adi": "adi:Adi",
    "li": "li:Li",
    "namba": "namba:Namba",
    "merrer": "merrer:Merrer",
    "guo": "guo:Guo",
    "uchida": "uchida:Uchida",
    "deepsigns": "deepsigns:DeepSigns",
    "riga": "riga:Riga",
    "entangled": "entangled:Entangled",
}
"""Each scheme's module in `silomark.schemes`, and its class."""

Purpose = Literal["mark", "fingerprint", "pilot"]
PURPOSES: tuple[Purpose, ...] = ("mark", "fingerprint", "pilot")


class _Record(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, hide_input_in_errors=True
    )


class Carrier(_Record):
    """A tensor that carries patterns."""

    name: str
    shape: tuple[Annotated[int, Field(ge=1)], ...] = Field(min_length=2)
    scale: float = Field(gt=0)
    """The unit that its weights are measured in."""
    sketch: str = Field(pattern=r"^([0-9a-f]{2})+$")
    """Some signs of its starting weights, to know it by when it has lost its name."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Projection(_Record):
    tensor: str
    bits: int = Field(ge=16)
    positions: int = Field(ge=1)
    threshold: float = Field(ge=0.95, le=1)


class Recipient(_Record):
    """A site of the study, or someone who was handed a finished model."""

    name: str = Field(min_length=1, max_length=200)
    copies: str = Field(default="", pattern=r"^[01]*$", max_length=MAX_ROUNDS)
    """For a site, whether it received the model after each round."""
    rows: int = Field(default=0, ge=0)
    """A site's training rows."""


class OwnerKey(_Record):
    """The secrets behind one model's marks. Whoever holds one can verify, erase or forge it."""

    owner: str
    study: str | None
    start_model: str
    method: str
    carriers: tuple[Carrier, ...] = Field(min_length=1, repr=False)
    projection: Projection | None = Field(repr=False)
    seeds: dict[Purpose, SecretStr] = Field(repr=False)
    withheld: dict[Purpose, str] = Field(default={}, repr=False)
    """The hashes of the seeds that a judge's key lacks."""
    recipients: tuple[Recipient, ...] = Field(default=(), repr=False)
    kit: Kit | None = Field(default=None, repr=False)
    """For a published scheme, and for a study whose sites also train triggers in."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        lengths = {len(self.seed(purpose)) for purpose in self.seeds}
        if lengths != {keystream.SEED_BYTES} or {*self.seeds, *self.withheld} != set(PURPOSES):
            raise ValueError("a seed is missing or has the wrong length")
        if self.size > _MAX_WEIGHTS:
            raise ValueError("the tensors are larger than any model's")
        if len({carrier.name for carrier in self.carriers}) < len(self.carriers):
            raise ValueError("two tensors have one name")
        if len({len(site.copies) for site in self.sites}) > 1:
            raise ValueError("the sites disagree on the number of rounds")
        if (self.method == "projection") != (self.projection is not None):
            raise ValueError("the method and its parameters disagree")
        if self.method not in SCHEMES or not (self.kit or self.method in IN_WEIGHTS):
            raise ValueError("the scheme is unknown")
        if spec := self.projection:
            size = sum(c.size for c in self.carriers if c.name == spec.tensor)
            if not spec.positions <= size <= MAX_PROJECTION_ENTRIES // spec.bits:
                raise ValueError("the projection does not fit its tensor")
        return self

    @property
    def size(self) -> int:
        return sum(carrier.size for carrier in self.carriers)

    @property
    def sites(self) -> list[Recipient]:
        return [recipient for recipient in self.recipients if recipient.copies]

    def seed(self, purpose: Purpose) -> bytes:
        if purpose not in self.seeds:
            raise OwnerKeyError("This is a judge's key, which only verifies. Use the owner's key.")
        return bytes.fromhex(self.seeds[purpose].get_secret_value())

    def trigger_seed(self) -> bytes:
        """What a study's sites get. It tells nothing of the mark's own seed."""
        return keystream.derive(self.seed("mark"), "study triggers")

    def remembering(self, recipients: Sequence[Recipient]) -> Self:
        by_name = {recipient.name: recipient for recipient in (*self.recipients, *recipients)}
        return self.model_copy(update={"recipients": tuple(by_name.values())})

    def for_judge(self) -> Self:
        """A key with the same commitment that verifies the mark, and cannot trace a copy."""
        withheld = {purpose: self._seed_hash(purpose) for purpose in PURPOSES if purpose != "mark"}
        kept = {"seeds": {"mark": self.seeds["mark"]}, "withheld": withheld, "recipients": ()}
        return self.model_copy(update=kept)

    def _seed_hash(self, purpose: Purpose) -> str:
        return _sha256(self.seed(purpose)) if purpose in self.seeds else self.withheld[purpose]

    def _statement(self) -> str:
        layout = self.model_dump(mode="json", include={"carriers", "projection"})
        layout |= {"kit": self.kit.model_dump()} if self.kit else {}
        lines = {
            "silomark commitment": 1,
            "owner": json.dumps(self.owner),
            "study": self.study or "none",
            "start model": self.start_model,
            "method": self.method,
            "layout": json_digest(layout),
            # Each seed is hashed alone, so that one can be disclosed without the others.
            **{f"{purpose} seed": self._seed_hash(purpose) for purpose in PURPOSES},
        }
        return "".join(f"{name}: {value}\n" for name, value in lines.items())

    @property
    def commitment(self) -> str:
        """A public hash that binds the key to its owner, study and starting model."""
        return _sha256(self._statement().encode())

    def commitment_text(self) -> str:
        """What to publish: the last line is the SHA-256 of those above it."""
        return f"{self._statement()}commitment: {self.commitment}\n"


def json_digest(value: object) -> str:
    return _sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode())


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
