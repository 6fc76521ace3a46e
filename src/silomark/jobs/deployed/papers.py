"""The three files that people pass by hand: an invitation, a request and an approval."""

import hashlib
from functools import cached_property
from pathlib import Path
from typing import Literal, Self

from pydantic import Field

from silomark.data.agreeing import schema_of
from silomark.data.describing import Description
from silomark.data.schema import Schema
from silomark.errors import FileError, ModelError
from silomark.identity import PublicIdentity, Roster, Signature, digest_of
from silomark.models.weights import Weights, digest, read_model, write_model
from silomark.study.loading import read_study
from silomark.study.settings import DataSettings, SiteName, Study, Width
from silomark.wire import Record

_APPROVAL_KEY = "silomark approval"


def spoken(hexadecimal: str) -> str:
    """160 bits of a hash, in groups that can be read out over the telephone."""
    return "-".join(hexadecimal[at : at + 4] for at in range(0, 40, 4))


def certificate_name(identity: PublicIdentity) -> str:
    """Ties a TLS certificate to one identity on the roster."""
    return f"site-{identity.fingerprint.hex()[:24]}"


class Invitation(Record):
    invitation: Literal[1] = 1
    owner: str
    host: str
    port: int
    authority: str
    """The fingerprint of the root certificate."""
    coordinator: PublicIdentity
    data: DataSettings


class Request(Record):
    """Public keys, and what the site's columns are. No row, count or private key."""

    request: Literal[1] = 1
    invitation: str
    name: SiteName
    identity: PublicIdentity
    description: Description
    certificate: bytes = Field(max_length=1 << 20)


class Terms(Record):
    """What the sites agree to. The roster's fingerprint covers all of it."""

    invitation: str
    study_text: str
    shape: tuple[Width, ...] | None
    """Of one row, where the data is not a table."""
    start: str
    """The starting model's hash."""

    @property
    def study_hash(self) -> str:
        return hashlib.sha256(self.study_text.encode()).hexdigest()

    @cached_property
    def study(self) -> Study:
        return read_study(self.study_text, Path(), "the approved study")

    @property
    def data_schema(self) -> Schema:
        return schema_of(self.study.data, self.shape)


def hash_of(paper: Record) -> str:
    return digest_of("paper", paper.model_dump_json()).hex()


class Charter(Record):
    """The roster and its terms, signed by the coordinator."""

    charter: Literal[1] = 1
    terms: Terms
    roster: Roster
    signature: Signature

    @staticmethod
    def statement(roster: Roster) -> bytes:
        return digest_of("charter", roster.fingerprint)


class Approval(Record):
    """Stored in the metadata of a safetensors file that holds the starting model."""

    charter: Charter
    certificate: bytes = Field(max_length=1 << 20)

    def write(self, path: Path, start: Weights) -> None:
        write_model(path, start, {_APPROVAL_KEY: self.model_dump_json()})

    @classmethod
    def open(cls, path: Path) -> tuple[Self, Weights]:
        try:
            start, metadata = read_model(path)
            approval = cls.model_validate_json(metadata[_APPROVAL_KEY])
            if digest(start) == approval.charter.terms.start:
                return approval, start
        except (ModelError, KeyError, ValueError):
            pass
        raise FileError(
            f"{path} is not an approval, or is damaged. Ask the coordinator for this site's "
            "file from its folder 'approvals'."
        )
