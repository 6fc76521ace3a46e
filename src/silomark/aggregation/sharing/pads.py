"""A site's half of both modes: the pad from the sites' common key, put on and taken off.

As in FLASHE (Jiang et al. 2021), site i adds F(i) - F(i + 1). The pads are independent and
uniform, and their sum needs two streams for each gap in the sites, not one for each site.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise

from silomark import keystream
from silomark.aggregation.base import Steps, Turn
from silomark.aggregation.sharing.fixed import FixedPoint
from silomark.aggregation.sharing.handshake import Session
from silomark.aggregation.sharing.padded import Padding
from silomark.aggregation.sharing.rings import Ring, Signs, Words
from silomark.models.layout import Layout
from silomark.models.weights import Weights
from silomark.wire import read_header

Protocol = Callable[[Turn, Callable[[Session], Iterator[Words]]], Steps]


class PadKey:
    def __init__(self, secret: bytes, ring: Ring, protocol: Protocol) -> None:
        self._secret, self._ring, self._protocol = secret, ring, protocol

    def _streams(self, session: bytes, part: int, sites: str) -> Signs:
        """The streams in the summed pads of some sites, each with its sign."""
        seed = keystream.derive(self._secret, f"pad/{session.hex()}/{part}")
        return [
            (keystream.Stream(keystream.derive(seed, str(place))), int(here) - int(before))
            for place, (before, here) in enumerate(pairwise("0" + sites))
            if before != here
        ]

    def contribute(self, turn: Turn) -> Steps:
        def padded(session: Session) -> Iterator[Words]:
            # The session's id covers this site's fresh keys, so no pad can ever come twice.
            own = "".join("01"[site == turn.name] for site in session.sites)
            for part, (weights, layout, share) in enumerate(turn.shared()):
                streams = self._streams(session.id, part, own)
                for words in map(self._ring.embed, FixedPoint(layout).encode(weights, share)):
                    yield self._ring.add_streams(words, streams)

        return self._protocol(turn, padded)

    def open(self, frames: Iterator[bytes], layout: Layout) -> Weights:
        padding, fixed = read_header(frames, Padding), FixedPoint(layout)
        pads = self._streams(padding.session, padding.part, padding.included)
        removal = [(stream, -sign) for stream, sign in pads]

        def chunks() -> Iterator[Words]:
            for length in fixed.lengths:
                yield self._ring.add_streams(self._ring.read(frames, length).copy(), removal)

        return fixed.decode(map(self._ring.signed, chunks()), padding.gain)
