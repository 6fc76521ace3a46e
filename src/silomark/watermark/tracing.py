"""Whose copy was it? Nobody is named without evidence that allows for everything tried."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations, pairwise

import numpy as np

from silomark.models.weights import Array
from silomark.watermark.chance import corrected, is_proof, p_value
from silomark.watermark.fingerprints import Fingerprints
from silomark.watermark.key import OwnerKey, Recipient
from silomark.watermark.pattern import standardised
from silomark.watermark.views import Views

_MOST_WINDOW_EDGES = 24
# How many times the fellows' common level a site's score must stand clear of.
_CLEARANCE = 2.0


@dataclass(frozen=True)
class Evidence:
    recipient: str
    p_value: float
    """Corrected for every recipient, window of rounds and view that was tried."""
    log10_p: float
    score: float
    view: str
    rounds: tuple[int, int] | None
    """The first and last round of the copies that fit best. None for a finished model."""


@dataclass(frozen=True)
class _Templates:
    """Mixes of one site's copies that a thief might hold, one a row."""

    windows: list[tuple[int, int]]
    fresh: Array
    accumulating: Array

    @classmethod
    def of(cls, site: Recipient) -> "_Templates":
        received = np.array([copy == "1" for copy in site.copies])
        rounds = np.arange(1, len(received) + 1)
        edges = sorted({round(e) for e in np.linspace(1, len(rounds), _MOST_WINDOW_EDGES)})
        singles = [(number, number) for number in rounds.tolist()]
        averaged = [*combinations(edges, 2), *singles]
        mixes = np.array([received & (rounds >= a) & (rounds <= b) for a, b in averaged], float)
        # Each round's step of the accumulating half is in every later copy.
        steps = np.cumsum(mixes[:, ::-1], axis=1)[:, ::-1]
        # Either half may be gone: an early copy subtracted, or the steps cancelled.
        late_steps = np.array([rounds >= first for first in edges], float)
        alone = mixes[-len(singles) :]
        return cls(
            windows=[*averaged, *((first, len(rounds)) for first in edges), *singles],
            fresh=np.vstack([mixes, 0 * late_steps, alone]),
            accumulating=np.vstack([steps, late_steps, 0 * alone]),
        )


class Scores:
    """Every recipient's scores on a suspect, under every view."""

    def __init__(self, views: Views, key: OwnerKey) -> None:
        self._views, self._sites = list(views.by_name), key.sites
        self._others = [recipient for recipient in key.recipients if not recipient.copies]
        finished, fresh, steps, squares = _correlate(views, key, self._others)
        self._finished = standardised(finished, np.sqrt(squares.sum(axis=0)))
        self._windows: list[tuple[int, int]] = []
        scores, copies = [], []
        for number, site in enumerate(self._sites):
            mix = _Templates.of(site)
            products = mix.fresh @ fresh[number] + mix.accumulating @ steps[number]
            variances = (mix.fresh.sum(axis=1, keepdims=True) + mix.accumulating**2) @ squares
            scores.append(standardised(products, np.sqrt(variances)))
            copies.append(np.maximum(mix.fresh.sum(axis=1), mix.accumulating.any(axis=1)))
            self._windows = mix.windows
        self._scores, self._copies = np.array(scores), np.array(copies)
        self.tests = self._finished.size + self._scores.size

    def _evidence(self, name: str, scores: Array, windows: Sequence[tuple[int, int]]) -> Evidence:
        window, view = divmod(int(scores.argmax()), len(self._views))
        log10_p = corrected(float(scores.max()), self.tests)
        rounds = windows[window] if windows else None
        return Evidence(
            name, p_value(log10_p), log10_p, float(scores.max()), self._views[view], rounds
        )

    def _all(self, site_scores: Sequence[Array]) -> list[Evidence]:
        found = [
            self._evidence(other.name, scores[None], [])
            for other, scores in zip(self._others, self._finished, strict=True)
        ] + [
            self._evidence(site.name, scores, self._windows)
            for site, scores in zip(self._sites, site_scores, strict=True)
        ]
        return sorted(found, key=lambda evidence: -evidence.score)

    def strongest(self) -> Evidence:
        """The best sign that the suspect derives from any copy at all. It accuses nobody."""
        return self._all(list(self._scores))[0]

    def accused(self) -> list[Evidence]:
        cleared = [self._clear_of_fellows(number) for number in range(len(self._sites))]
        return [evidence for evidence in self._all(cleared) if is_proof(evidence.log10_p)]

    def _clear_of_fellows(self, number: int) -> Array:
        """A site's scores, less what its fellows' show that training could have put there.

        Training reacts to a site's pattern and passes a negative trace of it to everyone, which
        a thief can reverse. Every site leaves such a trace, in step with its share of the rows.
        """
        scores: Array = self._scores[number].copy()
        if not is_proof(corrected(float(scores.max()), self.tests)):
            return scores
        rows = np.array([max(1, site.rows) for site in self._sites])
        # The last template is the final copy's fresh half, which nobody has trained on.
        for template in range(len(scores) - 1):
            copies = self._copies[:, template]
            fellows = (copies > 0) & (np.arange(len(rows)) != number)
            if fellows.any():
                ratios = rows[number] / rows[fellows] * np.sqrt(copies[number] / copies[fellows])
                # Scaled up, a small fellow's score is noisy, so it is taken a deviation higher.
                levels = (self._scores[fellows, template] + 1) * np.maximum(1, ratios)[:, None] - 1
                scores[template] -= _CLEARANCE * np.maximum(0, np.median(levels, axis=0))
        return scores


def _correlate(
    views: Views, key: OwnerKey, others: Sequence[Recipient]
) -> tuple[Array, Array, Array, Array]:
    """Inner products with every pattern, in one pass over the suspect.

    Returns those with finished models' patterns, with fresh halves and with the accumulating
    halves' steps, and the squared length of the weights in each step. Views are the last axis.
    """
    sites, width = key.sites, len(views.by_name)
    rounds = len(sites[0].copies) if sites else 1
    prints = Fingerprints(key, rounds)
    reaches = [prints.reach(number) for number in range(rounds + 1)]
    finished, squares = np.zeros((len(others), width)), np.zeros((rounds, width))
    fresh, steps = np.zeros((2, len(sites), rounds, width))
    whole = [(prints.finished(other.name), finished[n]) for n, other in enumerate(others)] + [
        (prints.fresh(site.name, index + 1), fresh[n, index])
        for n, site in enumerate(sites)
        for index, copy in enumerate(site.copies)
        if copy == "1"
    ]
    accumulating = [prints.accumulating(site.name) for site in sites]
    for span, block in views.blocks():
        for pattern, total in whole:
            total += block @ pattern.at(span)
        levels = prints.levels(span)
        order = np.argsort(levels, kind="stable")
        cuts = np.searchsorted(levels[order].astype(np.int16), reaches).tolist()
        ordered = block.take(order, axis=1)
        by_site = np.array([pattern.at(span).take(order) for pattern in accumulating], np.float32)
        by_site = by_site.reshape(len(sites), span.length)
        for index, (first, last) in enumerate(pairwise(cuts)):
            part = ordered[:, first:last]
            squares[index] += np.einsum("ij,ij->i", part, part)
            steps[:, index] += by_site[:, first:last] @ part.T
    return finished, fresh, steps, squares
