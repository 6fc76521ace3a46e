"""Mode `shares`: each site splits its part by Shamir's t-of-n scheme, and adds up what it is dealt.

Any t summed shares give the coordinator the padded sum, and no site ever holds more than one.
A site's first t - 1 shares are free choices, so they come from seeds that it has in common with
the next t - 1 sites, and only the other n - t travel. With t = n this is additive sharing.
"""

from collections.abc import Callable, Iterator

import numpy as np

from silomark import keystream
from silomark.aggregation.base import Gathering, Steps, Turn
from silomark.aggregation.sharing.handshake import (
    SEALING_BYTES,
    Handshake,
    Session,
    confirm,
    open_session,
    require,
)
from silomark.aggregation.sharing.padded import PaddedSum, Totals
from silomark.aggregation.sharing.rings import FIELD, Words
from silomark.aggregation.sharing.shamir import SECRET, Interpolation
from silomark.aggregation.sharing.spool import spool
from silomark.models.layout import Layout
from silomark.wire import next_frame


def _holders(session: Session, dealer: str, threshold: int) -> tuple[list[str], list[str]]:
    """The peers whose shares grow from a seed, and those whose shares are sent."""
    place = session.places[dealer]
    peers = session.sites[place + 1 :] + session.sites[:place]
    return peers[: threshold - 1], peers[threshold - 1 :]


def contribute(turn: Turn, padded: Callable[[Session], Iterator[Words]]) -> Steps:
    own, handshake = turn.name, Handshake(turn)
    request = yield [handshake.advertised.frame()]

    session = handshake.meet(request)
    total: list[Words] = []

    def deal() -> Iterator[bytes]:
        seeded, sent = _holders(session, own, turn.threshold)
        streams = [keystream.Stream(handshake.link_seed(own, peer, "share")) for peer in seeded]
        channels = [handshake.channel(own, peer) for peer in sent]
        places = session.places.__getitem__
        evaluate = Interpolation([SECRET, *map(places, seeded)], [*map(places, (own, *sent))])
        for words in padded(session):
            known = np.empty((turn.threshold, len(words)), np.uint32)
            known[0] = words
            for row, stream in zip(known[1:], streams, strict=True):
                row[:] = FIELD.draw(stream, len(words))
            kept, *others = evaluate(known)
            total.append(kept.copy())
            yield from (c.seal(share.tobytes()) for c, share in zip(channels, others, strict=True))

    request = yield deal()

    request = yield [handshake.confirm(request, session.sites).frame()]

    handshake.settle(request)
    for dealer in (site for site in handshake.included if site != own):
        if own in _holders(session, dealer, turn.threshold)[0]:
            stream = keystream.Stream(handshake.link_seed(dealer, own, "share"))
            dealt = (FIELD.draw(stream, len(chunk)) for chunk in total)
        else:
            frames = handshake.channel(dealer, own).unseal(request)
            dealt = (FIELD.read(frames, len(chunk)) for chunk in total)
        for chunk, share in zip(total, dealt, strict=True):
            FIELD.add(chunk, share)
    yield (total.pop(0).tobytes() for _ in range(len(total)))


class SharesCoordinator:
    def gather(self, gathering: Gathering) -> list[PaddedSum]:
        session, totals = open_session(gathering), Totals(gathering, FIELD)
        threshold = gathering.threshold
        with spool() as waiting:

            def relay(dealer: str, reply: Iterator[bytes]) -> None:
                holders = _holders(session, dealer, threshold)[1]
                for length in totals.lengths:
                    for holder in holders:
                        waiting.put((dealer, holder), next_frame(reply, 4 * length + SEALING_BYTES))

            peers = session.peers.frame()
            included = list(gathering.ask(session.sites, lambda _: [peers], relay))
            totals.check(included)
            confirmations = confirm(gathering, session, included)
            gathering.fix(included)

            def dealt_to(holder: str) -> Iterator[bytes]:
                yield confirmations.frame()
                for dealer in included:
                    yield from waiting.frames((dealer, holder))

            def keep(holder: str, reply: Iterator[bytes]) -> None:
                for length in totals.lengths:
                    waiting.put(holder, FIELD.read(reply, length).tobytes())

            answered = list(gathering.ask(confirmations.signatures, dealt_to, keep))
            require(answered, gathering)
            helpers = answered[:threshold]
            rebuild = Interpolation([session.places[site] for site in helpers], [SECRET])
            summed = [waiting.frames(site) for site in helpers]
            for chunk in totals.chunks:
                chunk[:] = rebuild(np.stack([FIELD.read(one, len(chunk)) for one in summed]))[0]
        return totals.sums(session.id, session.sites, included)

    def restore(self, layout: Layout, exported: Iterator[bytes]) -> PaddedSum:
        return PaddedSum.restore(layout, FIELD, exported)
