"""Model inversion (Fredrikson et al. 2015), and how near it comes to real rows."""

import numpy as np
from scipy import stats
from sklearn.metrics import pairwise_distances, pairwise_distances_argmin_min

from silomark.data.schema import Array
from silomark.risk.results import LEVEL, Inversion
from silomark.risk.targets import Target, fits
from silomark.training.bench import Examples

_TRIES, _GENERATIONS, _CHILDREN = 40, 12, 6
_MOST_ROWS = 2000
_COPIED_BELOW = 0.3


def _climb(target: Target, x: Array, y: Array, donors: Array) -> Array:
    """By queries alone: swap in values from the attacker's own rows while the fit improves."""
    random = np.random.default_rng(0)
    for _ in range(_GENERATIONS):
        swapped = random.random((_CHILDREN, *x.shape)) < 0.25
        swapped[0] = False
        for _, _, span in target.schema.spans:
            swapped[..., span] = swapped[..., span.start, None]
        children = np.where(swapped, random.choice(donors, swapped.shape[:2]), x)
        scores = fits(target.checked_outputs(np.concatenate(children)), np.tile(y, _CHILDREN))
        x = children[scores.reshape(_CHILDREN, -1).argmax(axis=0), np.arange(len(x))]
    return x


def invert(target: Target, members: Examples, others: Examples) -> Inversion:
    """The attacker knows half of the non-members. The other half are the control."""
    half = len(others.y) // 2
    count = min(len(members.y), half, _MOST_ROWS)
    known, random = others.at(slice(half, None)), np.random.default_rng(0)
    start, y = random.choice(known.x, _TRIES), random.choice(known.y, _TRIES)
    found = target.ascend(start, y)
    found = _climb(target, start, y, known.x) if found is None else found
    flat = [
        x.reshape(len(x), -1).astype(float) for x in (found, members.x[:count], others.x[:count])
    ]
    real = np.ma.masked_invalid(np.concatenate(flat[1:]))
    centre, spread = real.mean(axis=0).filled(0), real.std(axis=0).filled(0)
    spread = np.where(spread > 0, spread, 1) if found.ndim == 2 else 1
    made, inside, outside = (np.nan_to_num((x - centre) / spread) for x in flat)
    apart = pairwise_distances(outside[:200], inside).min(axis=1)
    usual = float(np.median(apart)) or 1.0
    (rows, near), (_, far) = (pairwise_distances_argmin_min(made, x) for x in (inside, outside))
    copied = len(set(rows[near < _COPIED_BELOW * np.minimum(usual, far)]))
    by_chance = int(np.sum(far < _COPIED_BELOW * np.minimum(usual, near)))
    return Inversion(
        to_members=np.median(near) / usual,
        to_non_members=np.median(far) / usual,
        found=stats.binom.sf(copied - 1, copied + by_chance, 0.5) < LEVEL,
    )
