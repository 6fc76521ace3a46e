"""Is this model ours? A verdict, with the chance that an innocent model would look as marked."""

import math
from dataclasses import dataclass

import numpy as np

from silomark.errors import ModelError
from silomark.models.weights import Array, Weights
from silomark.watermark.additive import AdditiveMark
from silomark.watermark.key import OwnerKey
from silomark.watermark.pattern import matching
from silomark.watermark.projection import ProjectionMark

FALSE_ALARM_RATE = 1e-9
_SMALLEST_LOG10_P = -300


@dataclass(frozen=True)
class Verdict:
    marked: bool
    p_value: float
    """The chance of evidence this strong in a model made without the key; at least 1e-300."""
    log10_p: float
    """The same chance, with no floor."""
    score: float
    """The evidence in standard deviations (z)."""
    wdr: float
    """The watermark detection rate: the share of bits that match."""
    bits: int
    rule: str
    """What counts as marked."""
    method: str
    owner: str
    commitment: str
    skipped: tuple[str, ...]
    """The key's tensors that the model lacks, or has in another shape."""


def judge(weights: Weights, key: OwnerKey) -> Verdict:
    found = matching(key.carriers, weights)
    skipped = tuple(carrier.name for carrier in key.carriers if carrier not in found)
    if not found:
        raise _cannot_tell(key, skipped)
    rule = f"p <= {FALSE_ALARM_RATE:g}"
    if key.projection is None:
        mark = AdditiveMark(key)
        correlation = mark.pattern.correlate(weights)
        bits, agreeing = len(mark.bits), _agreeing(correlation.lanes, mark.bits)
        score = correlation.score(mark.bits)
        log10_p = log10_normal_tail(score) if correlation.norm else 0.0
        passes = False
    else:
        paper = ProjectionMark(key)
        bits = len(paper.bits)
        agreeing = _agreeing(paper.project(weights[paper.carrier.name]), paper.bits)
        score = (2 * agreeing - bits) / math.sqrt(bits)
        log10_p = log10_binomial_tail(agreeing, bits)
        passes = agreeing / bits >= key.projection.threshold
        rule += f" or WDR >= {key.projection.threshold:g}"
    marked = passes or log10_p <= math.log10(FALSE_ALARM_RATE)
    if not marked and 2 * sum(carrier.size for carrier in found) < key.size:
        raise _cannot_tell(key, skipped)
    return Verdict(
        marked=marked,
        p_value=10.0 ** max(log10_p, _SMALLEST_LOG10_P),
        log10_p=log10_p,
        score=score,
        wdr=agreeing / bits,
        bits=bits,
        rule=rule,
        method=key.method,
        owner=key.owner,
        commitment=key.commitment,
        skipped=skipped,
    )


def _agreeing(evidence: Array, bits: Array) -> int:
    # Lansari et al. 2024, equation 11: zero reads as -1.
    return int(np.sum((evidence > 0) == (bits > 0)))


def _cannot_tell(key: OwnerKey, skipped: tuple[str, ...]) -> ModelError:
    return ModelError(
        f"Cannot tell: the model lacks {len(skipped)} of the key's {len(key.carriers)} tensors, "
        f"such as '{skipped[0]}', or has them in another shape. Check that this is the right "
        "key, and that the tensors have their original names."
    )


def log10_normal_tail(z: float) -> float:
    if z < 30:
        return math.log10(math.erfc(z / math.sqrt(2)) / 2)
    # Near where erfc underflows, Mills' ratio bounds the tail from above to within 0.1%.
    return (-z * z / 2 - math.log(z * math.sqrt(2 * math.pi))) / math.log(10)


def log10_binomial_tail(agreeing: int, bits: int) -> float:
    ways = sum(math.comb(bits, k) for k in range(agreeing, bits + 1))
    return min(0.0, math.log10(ways) - bits * math.log10(2))
