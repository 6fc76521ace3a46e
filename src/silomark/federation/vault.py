"""What a site must keep secret, and remember through a restart."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

from pydantic import Field

from silomark import keystream
from silomark.aggregation.keyring import CommonKey
from silomark.errors import ProtocolError
from silomark.files import write_atomic
from silomark.identity import Bytes32, Identity, Roster, digest_of
from silomark.wire import Record


class _Contents(Record):
    version: Literal[1] = 1
    identity: Bytes32 = Field(repr=False)
    keys: tuple[CommonKey, ...] = ()
    revealed: dict[str, bytes] = Field(default={})
    """For each sum that this site helped to reveal, a hash of the sites in it."""


class Vault:
    def __init__(self, path: Path | None = None) -> None:
        """Opens the file, or makes it with a new identity. Without a path, nothing is stored."""
        self._path = path
        if path is not None and path.exists():
            self._contents = _Contents.read(path, "a site's keys")
        else:
            self._store(_Contents(identity=keystream.fresh_seed()))

    def _store(self, contents: _Contents) -> None:
        if self._path is not None:
            write_atomic(self._path, contents.model_dump_json().encode(), private=True)
        self._contents = contents

    @property
    def identity(self) -> Identity:
        return Identity(self._contents.identity)

    @property
    def keys(self) -> dict[str, CommonKey]:
        return {key.id: key for key in self._contents.keys}

    def keep(self, keys: Sequence[CommonKey]) -> None:
        held = self.keys
        new = tuple(key for key in keys if key.id not in held)
        self._store(self._contents.model_copy(update={"keys": self._contents.keys + new}))

    def forget_keys(self) -> None:
        """Once every site has done so, no recorded message can ever be opened."""
        self._store(self._contents.model_copy(update={"keys": ()}))

    def fix(self, label: str, sites: Sequence[str]) -> None:
        revealed, digest = self._contents.revealed, digest_of("sites", *sorted(sites))
        if revealed.get(label, digest) != digest:
            raise ProtocolError(
                f"The coordinator asked to reveal '{label}' again, over other sites. The "
                "difference would expose one of them, so nothing was sent."
            )
        self._store(self._contents.model_copy(update={"revealed": revealed | {label: digest}}))


def roster_of(terms: str, vaults: Mapping[str, Vault]) -> Roster:
    """The roster of sites that are all on this machine."""
    return Roster(terms=terms, members={site: v.identity.public for site, v in vaults.items()})
