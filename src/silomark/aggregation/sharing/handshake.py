"""The steps that both modes share: fresh signed keys, and agreeing on who is in the sum.

They are rounds 0 and 3 of Bonawitz et al. 2017, Figure 4.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from silomark import keystream
from silomark.aggregation.base import Attempt, Gathering, Spoilt, Turn
from silomark.errors import ProtocolError
from silomark.identity import Bytes32, Roster, Signature, digest_of
from silomark.wire import Header, Record, read_header

SEALING_BYTES = 16


class FreshKeys(Record):
    channel: Bytes32
    """For messages from site to site."""
    mask: Bytes32 | None = None
    """For pairwise masks."""
    self_mask: Bytes32 | None = None
    """A hash of the self mask's seed, by which a wrong share of it shows."""


class Advertised(Header):
    keys: FreshKeys
    signature: Signature


class Peers(Header):
    advertised: dict[str, Advertised]


class Included(Header):
    """The sites in the sum. The site answers `Confirmed`."""

    sites: tuple[str, ...]


class Confirmed(Header):
    signature: Signature


class Confirmations(Header):
    signatures: dict[str, Signature]


def _advertisement(attempt: Attempt, roster: Roster, site: str, keys: FreshKeys) -> bytes:
    return digest_of("keys", roster.fingerprint, attempt.frame(), site, keys.model_dump_json())


@dataclass(frozen=True)
class Session:
    """The public side of an attempt, once the keys are in."""

    peers: Peers

    @cached_property
    def id(self) -> bytes:
        return digest_of("session", self.peers.frame())

    @cached_property
    def sites(self) -> list[str]:
        return list(self.peers.advertised)

    @cached_property
    def places(self) -> dict[str, int]:
        return {site: place for place, site in enumerate(self.sites)}

    def keys(self, site: str) -> FreshKeys:
        return self.peers.advertised[site].keys

    def confirmation(self, included: Sequence[str]) -> bytes:
        return digest_of("included", self.id, *included)

    def shared_seed(self, own: X25519PrivateKey, peer: bytes | None, purpose: str) -> bytes:
        try:
            agreed = own.exchange(X25519PublicKey.from_public_bytes(peer or b""))
        except ValueError:
            raise ProtocolError("A site advertised a key that cannot be used.") from None
        return keystream.derive(agreed, f"{purpose}/{self.id.hex()}")


def open_session(gathering: Gathering) -> Session:
    attempt, roster = gathering.attempt, gathering.roster

    def read(site: str, reply: Iterator[bytes]) -> Advertised:
        found = read_header(reply, Advertised)
        statement = _advertisement(attempt, roster, site, found.keys)
        roster.member(site).verify(found.signature, statement)
        return found

    advertised = gathering.ask(attempt.sites, lambda _: [attempt.frame()], read)
    require(advertised, gathering)
    return Session(Peers(advertised=advertised))


def confirm(gathering: Gathering, session: Session, included: Sequence[str]) -> Confirmations:
    statement, request = session.confirmation(included), Included(sites=tuple(included)).frame()

    def read(site: str, reply: Iterator[bytes]) -> bytes:
        signature = read_header(reply, Confirmed).signature
        gathering.roster.member(site).verify(signature, statement)
        return signature

    signatures = gathering.ask(included, lambda _: [request], read)
    require(signatures, gathering)
    return Confirmations(signatures=signatures)


def require(sites: Collection[str], gathering: Gathering) -> None:
    if len(sites) < gathering.threshold:
        raise Spoilt


class Handshake:
    """A site's side. It checks all that the coordinator passes on."""

    def __init__(self, turn: Turn, **more_keys: bytes) -> None:
        self._turn, self._private = turn, X25519PrivateKey.generate()
        keys = FreshKeys(channel=self._private.public_key().public_bytes_raw(), **more_keys)
        statement = _advertisement(turn.attempt, turn.roster, turn.name, keys)
        self.advertised = Advertised(keys=keys, signature=turn.identity.sign(statement))
        self._seeds: dict[str, bytes] = {}

    def meet(self, request: Iterator[bytes]) -> Session:
        turn, peers = self._turn, read_header(request, Peers)
        self.check_among(list(peers.advertised), turn.attempt.sites)
        if peers.advertised[turn.name] != self.advertised:
            raise ProtocolError("The coordinator passed on other keys than this site sent.")
        for site, found in peers.advertised.items():
            statement = _advertisement(turn.attempt, turn.roster, site, found.keys)
            turn.roster.member(site).verify(found.signature, statement)
        self._session = Session(peers)
        return self._session

    def check_among(self, sites: Sequence[str], earlier: Iterable[str]) -> None:
        """Sites may only drop out, and enough must remain, this one among them."""
        turn, distinct = self._turn, set(sites)
        if not (turn.name in distinct and distinct <= set(earlier) and len(distinct) == len(sites)):
            raise ProtocolError("The coordinator listed sites that were not in the step before.")
        if len(sites) < turn.threshold:
            raise ProtocolError(
                f"The coordinator went on with fewer than {turn.threshold} sites, which would not "
                "hide this one's part. Nothing more was sent."
            )

    def link_seed(self, sender: str, receiver: str, purpose: str) -> bytes:
        """A secret of this site and one other, for one direction."""
        session, peer = self._session, receiver if sender == self._turn.name else sender
        if peer not in self._seeds:
            self._seeds[peer] = session.shared_seed(
                self._private, session.keys(peer).channel, "channel"
            )
        places = session.places
        return keystream.derive(self._seeds[peer], f"{purpose}/{places[sender]}/{places[receiver]}")

    def channel(self, sender: str, receiver: str) -> "Channel":
        return Channel(self.link_seed(sender, receiver, "sealing"))

    def confirm(self, request: Iterator[bytes], earlier: Iterable[str]) -> Confirmed:
        self.included = read_header(request, Included).sites
        self.check_among(self.included, earlier)
        statement = self._session.confirmation(self.included)
        return Confirmed(signature=self._turn.identity.sign(statement))

    def settle(self, request: Iterator[bytes]) -> None:
        """Go on only if enough sites saw the same sum, and this site never revealed another."""
        signatures = read_header(request, Confirmations).signatures
        self.check_among(list(signatures), self.included)
        statement = self._session.confirmation(self.included)
        for site, signature in list(signatures.items())[: self._turn.threshold]:
            self._turn.roster.member(site).verify(signature, statement)
        self._turn.fix(self.included)


class Channel:
    """Frames from one site to another, which the coordinator can neither read nor reorder."""

    def __init__(self, seed: bytes) -> None:
        self._cipher, self._sent = AESGCM(seed), 0

    def _nonce(self) -> bytes:
        self._sent += 1
        return self._sent.to_bytes(12, "little")

    def seal(self, frame: bytes) -> bytes:
        return self._cipher.encrypt(self._nonce(), frame, None)

    def unseal(self, frames: Iterable[bytes]) -> Iterator[bytes]:
        for frame in frames:
            try:
                yield self._cipher.decrypt(self._nonce(), frame, None)
            except InvalidTag:
                raise ProtocolError("A share from another site was changed on its way.") from None
