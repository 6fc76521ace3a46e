"""Mode `masked`: secure aggregation as in Bonawitz et al. 2017, Figure 4, with signatures.

Each site adds a self mask, and a mask for each peer that the peer subtracts. Shamir shares of
both seeds let the coordinator take off the self masks of the sites in the sum, and the pairwise
masks that drop-outs left behind.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from silomark import keystream
from silomark.aggregation.base import Gathering, Spoilt, Steps, Turn
from silomark.aggregation.sharing import shamir
from silomark.aggregation.sharing.handshake import (
    SEALING_BYTES,
    Handshake,
    Session,
    confirm,
    open_session,
    require,
)
from silomark.aggregation.sharing.padded import PaddedSum, Totals
from silomark.aggregation.sharing.rings import FIELD, WORDS, Signs, Words
from silomark.identity import digest_of
from silomark.models.layout import Layout
from silomark.wire import Header, next_frame, read_header

_SHARE_WORDS = 2 * shamir.SEED_WORDS  # Of the pairwise masks' key, and then of the self mask.
_SEALED_BYTES = 4 * _SHARE_WORDS + SEALING_BYTES


class Sharers(Header):
    """The sites that shared their seeds. Followed by each one's sealed shares for this site."""

    sites: tuple[str, ...]


def _public(seed: bytes) -> bytes:
    return X25519PrivateKey.from_private_bytes(seed).public_key().public_bytes_raw()


def _self_mask_hash(seed: bytes) -> bytes:
    return digest_of("self mask", seed)


def _pairwise_masks(session: Session, site: str, seed: bytes, peers: Sequence[str]) -> Signs:
    private, places = X25519PrivateKey.from_private_bytes(seed), session.places
    return [
        (
            keystream.Stream(session.shared_seed(private, session.keys(peer).mask, "mask")),
            1 if places[site] < places[peer] else -1,
        )
        for peer in peers
        if peer != site
    ]


def contribute(turn: Turn, padded: Callable[[Session], Iterator[Words]]) -> Steps:
    own, mask_seed, self_seed = turn.name, keystream.fresh_seed(), keystream.fresh_seed()
    handshake = Handshake(turn, mask=_public(mask_seed), self_mask=_self_mask_hash(self_seed))
    request = yield [handshake.advertised.frame()]

    session = handshake.meet(request)
    seeds = shamir.seed_to_words(mask_seed + self_seed)
    dealt = shamir.split(seeds, len(session.sites), turn.threshold)
    request = yield (
        handshake.channel(own, peer).seal(share.tobytes())
        for peer, share in zip(session.sites, dealt, strict=True)
        if peer != own
    )

    sharers = read_header(request, Sharers).sites
    handshake.check_among(sharers, session.sites)
    held = {
        peer: FIELD.read(handshake.channel(peer, own).unseal(request), _SHARE_WORDS)
        for peer in sharers
        if peer != own
    } | {own: dealt[session.places[own]]}
    masks = [(keystream.Stream(self_seed), 1), *_pairwise_masks(session, own, mask_seed, sharers)]
    request = yield (WORDS.add_streams(words, masks).tobytes() for words in padded(session))

    request = yield [handshake.confirm(request, sharers).frame()]

    # For each peer one share or the other, and never both: this generator answers only once.
    handshake.settle(request)
    included = set(handshake.included)
    yield [b"".join(held[peer].reshape(2, -1)[int(peer in included)].tobytes() for peer in sharers)]


class MaskedCoordinator:
    def gather(self, gathering: Gathering) -> list[PaddedSum]:
        session, totals = open_session(gathering), Totals(gathering, WORDS)
        sealed = _collect_shares(gathering, session)
        sharers = Sharers(sites=tuple(sealed))
        begun = set()

        def shares_for(site: str) -> list[bytes]:
            return [sharers.frame(), *(sealed[peer][site] for peer in sealed if peer != site)]

        def include(site: str, reply: Iterator[bytes]) -> None:
            for chunk in totals.chunks:
                WORDS.add(chunk, WORDS.read(reply, len(chunk)))
                begun.add(site)

        included = list(gathering.ask(sealed, shares_for, include))
        if len(begun) > len(included):  # Part of a broken upload is in the sum.
            raise Spoilt
        totals.check(included)
        confirmations = confirm(gathering, session, included)
        gathering.fix(included)
        words, request = shamir.SEED_WORDS * len(sealed), confirmations.frame()
        revealed = gathering.ask(
            confirmations.signatures, lambda _: [request], lambda _, reply: FIELD.read(reply, words)
        )
        require(revealed, gathering)
        helpers = list(revealed)[: gathering.threshold]
        rebuilt = shamir.rebuild(
            [session.places[site] for site in helpers], np.stack([revealed[s] for s in helpers])
        )
        seeds = map(shamir.words_to_seed, rebuilt.reshape(len(sealed), -1))
        masks = _leftover_masks(session, dict(zip(sealed, seeds, strict=True)), included)
        for chunk in totals.chunks:
            WORDS.add_streams(chunk, masks)
        return totals.sums(session.id, session.sites, included)

    def restore(self, layout: Layout, exported: Iterator[bytes]) -> PaddedSum:
        return PaddedSum.restore(layout, WORDS, exported)


def _collect_shares(gathering: Gathering, session: Session) -> dict[str, dict[str, bytes]]:
    """Sealed shares, by sender and then by receiver."""

    def read(site: str, reply: Iterator[bytes]) -> dict[str, bytes]:
        return {peer: next_frame(reply, _SEALED_BYTES) for peer in session.sites if peer != site}

    request = session.peers.frame()
    sealed = gathering.ask(session.sites, lambda _: [request], read)
    require(sealed, gathering)
    return sealed


def _leftover_masks(session: Session, seeds: dict[str, bytes], included: Sequence[str]) -> Signs:
    """What cancels every mask that is still in the sum."""
    masks, present = [], set(included)
    for site, seed in seeds.items():
        keys = session.keys(site)
        if site in present and _self_mask_hash(seed) == keys.self_mask:
            masks.append((keystream.Stream(seed), -1))
        elif site not in present and _public(seed) == keys.mask:
            masks += _pairwise_masks(session, site, seed, included)
        else:
            raise Spoilt  # A share was wrong, and the sum would be noise.
    return masks
