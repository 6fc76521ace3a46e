"""Guesses one column from the others and the label (Fredrikson et al. 2014)."""

from collections.abc import Sequence

import numpy as np
from scipy import special, stats
from sklearn.ensemble import RandomForestClassifier

from silomark.data.cells import column_key
from silomark.data.schema import Array
from silomark.errors import DataError, nearest
from silomark.risk.results import LEVEL, Attribute
from silomark.risk.targets import Target, losses
from silomark.training.bench import Examples

MOST_COLUMNS = 16
_MOST_ROWS, _FEWEST_ROWS = 500, 20
_MOST_CODES, _TRIED_NUMBERS = 10, 12


def _candidates(block: Array) -> tuple[Array, Array, Array]:
    """The values to try, each one's group, and each row's. A category is guessed as a whole."""
    if block.shape[1] > 1:
        return np.eye(block.shape[1]), np.arange(block.shape[1]), block.argmax(axis=1)
    values, codes = np.unique(block[:, 0], return_inverse=True)
    if len(values) <= _MOST_CODES:
        return values[:, None], np.arange(len(values)), codes
    tried = np.quantile(block, (np.arange(_TRIED_NUMBERS) + 0.5) / _TRIED_NUMBERS)
    cuts = np.quantile(block, [0.25, 0.5, 0.75])
    return tried[:, None], np.searchsorted(cuts, tried), np.searchsorted(cuts, block[:, 0])


def _infer(target: Target, sides: Sequence[Examples], span: slice, tests: int) -> Attribute | None:
    members, others = (
        side.at(~np.isnan(side.x[:, span.start])).at(slice(_MOST_ROWS)) for side in sides
    )
    if min(len(members.y), len(others.y)) < _FEWEST_ROWS:
        return None
    rows, count = Examples.joined([members, others]), len(members.y)
    values, groups, truth = _candidates(rows.x[:, span])
    if len(set(truth[count:])) < 2:
        return None
    # The attacker's own data is the non-members, each of which is guessed out of bag.
    known = np.column_stack([np.delete(rows.x, span, axis=1), rows.y])
    forest = RandomForestClassifier(30, min_samples_leaf=3, oob_score=True, random_state=0)
    forest.fit(known[count:], truth[count:])
    prior = np.vstack([forest.predict_proba(known[:count]), forest.oob_decision_function_])
    prior = np.log(np.nan_to_num(prior) + 0.01)
    tried = np.repeat(rows.x[None], len(values), axis=0).astype(float)
    tried[:, :, span] = values[:, None]
    outputs = target.checked_outputs(tried.reshape(-1, rows.x.shape[1]))
    misfit = losses(outputs, np.tile(rows.y, len(values))).reshape(len(values), -1)
    misfit /= 2 * target.loss(others) + 1e-12 if outputs.ndim == 1 else 1
    likelihood = [
        special.logsumexp(-misfit[groups == group], axis=0, b=1 / np.sum(groups == group))
        if group in groups
        else -misfit.mean(axis=0)
        for group in forest.classes_
    ]
    without, with_model = (
        forest.classes_[scores.argmax(axis=1)] == truth
        for scores in (prior, prior + np.transpose(likelihood))
    )
    gains = with_model.astype(int) - without
    beyond = stats.mannwhitneyu(gains[:count], gains[count:], alternative="greater").pvalue
    return Attribute(
        imputed=without[:count].mean(),
        with_model=with_model[:count].mean(),
        gain_on_others=gains[count:].mean(),
        found=bool(gains[:count].mean() > 0 and beyond * tests < LEVEL),
    )


def infer_attributes(
    target: Target, members: Examples, others: Examples, sensitive: Sequence[str]
) -> dict[str, Attribute]:
    """The columns that are named, or else the first few. Images have none."""
    spans = {name: span for name, _, span in target.schema.spans}
    if not spans and members.x.ndim == 2 and members.x.dtype.kind == "f":
        spans = {f"column {n + 1}": slice(n, n + 1) for n in range(members.x.shape[1])}
    by_key = {column_key(name): name for name in spans}
    if unknown := [name for name in sensitive if column_key(name) not in by_key]:
        raise DataError(f"The model has no input '{unknown[0]}'.{nearest(unknown[0], spans)}")
    chosen = [by_key[column_key(name)] for name in sensitive] or list(spans)[:MOST_COLUMNS]
    found = {name: _infer(target, (members, others), spans[name], len(chosen)) for name in chosen}
    return {name: one for name, one in found.items() if one}
