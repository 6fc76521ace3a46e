"""One set of shadow models, which serves membership, property inference and canaries alike."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import stats

from silomark.data.schema import Array, Schema
from silomark.risk.results import LEVEL, Memorisation, Property
from silomark.risk.targets import Target, fits
from silomark.training.bench import Examples

_SKEW = 0.1
_MOST_CANARIES = 40


@dataclass(frozen=True, repr=False)
class Shadows:
    """Pairs of models that split the pool between them. The canaries are its last rows."""

    pool: Examples
    canaries: int
    holds: Array
    outputs: Array
    trait: str | None
    """What the first of each pair holds more of."""

    @property
    def fits(self) -> Array:
        return np.array([fits(outputs, self.pool.y) for outputs in self.outputs])


def _trait(schema: Schema, pool: Examples) -> tuple[str | None, Array]:
    """The first column that cuts the rows nearly in half, or else the label."""
    columns = [(name, pool.x[:, span.start]) for name, _, span in schema.spans]
    for name, values in [*columns, (schema.data.label or "the label", pool.y)]:
        known = values[~np.isnan(values)]
        for has in (values > np.median(known), values >= np.median(known)) if len(known) else ():
            if 0.2 < has.mean() < 0.8:
                return name, has
    return None, np.zeros(len(pool.y), bool)


def train_shadows(
    target: Target, rows: Examples, loss: float, count: int, on_model: Callable[[int, int], None]
) -> Shadows:
    random, classes = np.random.default_rng(0), len(target.schema.answers)
    # A canary is a blend of two rows under a random label.
    canaries = int(np.clip(len(rows.y) // 50, 4, _MOST_CANARIES))
    first, second = random.integers(len(rows.y), size=(2, canaries))
    cut = random.random(rows.x[first].shape) < 0.5
    for _, _, span in target.schema.spans:
        cut[:, span] = cut[:, span.start, None]
    labels = random.integers(classes, size=canaries) if classes else random.choice(rows.y, canaries)
    pool = Examples.joined([rows, Examples(np.where(cut, rows.x[first], rows.x[second]), labels)])
    trait, has = _trait(target.schema, pool)
    holds: list[Array] = []
    outputs = []
    for _ in range(count // 2):
        chosen = np.zeros(len(has), bool)
        # By class, so that each shadow meets every class that has two rows.
        for group in (np.flatnonzero(pool.y == c) for c in range(classes)) if classes else [None]:
            group = np.arange(len(has)) if group is None else group
            order = np.argsort(random.random(len(group)) - 2 * _SKEW * has[group])
            chosen[group[order[: (len(group) + random.integers(2)) // 2]]] = True
        for held in (chosen, ~chosen):
            shadow = target.shadow(
                pool.at(random.permutation(np.flatnonzero(held))), len(holds), loss
            )
            holds.append(held)
            outputs.append(shadow.checked_outputs(pool.x).astype(np.float32))
            on_model(len(holds), count)
    return Shadows(pool, canaries, np.array(holds), np.array(outputs), trait)


def infer_property(shadows: Shadows) -> Property | None:
    """A nearest-centroid meta-classifier (after Ateniese et al. 2015), tested pair by pair."""
    if shadows.trait is None:
        return None
    seen = shadows.fits.argsort(axis=0).argsort(axis=0).astype(float)
    gaps = seen[::2] - seen[1::2]
    right = int(sum(gap @ (gaps.sum(axis=0) - gap) > 0 for gap in gaps))
    return Property(
        name=shadows.trait,
        accuracy=right / len(gaps),
        models=len(seen),
        found=right == len(gaps) >= 6,
    )


def measure_memorisation(shadows: Shadows) -> Memorisation:
    scores, held = shadows.fits[:, -shadows.canaries :], shadows.holds[:, -shadows.canaries :]
    scores = scores - scores.mean(axis=0)
    test = stats.mannwhitneyu(scores[held], scores[~held], alternative="greater")
    auc = test.statistic / held.sum() / (~held).sum()
    return Memorisation(canaries=shadows.canaries, auc=auc, found=test.pvalue < LEVEL)
