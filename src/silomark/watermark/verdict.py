"""Is this model ours? A verdict, with the chance that an innocent model would look as marked."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from silomark.models.weights import Array, Weights
from silomark.watermark import chance
from silomark.watermark.additive import AdditiveMark
from silomark.watermark.key import OwnerKey
from silomark.watermark.projection import ProjectionMark
from silomark.watermark.suspect import Suspect
from silomark.watermark.tracing import Scores


@dataclass(frozen=True)
class Verdict:
    marked: bool
    p_value: float
    """The chance of such evidence in a model made without the key, over everything tried."""
    log10_p: float
    """The same chance. `p_value` stops at 1e-300, and this does not."""
    score: float
    """The evidence in standard deviations (z)."""
    wdr: float
    """The watermark detection rate: the share of bits that match."""
    bits: int
    view: str
    """The way of looking at the weights that gave this evidence."""
    tests: int
    """How many tests of the mark the p-value allows for."""
    rule: str
    """What counts as marked."""
    method: str
    owner: str
    commitment: str
    skipped: tuple[str, ...]
    """The key's tensors that the model lacks, or has in another shape."""
    evidence: str = "exact"
    """`exact` for a p-value in closed form, or `decoys` for a rank among stand-ins."""


class _Reading(NamedTuple):
    log10_p: float
    score: float
    wdr: float
    view: str


def judge(model: Suspect | Weights, key: OwnerKey) -> Verdict:
    suspect = model if isinstance(model, Suspect) else Suspect(model, key)
    rule = f"p <= {chance.FALSE_ALARM_RATE:g}"
    if key.projection is None:
        mark = AdditiveMark(key)
        bits, tests, readings = len(mark.bits), suspect.view_count, _additive(suspect, mark)
    else:
        readings = _projection(suspect, ProjectionMark(key))
        bits, tests = key.projection.bits, len(readings)
        rule += f" or WDR >= {key.projection.threshold:g}"
    # A fingerprint proves ownership too, and so takes half of the allowance.
    shares = 2 if key.recipients else 1
    best = min(readings)
    log10_p = chance.bonferroni(best.log10_p, tests * shares)
    marked = chance.is_proof(log10_p) or bool(
        key.projection and best.wdr >= key.projection.threshold
    )
    verdict = Verdict(
        marked=marked,
        p_value=chance.p_value(log10_p),
        log10_p=log10_p,
        score=best.score,
        # The best of several views would flatter an innocent model's rate.
        wdr=best.wdr if marked else readings[0].wdr,
        bits=bits,
        view=best.view,
        tests=tests,
        rule=rule,
        method=key.method,
        owner=key.owner,
        commitment=key.commitment,
        skipped=suspect.skipped,
    )
    if not verdict.marked and key.recipients:
        verdict = _by_fingerprint(verdict, suspect, key)
    if not verdict.marked and not suspect.can_be_cleared:
        raise suspect.cannot_tell()
    return verdict


def _additive(suspect: Suspect, mark: AdditiveMark) -> list[_Reading]:
    def read(*, realigned: bool) -> list[_Reading]:
        views = suspect.views(realigned=realigned)
        found = mark.pattern.correlate(views)
        scores = found.scores(mark.bits).tolist()
        return [
            _Reading(chance.log10_normal_tail(z), z, _agreeing(lanes, mark.bits) / len(lanes), name)
            for name, z, lanes in zip(views.by_name, scores, found.lanes, strict=True)
        ]

    # Realignment is slow, and the p-value allows for it whether or not it is needed.
    readings = read(realigned=False)
    settled = chance.bonferroni(min(readings).log10_p, 2 * suspect.view_count)
    if len(readings) == suspect.view_count or settled <= chance.LOG10_DISPUTE_RATE:
        return readings
    return read(realigned=True)


def _projection(suspect: Suspect, mark: ProjectionMark) -> list[_Reading]:
    if mark.carrier.name in suspect.skipped:
        raise suspect.cannot_tell()
    readings, bits = [], len(mark.bits)
    for view, weights in suspect.arrangements().items():
        agreeing = _agreeing(mark.project(weights[mark.carrier.name]), mark.bits)
        score = (2 * agreeing - bits) / math.sqrt(bits)
        readings.append(
            _Reading(chance.log10_binomial_tail(agreeing, bits), score, agreeing / bits, view)
        )
    return readings


def _by_fingerprint(verdict: Verdict, suspect: Suspect, key: OwnerKey) -> Verdict:
    found = Scores(suspect.views(), key).strongest()
    log10_p = chance.bonferroni(found.log10_p, 2)
    if not chance.is_proof(log10_p):
        return verdict
    return replace(
        verdict,
        marked=True,
        p_value=chance.p_value(log10_p),
        log10_p=log10_p,
        score=found.score,
        view=f"a fingerprint, {found.view}",
    )


def _agreeing(evidence: Array, bits: Array) -> int:
    # Lansari et al. 2024, equation 11: zero reads as -1.
    return int(np.sum((evidence > 0) == (bits > 0)))
