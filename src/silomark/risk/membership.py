"""Was this row in the training data?"""

import math

import numpy as np
from scipy import stats
from sklearn.ensemble import HistGradientBoostingClassifier

from silomark.data.schema import Array
from silomark.risk.results import LEVEL, Attack, Membership, Rate
from silomark.risk.shadows import Shadows
from silomark.risk.targets import fits
from silomark.training.bench import Examples

BLACK_BOX = ("loss threshold", "confidence threshold")
_RATES = (0.1, 0.01, 0.001)
_FEWEST_ALARMS = 5
_MOST_ROWS = 20_000


def _boosted(known: Array, labels: Array, wanted: Array) -> Array:
    rows = np.random.default_rng(0).permutation(len(known))[:_MOST_ROWS]
    model = HistGradientBoostingClassifier(
        max_iter=60, max_depth=4, learning_rate=0.15, early_stopping=False, random_state=0
    )
    return np.asarray(model.fit(known[rows], labels[rows]).decision_function(wanted))


def _shokri(shadows: Shadows, outputs: Array, y: Array) -> Array:
    """Learns from the shadows what a member's answers look like (Shokri et al. 2017)."""

    def features(outputs: Array, y: Array) -> Array:
        top = np.sort(outputs, axis=1)[:, -3:] if outputs.ndim == 2 else outputs
        return np.column_stack([fits(outputs, y), top, y])

    known = np.concatenate([features(one, shadows.pool.y) for one in shadows.outputs])
    return _boosted(known, shadows.holds.ravel(), features(outputs, y))


def _means(scores: Array, held: Array) -> tuple[Array, Array]:
    inside, outside = ((scores * side).sum(axis=0) / side.sum(axis=0) for side in (held, ~held))
    return inside, outside


def _lira(shadows: Shadows, own: Array) -> Array:
    """Each row against the shadows with and without it (Carlini et al. 2022)."""
    scores, held = shadows.fits[:, : len(own)], shadows.holds[:, : len(own)]
    inside, outside = _means(scores, held)
    spreads = [np.std((scores - m)[side]) + 1e-6 for m, side in ((inside, held), (outside, ~held))]
    return np.asarray(
        stats.norm.logpdf(own, inside, spreads[0]) - stats.norm.logpdf(own, outside, spreads[1])
    )


def _learnt_lira(shadows: Shadows, own: Array) -> Array:
    """The same evidence, but weighed by a model that is trained with each shadow as the target."""
    scores, held = shadows.fits[:, : len(own)], shadows.holds[:, : len(own)]

    def features(seen: Array, others: Array) -> Array:
        inside, outside = _means(scores[others], held[others])
        return np.column_stack([seen, seen - inside, seen - outside, inside - outside, outside])

    pairs = np.arange(len(scores)) // 2
    known = [features(seen, pairs != pair) for seen, pair in zip(scores, pairs, strict=True)]
    return _boosted(np.concatenate(known), held.ravel(), features(own, pairs >= 0))


def attack_scores(shadows: Shadows, outputs: Array, y: Array) -> dict[str, Array]:
    """For each attack, a score a row that is higher for likely members."""
    own = fits(outputs, y)
    confidence = {BLACK_BOX[1]: fits(outputs, outputs.argmax(axis=1))} if outputs.ndim == 2 else {}
    return {
        BLACK_BOX[0]: own,
        **confidence,
        "shadow models": _shokri(shadows, outputs, y),
        "LiRA": _lira(shadows, own),
        "LiRA, learnt": _learnt_lira(shadows, own),
    }


def differ(rows: Examples, members: int) -> bool:
    """Whether the two sets can be told apart with no model at all."""
    flat = rows.x.reshape(len(rows.x), -1)
    known = np.nan_to_num(np.column_stack([flat[:, :: flat.shape[1] // 50 + 1], rows.y]))
    inside = np.arange(len(known)) < members
    guesses, truth = _boosted(known[::2], inside[::2], known[1::2]), inside[1::2]
    return measure(guesses[truth], guesses[~truth]).p_value < LEVEL


def measure(members: Array, others: Array) -> Attack:
    ranks = stats.rankdata(np.concatenate([members, others]))
    above = (ranks[: len(members)] - stats.rankdata(members)) / len(others)
    below = (ranks[len(members) :] - stats.rankdata(others)) / len(members)
    auc = float(above.mean())
    error = 1.96 * math.sqrt(above.var() / len(members) + below.var() / len(others))  # DeLong.
    rates = []
    for rate in (rate for rate in _RATES if rate * len(others) >= _FEWEST_ALARMS):
        hits = int(np.sum(members > np.sort(others)[-1 - int(rate * len(others))]))
        interval = tuple(stats.binomtest(hits, len(members)).proportion_ci())
        rates.append(
            Rate(false_positives=rate, true_positives=hits / len(members), interval=interval)
        )
    p_value = stats.mannwhitneyu(members, others, alternative="greater").pvalue
    return Attack(
        auc=auc,
        interval=(max(0, auc - error), min(1, auc + error)),
        p_value=np.nan_to_num(p_value, nan=1),
        rates=rates,
    )


def _tail_chance(members: Array, others: Array) -> float:
    """A few rows may be exposed while the AUC shows nothing."""
    cut = np.quantile(np.concatenate([members, others]), 0.97)
    hits, alarms = int(np.sum(members > cut)), int(np.sum(others > cut))
    return float(
        stats.hypergeom.sf(hits - 1, len(members) + len(others), len(members), hits + alarms)
    )


def strongest(scores: dict[str, Array], members: int, epsilon: float | None) -> Membership:
    sides = {name: (score[:members], score[members:]) for name, score in scores.items()}
    attacks = {name: measure(*pair) for name, pair in sides.items()}
    best = max(attacks, key=lambda name: attacks[name].auc)
    chances = [*(a.p_value for a in attacks.values()), *(_tail_chance(*s) for s in sides.values())]
    p_value = min(1.0, min(chances) * len(chances))
    return Membership(
        **attacks[best].model_dump(exclude={"p_value"}),
        p_value=p_value,
        attack=best,
        attacks=attacks,
        found=p_value < LEVEL,
        most_auc=None if epsilon is None else 1 / (1 + math.exp(-epsilon)),
    )
