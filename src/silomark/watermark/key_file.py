"""The owner key's file, open or under a passphrase. The format is in docs/formats.md."""

import json
import os
import secrets
import unicodedata
from pathlib import Path
from typing import Any

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt
from pydantic import ValidationError

from silomark.errors import OwnerKeyError
from silomark.files import StrPath, read_bounded, refuse_existing, write_atomic
from silomark.watermark.key import OwnerKey, json_digest

MAX_KEY_BYTES = 64 << 20
PASSPHRASE_VARIABLE = "SILOMARK_PASSPHRASE"
_HEADER = {"format": "silomark-owner-key", "version": 1}


def save_key(
    key: OwnerKey, path: StrPath, *, passphrase: str | None = None, force: bool = False
) -> None:
    """Write the key atomically, with mode 0600."""
    fields = key.model_dump(mode="json")
    fields["seeds"] = {purpose: key.seed(purpose).hex() for purpose in key.seeds}
    fields["checksum"] = json_digest(fields)
    if passphrase is not None:
        salt, nonce = secrets.token_bytes(16), secrets.token_bytes(12)
        sealed = _cipher(passphrase, salt).encrypt(nonce, json.dumps(fields).encode(), None)
        fields = {"salt": salt.hex(), "nonce": nonce.hex(), "sealed": sealed.hex()}
    refuse_existing(Path(path), force=force)
    content = json.dumps(_HEADER | fields, indent=1).encode()
    write_atomic(Path(path), content, private=True, replace=force)


def load_key(path: StrPath, passphrase: str | None = None) -> OwnerKey:
    """Read a key. A protected one needs `passphrase`, or SILOMARK_PASSPHRASE to be set."""
    fields = _read_fields(Path(path))
    try:
        if "sealed" in fields:
            fields = _unsealed(fields, passphrase_for(path, passphrase) or "", path)
        if fields.pop("checksum", None) == json_digest(fields):
            return OwnerKey.model_validate(fields)
    except (ValidationError, ValueError, TypeError, KeyError):
        pass
    raise OwnerKeyError(f"{path} was edited or damaged. Restore it from a backup.")


def as_key(key: OwnerKey | StrPath, passphrase: str | None = None) -> OwnerKey:
    return key if isinstance(key, OwnerKey) else load_key(key, passphrase)


def is_protected(path: StrPath) -> bool:
    return "sealed" in _read_fields(Path(path))


def passphrase_for(path: StrPath, given: str | None) -> str | None:
    """What to open this file with and to write it back under. None if it is not protected."""
    if not is_protected(path):
        return None
    if passphrase := given or os.environ.get(PASSPHRASE_VARIABLE):
        return passphrase
    raise OwnerKeyError(
        f"{path} has a passphrase. Run the command in a terminal, or set {PASSPHRASE_VARIABLE}."
    )


def _cipher(passphrase: str, salt: bytes) -> AESGCM:
    typed = unicodedata.normalize("NFC", passphrase).encode()
    return AESGCM(Scrypt(salt, length=32, n=1 << 17, r=8, p=1).derive(typed))


def _unsealed(fields: dict[str, Any], passphrase: str, path: StrPath) -> dict[str, Any]:
    salt, nonce, sealed = (bytes.fromhex(fields[name]) for name in ("salt", "nonce", "sealed"))
    try:
        return dict(json.loads(_cipher(passphrase, salt).decrypt(nonce, sealed, None)))
    except InvalidTag:
        raise OwnerKeyError(f"The passphrase is wrong, or {path} is damaged. Try again.") from None


def _read_fields(path: Path) -> dict[str, Any]:
    try:
        fields = json.loads(read_bounded(path, MAX_KEY_BYTES, "an owner key"))
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict) or fields.pop("format", None) != _HEADER["format"]:
        raise OwnerKeyError(
            f"{path} is not a whole silomark owner key. A run keeps its key in "
            "coordinator/owner.key."
        )
    if fields.pop("version", None) != _HEADER["version"]:
        raise OwnerKeyError(f"{path} was written by a newer silomark. Upgrade to open it.")
    return fields
