"""Finds poisoned training rows by what the last layer sees. It cannot find synthetic queries."""

import numpy as np
import torch
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.metrics import silhouette_score

from silomark.data.schema import Array
from silomark.training.bench import Bench

_FEWEST_ROWS, _COMPONENTS = 40, 10
_MOST_POISONED, _CLEAR_CUT, _FAR_OUT = 0.35, 0.55, 5.0


def _spectral(main: Array) -> Array:
    """Rows far out along the class's main direction (Tran et al. 2018)."""
    distances = np.abs(main - np.median(main))
    return np.asarray(distances > _FAR_OUT * 1.4826 * np.median(distances) + 1e-9)


def _clustered(reduced: Array) -> Array:
    """The smaller of two clusters, if they lie well apart (Chen et al. 2018)."""
    groups = KMeans(2, n_init=4, random_state=0).fit_predict(reduced)
    smaller: Array = groups == np.bincount(groups).argmin()
    if not 0 < smaller.mean() < _MOST_POISONED:
        return smaller & False
    return smaller & bool(silhouette_score(reduced[:2000], groups[:2000] == 0) > _CLEAR_CUT)


def suspicious_rows(bench: Bench) -> dict[str, Array]:
    """For each method, a flag for each training row."""
    x, y = bench.train
    with bench.hidden() as seen:
        bench.outputs(x)
    hidden, random = torch.cat(seen).cpu().double().numpy(), np.random.default_rng(0)
    found = {name: np.zeros(len(y), bool) for name in ("spectral", "clustering")}
    for label in range(bench.classes):
        rows = random.permutation(np.flatnonzero(y == label))
        if len(rows) >= _FEWEST_ROWS and hidden[rows].std(axis=0).any():
            width = min(_COMPONENTS, hidden.shape[1])
            reduced = PCA(width, random_state=0).fit_transform(hidden[rows])
            found["spectral"][rows] = _spectral(reduced[:, 0])
            found["clustering"][rows] = _clustered(reduced)
    return found
