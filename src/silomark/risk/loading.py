"""Opens a scikit-learn estimator that skops saved, without running anything in the file."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import skops.io

from silomark.errors import ModelError
from silomark.files import check_unpacked

# skops leaves these to the caller, since compiled code follows their branches unchecked.
_TREES = ("sklearn.tree._tree.Tree", "sklearn.ensemble._hist_gradient_boosting.predictor.")


def load_estimator(path: Path) -> Any:
    try:
        check_unpacked(path)
        unknown = skops.io.get_untrusted_types(file=path)
        if not (refused := [name for name in unknown if not name.startswith(_TREES)]):
            fitted = skops.io.load(path, trusted=unknown)
            if all(_sound_trees(fitted, 0, set())):
                return fitted
    except Exception:
        raise ModelError(
            f"{path} is not a whole skops file. Save an estimator with skops.io.dump, or pass a "
            "module from Python."
        ) from None
    if not refused:
        raise ModelError(f"{path} holds a tree whose branches lead outside it. Do not use it.")
    raise ModelError(
        f"{path} holds code that is not scikit-learn's own ({', '.join(refused[:3])}), which is "
        "never run unasked. If you trust it, load it yourself and pass it from Python."
    )


def _sound_trees(item: Any, width: int, seen: set[int]) -> Iterator[bool]:
    if id(item) in seen:
        return
    seen.add(id(item))
    if f"{type(item).__module__}.{type(item).__name__}".startswith(_TREES):
        yield _is_sound(item, width)
        return
    parts: Any = ()
    if isinstance(item, list | tuple) or (isinstance(item, np.ndarray) and item.dtype == object):
        parts = item.flat if isinstance(item, np.ndarray) else item
    elif isinstance(item, dict) or hasattr(item, "__dict__"):
        parts = (item if isinstance(item, dict) else vars(item)).values()
        width = getattr(item, "n_features_in_", width)
    for part in parts:
        yield from _sound_trees(part, width, seen)


def _is_sound(tree: Any, width: int) -> bool:
    if hasattr(tree, "nodes"):
        left, right, columns = (tree.nodes[name] for name in ("left", "right", "feature_idx"))
        splits, sets = tree.nodes["is_leaf"] == 0, len(tree.raw_left_cat_bitsets)
        if (tree.nodes["bitset_idx"][tree.nodes["is_categorical"] != 0] >= sets).any():
            return False
    elif not 0 < tree.node_count <= tree.capacity:
        return False
    else:
        left, right, columns = tree.children_left, tree.children_right, tree.feature
        splits = left != -1
    onwards = (np.minimum(left, right) > np.arange(len(left))) & (
        np.maximum(left, right) < len(left)
    )
    return len(left) > 0 and bool((onwards & (columns >= 0) & (columns < width))[splits].all())
