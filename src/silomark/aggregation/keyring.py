"""The secret that a study's sites have in common, and the half of a mode that it opens."""

import secrets

from pydantic import Field

from silomark import keystream
from silomark.aggregation.base import SiteSide
from silomark.aggregation.ckks.secret import SiteKey
from silomark.aggregation.plain import PlainSite
from silomark.aggregation.sharing import masked, shares
from silomark.aggregation.sharing.pads import PadKey
from silomark.aggregation.sharing.rings import FIELD, WORDS
from silomark.study.settings import Mode
from silomark.wire import Record


class CommonKey(Record):
    """Made for one roster. Old ones are kept, to open the sums that were made under them."""

    id: str
    roster: str
    mode: Mode
    secret: bytes = Field(repr=False)

    def side(self) -> SiteSide:
        match self.mode:
            case "masked":
                return PadKey(self.secret, WORDS, masked.contribute)
            case "shares":
                return PadKey(self.secret, FIELD, shares.contribute)
            case "ckks":
                return SiteKey.from_bytes(self.secret)
            case "plain":
                return PlainSite()


def new_common_key(mode: Mode, roster: str) -> CommonKey:
    secret = SiteKey.generate().to_bytes() if mode == "ckks" else keystream.fresh_seed()
    return CommonKey(id=secrets.token_hex(16), roster=roster, mode=mode, secret=secret)
