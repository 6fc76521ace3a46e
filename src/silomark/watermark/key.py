"""The owner key, its file and its public commitment. The format is in docs/formats.md."""

import hashlib
import json
import math
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    SecretStr,
    ValidationError,
    field_validator,
    model_validator,
)

from silomark import keystream
from silomark.errors import OwnerKeyError
from silomark.files import StrPath, read_bounded, refuse_existing, write_atomic

KEY_FORMAT = "silomark-owner-key"
KEY_VERSION = 1
MAX_KEY_BYTES = 16 << 20
MAX_PROJECTION_ENTRIES = 1 << 26

Purpose = Literal["mark", "fingerprint", "pilot"]
_PURPOSES: tuple[Purpose, ...] = ("mark", "fingerprint", "pilot")


class _Record(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, hide_input_in_errors=True
    )


class Carrier(_Record):
    """A tensor that carries the mark, and the unit that its weights are measured in."""

    name: str
    shape: tuple[Annotated[int, Field(ge=1)], ...]
    scale: float = Field(gt=0)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Projection(_Record):
    bits: int = Field(ge=16)
    positions: int = Field(ge=1)
    threshold: float = Field(ge=0.95, le=1)


class OwnerKey(_Record):
    """The secret behind one model's mark. Whoever holds it can verify, erase or forge that mark."""

    owner: str
    study: str | None
    start_model: str
    method: Literal["additive", "projection"]
    carriers: tuple[Carrier, ...] = Field(min_length=1, repr=False)
    projection: Projection | None = Field(repr=False)
    secret: SecretStr = Field(repr=False)

    @field_validator("secret")
    @classmethod
    def _full_length(cls, secret: SecretStr) -> SecretStr:
        if len(bytes.fromhex(secret.get_secret_value())) != keystream.SEED_BYTES:
            raise ValueError("the secret has the wrong length")
        return secret

    @model_validator(mode="after")
    def _fits_method(self) -> Self:
        if (self.method == "projection") != (self.projection is not None):
            raise ValueError("the method and its parameters disagree")
        if self.projection and not (
            self.projection.positions <= self.size <= MAX_PROJECTION_ENTRIES // self.projection.bits
        ):
            raise ValueError("the projection does not fit its tensor")
        return self

    @property
    def size(self) -> int:
        return sum(carrier.size for carrier in self.carriers)

    def seed(self, purpose: Purpose) -> bytes:
        return keystream.derive(bytes.fromhex(self.secret.get_secret_value()), purpose)

    def _statement(self) -> str:
        # Each seed is hashed alone, so that one can be disclosed without the others.
        layout = self.model_dump(mode="json", include={"carriers", "projection"})
        lines = {
            "silomark commitment": KEY_VERSION,
            "owner": json.dumps(self.owner),
            "study": self.study or "none",
            "start model": self.start_model,
            "method": self.method,
            "layout": _sha256(json.dumps(layout, sort_keys=True, separators=(",", ":")).encode()),
            **{f"{purpose} seed": _sha256(self.seed(purpose)) for purpose in _PURPOSES},
        }
        return "".join(f"{name}: {value}\n" for name, value in lines.items())

    @property
    def commitment(self) -> str:
        """A public hash that binds the key to its owner, study and starting model."""
        return _sha256(self._statement().encode())

    def commitment_text(self) -> str:
        """What to publish: the last line is the SHA-256 of those above it."""
        return f"{self._statement()}commitment: {self.commitment}\n"

    def save(self, path: StrPath) -> None:
        """Write the key with mode 0600. An existing file is never replaced."""
        fields = {
            "format": KEY_FORMAT,
            "version": KEY_VERSION,
            "commitment": self.commitment,
            **self.model_dump(mode="json"),
            "secret": self.secret.get_secret_value(),
        }
        refuse_existing(Path(path), force=False)
        write_atomic(Path(path), json.dumps(fields, indent=1).encode(), private=True, replace=False)

    @classmethod
    def load(cls, path: StrPath) -> Self:
        fields = _read_fields(Path(path))
        stated = fields.pop("commitment", None)
        try:
            key = cls.model_validate(fields)
        except ValidationError:
            key = None
        if key is None or key.commitment != stated:
            raise OwnerKeyError(f"{path} was edited or damaged. Restore it from a backup.")
        return key


def _read_fields(path: Path) -> dict[str, Any]:
    try:
        fields = json.loads(read_bounded(path, MAX_KEY_BYTES, "an owner key"))
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict) or fields.pop("format", None) != KEY_FORMAT:
        raise OwnerKeyError(
            f"{path} is not a whole silomark owner key. A run keeps its key in "
            "coordinator/owner.key."
        )
    if fields.pop("version", None) != KEY_VERSION:
        raise OwnerKeyError(f"{path} was written by a newer silomark. Upgrade to open it.")
    return fields


def as_key(key: OwnerKey | StrPath) -> OwnerKey:
    return key if isinstance(key, OwnerKey) else OwnerKey.load(key)


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
