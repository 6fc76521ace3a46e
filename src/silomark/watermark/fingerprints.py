"""A different pattern in each copy.

Fresh patterns average away over several copies, and a fixed one subtracts out. So half of a
site's fingerprint is fresh each round, and half accumulates: it reaches a further secret share
of the weights each round.
"""

import math

import numpy as np

from silomark import keystream
from silomark.models.weights import Array, Weights
from silomark.watermark.additive import full_amplitude
from silomark.watermark.key import OwnerKey
from silomark.watermark.pattern import Pattern, add_at
from silomark.watermark.shaping import size_gains
from silomark.watermark.views import Span, spans

_SHARE_OF_MARK = 0.5
_LEVELS = 256


class Fingerprints:
    def __init__(self, key: OwnerKey, rounds: int) -> None:
        self._key, self._rounds = key, rounds
        self._seed = key.seed("fingerprint")
        self._order = keystream.Stream(keystream.derive(self._seed, "order"))

    def _pattern(self, recipient: str, part: str) -> Pattern:
        seed = keystream.derive(keystream.derive(self._seed, f"recipient/{recipient}"), part)
        return Pattern(seed, self._key.carriers)

    def finished(self, recipient: str) -> Pattern:
        return self._pattern(recipient, "finished")

    def fresh(self, site: str, round_number: int) -> Pattern:
        return self._pattern(site, f"round/{round_number}")

    def accumulating(self, site: str) -> Pattern:
        return self._pattern(site, "accumulating")

    def levels(self, span: Span) -> Array:
        return np.frombuffer(self._order.seek(span.start).read(span.length), np.uint8)

    def reach(self, round_number: int) -> int:
        """After this round, the accumulating half covers the weights of lower levels than this."""
        return -(-_LEVELS * round_number // self._rounds)

    def add_to(self, offsets: Weights, site: str, round_number: int, strength: float) -> Weights:
        """Add the fingerprint of the copy that `site` receives after a round."""
        each_half = strength * _SHARE_OF_MARK * full_amplitude(self._key) / math.sqrt(2)
        fresh, accumulating = self.fresh(site, round_number), self.accumulating(site)
        gains = size_gains(self._key)
        for span in spans(self._key.carriers, offsets):
            values = accumulating.at(span)
            values *= self.levels(span) < self.reach(round_number)
            values += fresh.at(span)
            add_at(offsets, span, values, each_half * gains[span.carrier.name])
        return offsets
