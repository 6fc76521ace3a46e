"""Looks after key files: inspects, protects, exports and updates them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from silomark.errors import FileError, OwnerKeyError
from silomark.files import StrPath, exclusive
from silomark.watermark.key import Recipient
from silomark.watermark.key_file import is_protected, load_key, passphrase_for, save_key
from silomark.watermark.pattern import LANES

_SHORTEST_PASSPHRASE = 10
_PATIENCE_SECONDS = 60


@dataclass(frozen=True)
class KeySummary:
    """Holds no secret."""

    owner: str
    role: str
    """`owner`, or `judge` for a key that only verifies."""
    protected: bool
    method: str
    bits: int
    triggers: str | None
    """The published scheme that the key holds a kit for."""
    tensors: int
    weights: int
    recipients: tuple[str, ...]
    commitment: str
    commitment_text: str


def inspect_key(path: StrPath, *, passphrase: str | None = None) -> KeySummary:
    key = load_key(path, passphrase)
    return KeySummary(
        owner=key.owner,
        role="judge" if key.withheld else "owner",
        protected=is_protected(path),
        method=key.method,
        bits=key.projection.bits if key.projection else LANES * (key.method == "additive"),
        triggers=key.kit.scheme if key.kit else None,
        tensors=len(key.carriers),
        weights=key.size,
        recipients=tuple(recipient.name for recipient in key.recipients),
        commitment=key.commitment,
        commitment_text=key.commitment_text(),
    )


@contextmanager
def _updating(path: StrPath) -> Iterator[Path]:
    """Two updates at once would lose one of them. A link is followed, not replaced."""
    real = Path(path).resolve()
    is_protected(real)  # What is not a key is refused before a lock is left beside it.
    with exclusive(real.with_name(f".{real.name}.lock"), str(path), wait=_PATIENCE_SECONDS):
        yield real


def protect_key(path: StrPath, new: str | None, *, passphrase: str | None = None) -> None:
    """Put a key file under the passphrase `new`, or with None take it out from under one."""
    if new is not None and len(new) < _SHORTEST_PASSPHRASE:
        raise OwnerKeyError(f"Use a passphrase of at least {_SHORTEST_PASSPHRASE} characters.")
    with _updating(path) as real:
        save_key(load_key(real, passphrase), real, passphrase=new, force=True)


def remember_recipients(
    path: StrPath, recipients: Sequence[Recipient], passphrase: str | None = None
) -> None:
    with _updating(path) as real:
        passphrase = passphrase_for(real, passphrase)
        key = load_key(real, passphrase).remembering(recipients)
        save_key(key, real, passphrase=passphrase, force=True)


def export_judge_key(
    path: StrPath, out: StrPath, *, passphrase: str | None = None, force: bool = False
) -> None:
    """Write a key that verifies the mark and matches the commitment, but cannot trace."""
    if Path(out).resolve() == Path(path).resolve():
        raise FileError("The judge's key would replace the owner's. Choose another path.")
    save_key(load_key(path, passphrase).for_judge(), out, force=force)
