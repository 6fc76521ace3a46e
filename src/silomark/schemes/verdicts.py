"""One verdict for every scheme."""

from statistics import NormalDist

from silomark.schemes.base import Reading
from silomark.watermark import chance
from silomark.watermark.key import OwnerKey
from silomark.watermark.verdict import Verdict


def score_of(log10_p: float) -> float:
    """The z that has this p-value."""
    return -NormalDist().inv_cdf(min(0.5, chance.p_value(log10_p)))


def verdict_of(reading: Reading, key: OwnerKey, method: str, *, by_queries: bool = True) -> Verdict:
    return Verdict(
        marked=bool(reading.marked),
        p_value=chance.p_value(reading.log10_p),
        log10_p=reading.log10_p,
        score=score_of(reading.log10_p),
        wdr=reading.wdr,
        bits=reading.bits,
        view="answers to queries" if by_queries else "raw",
        tests=1,
        rule=f"p <= {reading.level:g}" + ("" if reading.is_whole else ", and enough matches"),
        method=method,
        owner=key.owner,
        commitment=key.commitment,
        skipped=(),
        evidence=reading.evidence,
    )
