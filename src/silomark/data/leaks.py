"""Finds columns that give the label away."""

import numpy as np
from sklearn.tree import DecisionTreeClassifier

from silomark.data.schema import Array, Rows, Schema

_SAMPLE_ROWS = 4000
_FEWEST_ROWS = 20
_EXPLAINED = 0.98


def leaking_columns(sites: list[Rows], schema: Schema) -> list[str]:
    """The columns that alone predict nearly every label."""
    step = max(1, sum(len(rows.x) for rows in sites) // _SAMPLE_ROWS)
    x = np.concatenate([rows.x[::step] for rows in sites])
    y = np.concatenate([rows.y[::step] for rows in sites if rows.y is not None])
    gives_away = _classifies if schema.answers else _determines
    spans = schema.spans if len(y) >= _FEWEST_ROWS else []
    return [name for name, _, span in spans if gives_away(x[:, span], y)]


def _classifies(block: Array, y: Array) -> bool:
    # So few leaves cannot learn the rows by heart.
    leaves = min(max(2, len(np.unique(y)), block.shape[1]), len(y) // 5)
    tree = DecisionTreeClassifier(max_leaf_nodes=leaves, random_state=0).fit(block, y)
    guessing_errors = len(y) - np.bincount(y).max()
    errors = np.sum(tree.predict(block) != y)
    return bool(guessing_errors >= 5 and errors <= (1 - _EXPLAINED) * guessing_errors)


def _determines(block: Array, y: Array) -> bool:
    known = ~np.isnan(block[:, 0])
    if block.shape[1] > 1 or known.sum() < _FEWEST_ROWS:
        return False
    values, targets = block[known, 0], y[known]
    varies = np.ptp(values) > 0 and np.ptp(targets) > 0
    return bool(varies and np.corrcoef(values, targets)[0, 1] ** 2 >= _EXPLAINED)
