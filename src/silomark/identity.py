"""Who takes part: each party's long-term keys, and the roster that lists them."""

import hashlib
import json
from functools import cached_property
from typing import Annotated

from cryptography.exceptions import InvalidSignature, InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from pydantic import Field

from silomark.errors import ProtocolError
from silomark.keystream import derive
from silomark.wire import Record

Bytes32 = Annotated[bytes, Field(min_length=32, max_length=32)]
Signature = Annotated[bytes, Field(min_length=64, max_length=64)]

_HPKE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)  # RFC 9180


def digest_of(purpose: str, *parts: bytes | str) -> bytes:
    """A hash in which no two purposes, and no two ways of cutting the parts, can meet."""
    hashed = hashlib.sha256()
    for part in (f"silomark/1/{purpose}", *parts):
        content = part.encode() if isinstance(part, str) else part
        hashed.update(len(content).to_bytes(8, "little") + content)
    return hashed.digest()


class PublicIdentity(Record):
    signing: Bytes32
    sealing: Bytes32

    def verify(self, signature: bytes, statement: bytes) -> None:
        try:
            Ed25519PublicKey.from_public_bytes(self.signing).verify(signature, statement)
        except InvalidSignature:
            raise ProtocolError(
                "A signature does not match the key on the roster. Compare the roster's "
                "fingerprint with the other sites."
            ) from None

    def seal(self, content: bytes, context: bytes) -> bytes:
        return _HPKE.encrypt(content, X25519PublicKey.from_public_bytes(self.sealing), context)

    @property
    def fingerprint(self) -> bytes:
        return digest_of("identity", self.signing, self.sealing)


class Identity:
    """A party's private keys, which never leave it."""

    def __init__(self, seed: bytes) -> None:
        self._signing = Ed25519PrivateKey.from_private_bytes(derive(seed, "signing"))
        self._sealing = X25519PrivateKey.from_private_bytes(derive(seed, "sealing"))
        self.public = PublicIdentity(
            signing=self._signing.public_key().public_bytes_raw(),
            sealing=self._sealing.public_key().public_bytes_raw(),
        )

    def sign(self, statement: bytes) -> bytes:
        return self._signing.sign(statement)

    def unseal(self, sealed: bytes, context: bytes) -> bytes:
        try:
            return _HPKE.decrypt(sealed, self._sealing, context)
        except (InvalidTag, ValueError):
            raise ProtocolError("A sealed message is damaged, or is for another site.") from None


class Roster(Record):
    terms: str
    """A hash of what the members have agreed to run."""
    members: dict[str, PublicIdentity]
    number: int = 1
    """Rises with each change, so that an old roster cannot come back."""

    @cached_property
    def fingerprint(self) -> str:
        return digest_of("roster", json.dumps(self.model_dump(mode="json"))).hex()

    def member(self, name: str) -> PublicIdentity:
        if name not in self.members:
            raise ProtocolError("A message names a site that is not on the roster.")
        return self.members[name]
